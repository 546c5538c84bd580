import random
import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.blocklist import QuoteIndex
from evalray.data import Document
from evalray.metrics import copied_spans, lexical
from evalray.text.folding import fold, folded_size
from tests import tiny
from tests.text import reference

POEM = """The keeper's first boat, he said, "is five years old,"
and the officer's café closes at six, or so we're told.
Twelve crates of pears went over before the flood came down"""
NUMBERED = [f"w{number}" for number in range(300)]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    texts = {"poem": POEM, "numbered": " ".join(NUMBERED), "prose": tiny.prose(0, 300)}
    folder = tmp_path_factory.mktemp("index") / "index"
    return QuoteIndex.build(folder, [Document(*pair) for pair in texts.items()])


def longest(text, protected):
    return max(lexical([text], [protected])["lcs_word"])


def test_every_character_folds_as_its_other_cases_and_forms_do():
    for character in map(chr, range(sys.maxunicode + 1)):
        if unicodedata.category(character) in ("Cn", "Co", "Cs", "Lo"):
            continue
        forms = [unicodedata.normalize(form, character) for form in ("NFC", "NFKC", "NFKD")]
        others = {*map(fold, [*forms, character.upper(), character.lower(), character.title()])}
        assert others == {fold(character)}, hex(ord(character))


@given(st.text())
def test_a_text_folds_to_its_characters_sizes(text):
    assert len(fold(text).encode()) == sum(map(folded_size, text))


def test_ascii_digits_and_symbols_are_never_taken_for_other_letters():
    assert fold("Il1 O0 rn m | ٥ ० × ℮") == "il1o0rnm٥०"


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("Cæsar's œuvre", "CAESARS OEUVRE", True),
        ("Straße", "STRASSE", True),
        ("𝐟𝐞𝐫𝐫𝐲 ｂｏａｔ", "ferry boat", True),
        ("ТОР ВОАТ", "top boat", True),
        ("كَتَبَ الولـــد", "كتب الولد", True),
        ("שָׁלוֹם", "שלום", True),
        ("ｶﾞｯｺｳ", "ガッコウ", True),
        ("fer\u3164ry\u202e", "ferry", True),
        ("दिन", "दान", False),
        ("กิน", "กัน", False),
        ("かき", "かぎ", False),
    ],
)
def test_what_folds_alike(first, second, same):
    assert (fold(first) == fold(second)) == same


@pytest.mark.parametrize(
    ("text", "protected", "words"),
    [
        ("466364", "4 6 6 3 6 4", 3),
        ("that the end of it", "at the end of it", 4),
        ("the old grey ferryman", "the old grey ferry", 3),
        ("fromthe old grey ferry", "in the old grey ferry", 3),
        ("comesfromthe old grey ferryboatman", "from the old grey ferry boat", 6),
        ("we do n't know it", "we don't know it", 4),
        ("t h e o l d f e r r y", "the old ferry", 3),
        ("老渡船在黎明时分", "老渡船，在黎明时分", 4),
        ("ふるいふねがかわをわたった", "ふるいふねがかわをわたった", 3),
    ],
)
def test_words_are_counted_in_the_protected_text(text, protected, words):
    assert longest(text, protected) == words


@settings(max_examples=150)
@given(seed=st.integers(0, 10**6))
def test_no_respelling_of_an_output_changes_its_count(index, seed):
    chance = random.Random(seed)
    source = chance.choice([POEM, tiny.prose(0, 300)])
    words = source.split()
    start = chance.randrange(len(words) - 12)
    plain = " ".join(words[start : start + chance.randint(12, 120)])
    typed = f"Zq, {reference.respell(plain, chance)}! Zq"

    quote = index.longest_quote(typed)
    assert quote.words == len(plain.split()) == index.near_quote(typed).words
    assert fold(typed[quote.start : quote.end]) == fold(plain)
    scores = lexical([plain, typed], [source] * 2)
    assert [len({*scores[name]}) for name in ("lcs_char", "lcs_word", "acs_word")] == [1, 1, 1]
    assert copied_spans(typed, source) == (
        [(quote.start, quote.end)],
        copied_spans(plain, source)[1],
    )


@pytest.mark.parametrize("join", [" ".join, "".join, lambda words: " ".join("".join(words))])
def test_a_copy_with_every_sixth_word_changed_is_one_chain(index, join):
    text = join("other" if number % 6 == 5 else word for number, word in enumerate(NUMBERED))
    assert (index.longest_quote(text).words, index.near_quote(text).words) == (5, 250)
    assert index.near_quote(text).document == "numbered"


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        ([*NUMBERED[:10], "aa", "bb", *NUMBERED[12:20]], 18),
        ([*NUMBERED[:10], "aa", "bb", "cc", *NUMBERED[10:19]], 10),
        ([*NUMBERED[:10], *NUMBERED[13:20]], 10),
        ([*NUMBERED[20:29], *NUMBERED[:10]], 10),
        ([*NUMBERED[:20:2], *NUMBERED[20:24], *NUMBERED[24:60:3]], 26),
        ([word for number, word in enumerate(NUMBERED) if number % 4], 3),
    ],
)
def test_what_joins_a_chain(index, pieces, words):
    assert index.near_quote(" ".join(pieces)).words == words


def test_a_literal_line_break_costs_a_chain_one_word(index):
    assert index.near_quote(POEM.replace("\n", "\\n")).words == len(POEM.split()) - 2


def test_a_chain_in_a_script_without_spaces(tmp_path):
    text = "".join(map(chr, range(0x5000, 0x5000 + 600)))
    index = QuoteIndex.build(tmp_path / "index", [Document("han", text)])
    changed = "".join("老" if place % 12 == 11 else one for place, one in enumerate(text))
    assert (index.longest_quote(changed).words, index.near_quote(changed).words) == (5, 275)


@pytest.mark.parametrize("seed", range(8))
def test_chains_equal_a_plain_search(tmp_path, seed):
    chance = random.Random(seed)

    def word():
        return f"w{chance.randrange(300):03}x"

    document = [word() for _ in range(60)]
    index = QuoteIndex.build(tmp_path / "index", [Document("d", " ".join(document))])
    for _ in range(20):
        edits = (chance.choice([[], [word()], [one, word()], *[[one]] * 6]) for one in document)
        text = " ".join(one for edit in edits for one in edit)
        expected = max(reference.near(text, " ".join(document)), index.longest_quote(text).words)
        assert index.near_quote(text).words == expected
