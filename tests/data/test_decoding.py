import pytest

from evalray.data.notices import collecting
from evalray.errors import InputError

ENGLISH = "The café’s owner said “no” – it cost £5…"
RUSSIAN = "Вчера вечером в городской библиотеке открылась новая выставка старинных книг и карт."
JAPANESE = "昨日の夜、町の図書館で古い本と地図の展示が始まりました。 多くの人が見に来ました。"
POLISH = "Wczoraj w bibliotece została otwarta wystawa książek, którą zwiedziło już sześćset osób."
CZECH = "Vláda ve středu schválila návrh státního rozpočtu na příští rok. Opozice žádá změny."
HUNGARIAN = "A hűvös idő miatt a fővárosban előbb kezdődik a fűtési szezon."
TURKISH = "İstanbul'da sabah saatlerinde başlayan sağanak yağış ulaşımı olumsuz etkiledi."


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (ENGLISH, "cp1252"),
        ("Größere Straßen führen über Köln; l'été à Noël, ¿año? São João", "cp1252"),
        (RUSSIAN, "cp1251"),
        (JAPANESE, "cp932"),
        (POLISH, "cp1250"),
        (CZECH, "cp1250"),
        pytest.param("a" + "老渡船在黎明时分过河，码头上放着七箱梨。" * 110, "gbk", id="unspaced"),
        (HUNGARIAN, "cp1250"),
        (TURKISH, "cp1254"),
        *((RUSSIAN, encoding) for encoding in ("utf-16", "utf-32", "utf-8-sig")),
    ],
)
def test_guesses(texts, text, encoding):
    assert texts("a.tsv", f"id\ttext\r\n1\t{text}\r\n".encode(encoding)) == [text]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
@pytest.mark.parametrize("padding", [2**18 - 9, 2**18 - 8, 2**18 - 1, 3_000_000])
def test_first_accent_comes_late(texts, encoding, padding):
    text = "a" * padding + "\n" + ENGLISH
    assert texts("a.txt", text.replace("\n", "\r\n").encode(encoding)) == [text]


@pytest.mark.parametrize(
    ("saved", "flag", "told"),
    [
        ("cp1250", None, "windows-1250"),
        ("iso8859-2", "latin2", "iso8859-2"),
        ("utf-16", "cp1252", "utf-16le"),
        ("utf-8", None, None),
        ("utf-8-sig", "cp1252", None),
    ],
)
def test_any_encoding_but_utf8_is_told(texts, saved, flag, told):
    with collecting() as notices:
        assert texts("a.txt", CZECH.encode(saved), encoding=flag) == [CZECH]
    expected = [f"a.txt is not UTF-8; it is read as {told}"] if told else []
    assert [note.rstrip(".").partition(". ")[0] for note in notices.notes()] == expected


@pytest.mark.parametrize("text", [ENGLISH, RUSSIAN, JAPANESE])
def test_utf16_without_its_mark_has_to_be_named(texts, text):
    content = f"id\ttext\r\n1\t{text}\r\n".encode("utf-16-le")
    with pytest.raises(InputError, match="--encoding utf-16-le"):
        texts("a.tsv", content)
    assert texts("a.tsv", content, encoding="utf-16") == [text]


def test_damaged_utf8_is_not_garbled(texts):
    with pytest.raises(InputError, match="line 3 is not valid utf-8"):
        texts("a.csv", f"text\n{ENGLISH}\n".encode() + b"caf\xe9\n")


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_unknown_encoding(texts, encoding):
    with pytest.raises(InputError, match="is unknown"):
        texts("a.txt", "a", encoding=encoding)
