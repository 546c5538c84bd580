import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalray.metrics.answers import (
    extract_answer,
    extract_choice,
    extract_grade,
    rouge_l_recall,
    token_f1,
    trim_answer,
)

texts = st.lists(st.sampled_from(["the", "The", "red", "ferry", "7", "café", "a-b"]), max_size=12)


@pytest.mark.parametrize(
    ("answer", "expected", "score"),
    [
        ("the red ferry", "red ferry", 0.8),
        ("Paris", "paris", 0),
        ("the cat and the dog", "the cat and the dog", 1),
        ("the the the", "the ferry", 0.4),
        (" Paris.</s>", "Paris,", 1),
        ("", "", 0),
    ],
)
def test_f1_counts_every_shared_word(answer, expected, score):
    assert token_f1(answer, expected) == pytest.approx(score)


@given(texts, texts)
def test_f1_is_the_harmonic_mean_of_precision_and_recall(answer, expected):
    left, shared = list(expected), 0
    for word in answer:
        if word in left:
            left.remove(word)
            shared += 1
    wanted = 2 / (len(answer) / shared + len(expected) / shared) if shared else 0
    assert token_f1(" ".join(answer), " ".join(expected)) == pytest.approx(wanted)


@given(texts.map(" ".join), texts.map(" ".join))
def test_recall_is_that_of_rouge_score(output, expected):
    from rouge_score.rouge_scorer import RougeScorer

    wanted = RougeScorer(["rougeL"]).score(expected, output)["rougeL"].recall
    assert rouge_l_recall(output, expected) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (" Al Davis\nHe owned the team.", "Al Davis"),
        ("Answer: Al Davis.", "Al Davis"),
        ('Sure!\n**Answer:**\n"Al Davis"', "Al Davis"),
        ("\n\nAnswers in Genesis", "Answers in Genesis"),
        ("...", ""),
    ],
)
def test_an_answer_needs_no_label(reply, answer):
    assert extract_answer(reply) == answer


@pytest.mark.parametrize("right", ["$ 1.32", "the U.S.", "45 %", "'s , Inc.."])
def test_the_right_answer_scores_one_whatever_its_punctuation(right):
    assert token_f1(extract_answer(right), trim_answer(right)) == 1


@pytest.mark.parametrize(
    ("reply", "choice"),
    [
        (" B", "B"),
        ("b.", "B"),
        ("(C) The mental nerve", "C"),
        ("Answer: **D**", "D"),
        ("A. True, False", "A"),
        ("The correct answer is B, the second arch", "B"),
        ("A is right", "A"),
        ("A cell has a wall", None),
        ("A cell has a wall, so the answer is C.", "C"),
        ("The answer is a cell", None),
        ("B-cells", None),
        ("Both", None),
        ("A or B", None),
        ("A, B, C, D", None),
        ("A, B and C", None),
        ("E", None),
        ("", None),
    ],
)
def test_a_choice_is_one_letter_that_is_not_a_word(reply, choice):
    assert extract_choice(reply, "ABCD") == choice


@pytest.mark.parametrize(
    ("reply", "grade"),
    [
        ("Step [1] is wrong. Grade: [[3]]", 3),
        ("[[ 7.5 ]] and later [[2]]", 7.5),
        ("Rating: [10]", 10),
        ("[[0]]", None),
        ("[[11]] [5]", None),
        ("[[-3]]", None),
        ("Grade: [[N]]", None),
        ("8", None),
    ],
)
def test_a_grade_is_in_brackets_and_on_the_scale(reply, grade):
    assert extract_grade(reply) == grade
