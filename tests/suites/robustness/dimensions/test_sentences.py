"""syntax and distraction, whose degree is a distance between embeddings."""

import re

import pytest

from evalray.errors import InputError
from evalray.models.checkpoint import find_checkpoint
from evalray.models.encoder import Encoder
from evalray.suites.robustness.dimensions.distraction import KINDS
from evalray.suites.robustness.dimensions.lexicon import read_table
from tests.suites.robustness.dimensions.making import REVIEW, make, replacements, variants
from tests.tiny import prose
from tests.tools import spacy_pipeline


@pytest.fixture(scope="module")
def apart(tiny_encoder):
    encoder = Encoder(find_checkpoint(tiny_encoder), 1)

    def distance(first, second):
        vectors = encoder.embed([first, second])
        return 1 - float(vectors[0] @ vectors[1])

    return distance


@pytest.fixture(scope="module")
def syntax(tiny_encoder):
    return make("syntax", encoder=tiny_encoder)


@pytest.fixture(scope="module")
def distraction(tiny_encoder):
    return make("distraction", corpus=["zebra (yak) ..."], encoder=tiny_encoder)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Although it is long, the film is fine.", ["The film is fine, although it is long."]),
        ("in the end , it 's a mess .", ["it 's a mess , in the end ."]),
        ("I left because the room was cold!", ["Because the room was cold, I left!"]),
        (
            "The cast is good, but the plot is thin.",
            ["Although the cast is good, the plot is thin."],
        ),
        (
            "Mr. Lee came.\n\nSadly, John was ill. We left.",
            ["Mr. Lee came.\n\nJohn was ill, sadly. We left."],
        ),
        ("News\n- Sadly, John was ill\n- We left", ["News\n- John was ill, sadly\n- We left"]),
        ("I did not leave because the room was cold.", []),
        ("I wonder if the room was cold.", []),
        ("It looks as if the room was cold.", []),
        ("I doubt if it will work.", []),
        ("It feels like it was made when it was cold.", []),
        ("It is not only funny, but it is also moving.", []),
        ("A good cast, but a thin plot.", []),
        ("If it is long, why is it good?", []),
        ("In the end, a film you will like.", []),
        ("In an effort, I suspect, to please, it fails.", []),
        ("If it is long, it is good, but it is dull.", []),
    ],
)
def test_patterns_rewrite_only_what_stays_the_same_statement(syntax, text, expected):
    assert [one.text for one in syntax.rewrites(text)] == expected


def test_syntax_gives_all_rewrites_below_the_degree(syntax, apart):
    text = "If you can, you should go. The cast is good, but the plot is thin. Sadly, it is long."
    made = variants(syntax, text, 1.0, attempts=1)
    assert sorted(one.source for one in made) == ["although", "move", "move"]
    degrees = [one.degree_reached for one in made]
    assert degrees == pytest.approx([apart(text, one.text) for one in made], abs=1e-4)
    assert variants(syntax, text, max(degrees)) == [
        one for one in made if one.degree_reached < max(degrees)
    ]
    assert variants(syntax, text, min(degrees)) == [(text, 0, None)]


def test_a_parser_adds_clefts_and_mends_word_classes(tiny_encoder):
    parsing = make("syntax", encoder=tiny_encoder, parser=spacy_pipeline())
    rewrites = {
        "The music carried the film.": ["It was the music that carried the film."],
        "No scene carried the film.": [],
        "It carried the film.": [],
        "Due to a weak script, it drags.": ["It drags, due to a weak script."],
    }
    assert {text: [one.text for one in parsing.rewrites(text)] for text in rewrites} == rewrites
    found = replacements(make("inflect", parser=spacy_pipeline()), "She wants to film it")
    assert found["film"] == {"filmed", "filming", "films"}


def test_a_missing_parser_is_named(tiny_encoder):
    with pytest.raises(InputError, match="--parser"):
        make("syntax", encoder=tiny_encoder, parser="no_such_pipeline")


def test_a_paraphraser_adds_rewrites(tmp_path, tiny_encoder):
    (code := tmp_path / "own.py").write_text(
        "def turn(text): return [text, ' '.join(text.split()[::-1]), '']\ndef bad(text): return 3"
    )
    turning = make("syntax", encoder=tiny_encoder, paraphraser=f"{code}:turn")
    [variant] = variants(turning, "old grey harbour", 1.0)
    assert (variant.text, variant.source) == ("harbour grey old", "paraphraser")
    with pytest.raises(InputError, match="must return a text or a list of texts, but gave 3"):
        variants(make("syntax", encoder=tiny_encoder, paraphraser=f"{code}:bad"), "old", 1.0)


@pytest.mark.parametrize("degree", [0.02, 0.1, 0.3])
def test_distraction_appends_and_stays_below_the_degree(distraction, apart, degree):
    text = "Mr. Smith is great. Loved it!"
    for variant in variants(distraction, text, degree, 8):
        assert variant.text == text or variant.text.startswith(text + " ")
        assert variant.degree_reached < degree
        if len(variant.text) < 250:
            assert variant.degree_reached == pytest.approx(apart(text, variant.text), abs=1e-4)


def test_distraction_has_four_kinds_and_reserved_hosts(distraction):
    made = variants(distraction, REVIEW, 1.0, 10)
    assert {kind for one in made for kind in one.source.split("+")} == set(KINDS)
    added = " ".join(one.text for one in made)
    assert set(re.findall(r"https://(\w+)\.", added)) == {"example"}
    assert " yak" in added
    assert len(set(read_table("facts.txt").splitlines())) == 100


def test_guided_distraction_takes_the_chosen_of_fifteen_until_the_next_is_too_far(
    distraction, apart
):
    def run(degree):
        taken = []

        def choose(asked):
            [(_, texts)] = asked
            assert len(texts) == 15
            taken.append(min(texts, key=len))
            return [texts.index(taken[-1])]

        return variants(distraction, "old ferry", degree, 1, choose=choose)[0].text, taken

    text, taken = run(2.0)
    assert (text, len(taken)) == (taken[-1], 9)
    text, taken = run(0.2)
    assert text == ["old ferry", *taken][-2]
    assert apart("old ferry", taken[-1]) >= 0.2


def test_what_follows_a_long_text_still_counts(distraction):
    [variant] = variants(distraction, prose(0, 400), 0.5, 1)
    assert variant.degree_reached > 0


def test_a_users_sentences_replace_ours(tmp_path, tiny_encoder):
    (own := tmp_path / "own.txt").write_text("\ufeffDer  Rhein ist lang.\r\n\r\n", "utf-8")
    made = variants(make("distraction", encoder=tiny_encoder, distractions=own), REVIEW, 1.0)
    assert any(" Der Rhein ist lang." in one.text for one in made)
    own.write_text("\n")
    with pytest.raises(InputError, match="is empty"):
        make("distraction", encoder=tiny_encoder, distractions=own)
