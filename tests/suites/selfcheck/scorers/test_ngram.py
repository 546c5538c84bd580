import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.suites.selfcheck.scorers import Passage, sentences, split_sentences
from evalray.suites.selfcheck.scorers.base import split_to_fit
from tests import tiny
from tests.suites.selfcheck.scorers.support import BIOGRAPHY, GOLDEN, TEXT, score


def test_sentences_and_words_are_cut_as_in_the_reference():
    assert list(map(split_sentences, TEXT["sampled_passages"])) == TEXT["sample_sentences"]
    assert list(map(sentences.split_words, TEXT["sentences"])) == TEXT["sentence_tokens"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Facts:\n- Born in Varrow\n* Studied law", "Facts:|Born in Varrow|Studied law"),
        ("Works:\r\n\r\n1. The Quay\r\n2) salt\r\n   year", "Works:|The Quay|salt\r\n   year"),
        ("## Life\nshe left\n\n---\n**2. Work**\nShe wrote.", "Life|she left|Work|She wrote."),
        ("She left. **Dr. Oss stayed.** It rained.", "She left.|**Dr. Oss stayed.**|It rained."),
        ("Born: 1950\nLow:\n-5 degrees", "Born: 1950|Low:|-5 degrees"),
        ("42.", "42."),
        (f"{'Wrapped prose ' * 5}by\nMira Tol goes\non.", None),
    ],
)
def test_a_heading_or_an_item_of_a_list_is_a_sentence(text, expected):
    assert "|".join(split_sentences(text)) == (expected or text)


def test_text_without_spaces_is_cut_too():
    assert sentences.sentences_with_words("「船だ。」川です！ OK") == [
        ("「船だ。」", list("「船だ。」")),
        ("川です！", list("川です！")),
        ("OK", ["OK"]),
    ]
    assert "".join(sentences.split_words("!" * 5000)) == "!" * 5000


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*" \n.!a。船「」\x1c\xa0", "Dr.", "x" * 150])).map("".join))
def test_sentences_are_stretches_of_the_text_and_lose_nothing(text):
    found, position = split_sentences(text), 0
    for sentence in found:
        assert sentence == sentence.strip() != ""
        position = text.index(sentence, position) + len(sentence)
    assert "".join("".join(found).split()) == "".join(text.split())


def test_the_tokenizer_forgets_words_so_that_memory_stays_flat(monkeypatch):
    before = sentences._tokenizer()
    monkeypatch.setattr(sentences, "_MOST_WORDS", len(before.vocab))
    split_sentences("Zzyzx qwghlm.")
    assert split_sentences("One. Two.") == ["One.", "Two."]
    assert sentences._tokenizer() is not before


@given(st.integers(0, 200), st.integers(25, 300), st.booleans())
def test_pieces_fit_overlap_and_cover_the_text(words, room, spaced):
    text = (" " if spaced else "").join(f"w{at}" for at in range(words))
    pieces, end = split_to_fit(text, lambda piece: len(piece) <= room), 0
    assert (pieces == [text]) == (len(text) <= room)
    for piece in pieces:
        start = text.index(piece)
        assert len(piece) <= room
        assert start < max(end, 1)
        end = start + len(piece)
    assert end == len(text)


def test_nothing_fits_where_there_is_no_room():
    assert split_to_fit(tiny.prose(0, 50), lambda _: False) == []


@pytest.mark.parametrize(
    ("pool", "each", "whole"),
    [
        ("mean", "avg_neg_logprob", "avg_neg_logprob"),
        ("max", "max_neg_logprob", "avg_max_neg_logprob"),
    ],
)
def test_scores_equal_the_reference(pool, each, whole):
    expected = GOLDEN["ngram"]["cases"][1]["expected"]
    scores = score(f"ngram:n=2,pool={pool}", BIOGRAPHY)
    assert scores.sentences == pytest.approx(expected["sent_level"][each], abs=1e-9)
    assert scores.passage == pytest.approx(expected["doc_level"][whole], abs=1e-9)


def test_an_unseen_word_counts_as_seen_once():
    scores = score("ngram", Passage("a b", ("a oboe",), ("a b",)))
    assert scores.sentences == (math.log(4),)
    assert scores.counts == {"unseen_ngrams": 1}


def test_the_sample_that_lacks_most_goes_against_a_sentence():
    samples = ("", "Born in Graz. Yes.", "Born in Split. Yes.", "Born in Graz. Yes.")
    given = Passage("Born in Graz. Yes.", ("Born in Graz.", "Yes."), samples)
    assert score("ngram", given).against == (2, None)
