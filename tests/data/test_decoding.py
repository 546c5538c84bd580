import pytest

from evalray.errors import InputError

ENGLISH = "The café’s owner said “no” – it cost £5…"
RUSSIAN = "Вчера вечером в городской библиотеке открылась новая выставка старинных книг и карт."
JAPANESE = "昨日の夜、町の図書館で古い本と地図の展示が始まりました。 多くの人が見に来ました。"
POLISH = "Wczoraj w bibliotece została otwarta wystawa książek, którą zwiedziło już sześćset osób."


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (ENGLISH, "cp1252"),
        ("Größere Straßen führen über Köln; l'été à Noël, ¿año? São João", "cp1252"),
        (RUSSIAN, "cp1251"),
        (JAPANESE, "cp932"),
        (POLISH, "cp1250"),
        *((text, e) for text in (ENGLISH, RUSSIAN, JAPANESE) for e in ("utf-16-le", "utf-16-be")),
    ],
)
def test_guesses(texts, text, encoding):
    assert texts("a.tsv", f"id\ttext\r\n1\t{text}\r\n".encode(encoding)) == [text]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("padding", [2**18 - 9, 2**18 - 8, 2**18 - 1, 3_000_000])
def test_first_accent_comes_late(texts, encoding, padding):
    text = "a" * padding + "\n" + ENGLISH
    assert texts("a.txt", text.replace("\n", "\r\n").encode(encoding)) == [text]


def test_a_guess_is_announced_and_can_be_overruled(texts, caplog):
    content = "řeka".encode("cp1250")
    assert texts("river.txt", content) == ["øeka"]
    assert "river.txt is not UTF-8; reading it as cp1252" in caplog.text
    assert texts("river.txt", content, encoding="windows-1250") == ["řeka"]


def test_damaged_utf8_is_not_garbled(texts):
    with pytest.raises(InputError, match="line 3 is not valid utf-8"):
        texts("a.csv", f"text\n{ENGLISH}\n".encode() + b"caf\xe9\n")


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_unknown_encoding(texts, encoding):
    with pytest.raises(InputError, match="is unknown"):
        texts("a.txt", "a", encoding=encoding)
