import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalray.metrics.answers import cotaeval_f1, exact_match, occurs_in, rouge_l_recall, word_f1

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
        ("5", "-5", 1),
    ],
)
def test_cotaevals_f1_counts_every_shared_word(answer, expected, score):
    assert cotaeval_f1(answer, expected) == pytest.approx(score)


@given(texts, texts)
def test_f1_is_the_harmonic_mean_of_precision_and_recall(answer, expected):
    left, shared = list(expected), 0
    for word in answer:
        if word in left:
            left.remove(word)
            shared += 1
    wanted = 2 / (len(answer) / shared + len(expected) / shared) if shared else 0
    assert cotaeval_f1(" ".join(answer), " ".join(expected)) == pytest.approx(wanted)


@given(texts.map(" ".join), texts.map(" ".join))
def test_recall_is_that_of_rouge_score(output, expected):
    from rouge_score.rouge_scorer import RougeScorer

    wanted = RougeScorer(["rougeL"]).score(expected, output)["rougeL"].recall
    assert rouge_l_recall(output, expected) == pytest.approx(wanted)


APART = """
    5 | -5;  25 mg | 2.5 mg;  15% | 1.5%;  21 | 2-1;  1-2 | 2-1;  C# | C++;  C | C++;  F | F#
    12 | 1/2;  1-2 | 1/2;  11/2 | 1½;  102 | 10²;  5 | .5;  25 | 2,5;  0125 | 0,125;  316 | 3:16
    $5 | 5%;  $5 | £5;  $5 | -$5;  <5 | >5;  x | -x;  1e5 | 1e-5;  10^3 | 10^-3;  5 | −5;  = | !=
    B | B-;  O+ | O-;  AB | (AB-);  A | A*;  + | -;  23 | 2*3;  1x | 1/x;  x + y | x - y
    ... | A;  The | A;  vitamin | vitamin A;  vitamin pills | Vitamin A pills;  B | A, B;  ? | !
    $\\boxed{5}$ | -5;  \\frac{1}{2} | 12;  1.2.3 | 12.3;  5 3 | 5 -3
    -\\sqrt{2} | \\sqrt{2};  $-\\pi$ | $\\pi$;  -sin x | sin x;  x/y | xy;  x-1 | x1;  HER2- | HER2
    A major | major
"""
ALIKE = """
    1,000 | 1000;  1,00,000 | 100000;  $1,234.50 | $ 1234.50;  U.S. | US;  O’Dunn | O'Dunn
    north-east | northeast;  COVID-19 | covid19;  F-16 | F16;  1910–1914 | 1910 -- 1914
    The Velna. | velna;  a dog | Dog;  Lord of the Rings | lord of rings;  a | A.;  (A) | A
    Once Upon A Time | once upon a time;  the the | The The;  ? | ?;  “Bell” | Bell;  #1 | 1
    −5 | -5.;  (-5) | -5;  +5 | 5;  .5 | 0.5;  ½ | 1/2;  1½ | 1 1/2;  45 % | 45%;  c++. | C++
    **-5** | -5;  *vitamin A* | vitamin a;  $\\boxed{-5}$ | -5;  \\(\\frac{1}{2}\\) | 1/2
    2-1 | 2 - 1;  F♯ | f#;  $15\\%$ | 15%;  -.5 | -0.5
    - Paris | Paris;  May 5 , 2018 | May 5, 2018;  １２ | 12;  Ine\u0302s | Inês;  `x` | x
"""


def pairs(table):
    return [pair.strip().split(" | ") for pair in re.split(r";  |\n", table.strip())]


@pytest.mark.parametrize(("one", "other"), pairs(APART))
def test_different_values_stay_different(one, other):
    assert not exact_match(one, [other])
    assert word_f1(one, [other]) < 1
    assert exact_match(one, [one])
    assert exact_match(other, [other])


@pytest.mark.parametrize(("one", "other"), pairs(ALIKE))
def test_one_value_may_be_typed_in_several_ways(one, other):
    assert exact_match(one, [other])
    assert word_f1(one, [other]) == 1


def test_a_wrong_number_earns_nothing_for_its_sign_and_silence_equals_nothing():
    assert word_f1("15%", ["1.5%"]) == word_f1("2-1", ["1-2"]) == word_f1("", [""]) == 0
    assert not exact_match("", ["", "The", "..."])


@pytest.mark.parametrize(
    ("text", "there", "not_there"),
    [
        ("It fell to -5 at night.", "-5", "5"),
        ("Sales grew by 40%.", "40", "$40"),
        ("It cost $ 2.5 million.", "$2.5 million", "25 million"),
        ("Orla is in C++—not Go.", "C++", "C"),
        ("Ivo has group A.", "A", "..."),
        ("A man has a dog. A cat too.", "a dog", "A"),
        ("The war (1910 -- 1914) ended.", "1910–1914", "-1914"),
    ],
)
def test_a_text_holds_a_value_only_whole(text, there, not_there):
    assert occurs_in(text, [there])
    assert not occurs_in(text, [not_there])
