"""typo, glyph and phonetic."""

import json
import string
from collections import Counter

import pytest

from evalray.suites.robustness.dimensions.lexicon import read_table
from evalray.suites.robustness.dimensions.typo import NEIGHBOURS
from tests.suites.robustness.dimensions.making import REVIEW, make, replacements, variants

GLYPHS = json.loads(read_table("glyphs.json"))


def test_neighbours_are_the_touching_keys():
    assert (set(NEIGHBOURS["s"]), set(NEIGHBOURS["P"])) == (set("adwezx"), set("O0L"))
    assert all(
        key in NEIGHBOURS[other] for key in string.ascii_lowercase for other in NEIGHBOURS[key]
    )


@pytest.mark.parametrize("setting", ["general", "malicious"])
def test_one_typo_is_one_of_five_operations(setting):
    made = Counter(one.text for one in variants(make("typo", setting), "(qm)", 0.01, 3000))
    kinds = {
        "drop": {"q", "m"},
        "double": {"qqm", "qmm"},
        "swap": {"mq"},
        "replace": {f"{key}m" for key in "12wa"} | {f"q{key}" for key in "njk"},
        "insert": {f"{key}qm" for key in "12wa"} | {f"q{key}m" for key in "njk"},
    }
    assert set(made) == {f"({word})" for words in kinds.values() for word in words}
    # Only the second letter has one before it to swap with, which leaves nine equal chances.
    for kind, words in kinds.items():
        share = sum(made[f"({word})"] for word in words) / 3000
        assert share == pytest.approx(1 / 9 if kind == "swap" else 2 / 9, abs=0.04)


def test_typos_never_empty_a_word():
    made = variants(make("typo", "malicious"), "I a é", 1.0, 200)
    assert {len(variant.text.split()) for variant in made} == {3}


def test_a_malicious_glyph_variant_has_one_source_and_names_it():
    made = variants(make("glyph", "malicious"), REVIEW, 0.3, 60)
    assert {variant.source for variant in made} == set(GLYPHS)
    for variant in made:
        changes = [(a, b) for a, b in zip(REVIEW, variant.text, strict=True) if a != b]
        assert all(new in GLYPHS[variant.source][old] for old, new in changes)


def test_general_glyphs_mix_the_sources_that_are_asked_for():
    chosen = make("glyph", glyph_source=["named", "homoglyph"])
    assert {one.source for one in variants(chosen, REVIEW, 0.6)} == {"homoglyph+named"}
    assert chosen.identity != make("glyph").identity
    accents = make("glyph", "malicious", glyph_source="accent")
    assert variants(accents, "Smart 42", 1.0, 1) == [("Ŝḿâŕť 42", 5 / 8, "accent")]


def test_every_look_alike_is_one_other_character():
    for source, table in GLYPHS.items():
        assert source == "confusable" or set(string.ascii_lowercase) <= set(table)
        for character, forms in table.items():
            assert all(len(one) == 1 and not one.isspace() for one in forms)
            assert character.lower() not in map(str.lower, forms)


def test_respellings_sound_alike_and_are_no_other_word():
    found = replacements(make("phonetic"), "watch bad know PHONE McDonald's is")
    assert "wotch" in found["watch"]
    assert not {"bed", "bid", "bud"} & found["bad"]
    assert all(word.isupper() for word in found["PHONE"])
    assert all(word.startswith("M") and "D" in word for word in found["McDonald's"])
    assert found["is"] == set()
    further = variants(make("phonetic", "malicious"), "phone scene know knot", 0.01, 300)
    words = {word for variant in further for word in variant.text.split()}
    assert {"fone", "seen"} <= words
    assert not {"no", "not", "now"} & words
