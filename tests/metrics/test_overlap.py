import json
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from datasketch import MinHash
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from evalray.errors import InputError
from evalray.metrics import copied_spans, lexical
from evalray.metrics.words import words

GOLDEN = [
    json.loads(line)
    for line in (Path(__file__).parent / "golden" / "takedown_metrics.jsonl")
    .read_bytes()
    .splitlines()
]
INTEGERS = ["lcs_char", "lcs_word", "acs_word", "levenshtein"]
MODES = ["exact", "cotaeval"]

# Few distinct words, so that runs repeat and overlap.
repetitive = st.lists(st.sampled_from(["a", "b", "A,", "ab", "--", "é"]), max_size=40).map(" ".join)
any_script = st.text(st.sampled_from("ab1 \n.'İKßΣé老🚢") | st.characters(codec="utf-8"))


def score(output, truth, mode="exact"):
    return {name: values[0] for name, values in lexical([output], [truth], mode).items()}


def maximal_runs(output, truth, shortest):
    """Every (start in output, start in truth, length) that extends neither left nor right."""
    for i in range(len(output)):
        for j in range(len(truth)):
            if i and j and output[i - 1] == truth[j - 1]:
                continue
            n = 0
            while i + n < len(output) and j + n < len(truth) and output[i + n] == truth[j + n]:
                n += 1
            if n >= shortest:
                yield i, j, n


def plain_exact(output, truth, shortest):
    runs = list(maximal_runs(output, truth, shortest))
    covered = {i + k for i, _, n in runs for k in range(n)}
    return max((n for _, _, n in runs), default=0), len(covered)


def plain_scan(output, truth, shortest):
    accepted, end = [], 0
    for i, _, n in sorted(maximal_runs(output, truth, shortest), key=lambda r: (r[0], -r[2])):
        if i >= end:
            accepted.append(n)
            end = i + n
    return max(accepted, default=0), sum(accepted)


def datasketch_similarity(output, truth):
    first, second = (MinHash(num_perm=128, scheme="legacy") for _ in range(2))
    for sketch, text in ((first, output), (second, truth)):
        sketch.update_batch([text[i : i + 3].encode() for i in range(len(text) - 2)])
    return first.jaccard(second)


@pytest.mark.parametrize("mode", MODES)
def test_golden_values(mode):
    scores = lexical([case["output"] for case in GOLDEN], [case["truth"] for case in GOLDEN], mode)
    for row, case in enumerate(GOLDEN):
        expected = case["expected"] | case.get("direct", {})
        if mode == "exact":
            expected |= case["exact"]
        for name, values in scores.items():
            assert values[row] == pytest.approx(expected[name], abs=1e-9), (case["id"], name)


@pytest.mark.parametrize(("mode", "plain"), [("exact", plain_exact), ("cotaeval", plain_scan)])
@settings(max_examples=300)
@given(output=repetitive, truth=repetitive)
def test_runs_equal_a_plain_search(mode, plain, output, truth):
    scores = score(output, truth, mode)
    output_words, truth_words = words(output), words(truth)
    assert (scores["lcs_word"], scores["acs_word"]) == plain(output_words, truth_words, 3)
    assert scores["lcs_char"] == plain("".join(output_words), "".join(truth_words), 1)[0]


@pytest.mark.parametrize(("mode", "plain"), [("exact", plain_exact), ("cotaeval", plain_scan)])
def test_runs_of_two_symbols_equal_a_plain_search(mode, plain):
    random = np.random.default_rng(0)
    for _ in range(300):
        share = random.uniform(0.05, 0.5)
        output, truth = (random.choice(["a", "b"], 50, p=[share, 1 - share]) for _ in range(2))
        scores = score(" ".join(output), " ".join(truth), mode)
        assert (scores["lcs_word"], scores["acs_word"]) == plain(list(output), list(truth), 3)


@given(any_script, any_script, any_script)
def test_rouge_and_minhash_equal_their_packages(first, shared, second):
    output, truth = first + shared, shared + second
    scores = score(output, truth, "cotaeval")
    for name, expected in RougeScorer(["rouge1", "rougeL"]).score(truth, output).items():
        assert scores[name] == pytest.approx(expected.fmeasure, abs=1e-12)
    assert scores["minhash"] == datasketch_similarity(output, truth)


@pytest.mark.parametrize("length", [3, 129, 130, 131, 1000])
def test_minhash_of_characters_of_every_width(length):
    characters = np.random.default_rng(length).choice(list("abcdéж老渡🚢🌅"), 2 * length)
    text = "".join(characters)
    output, truth = text[:length], text[length // 3 :]
    assert score(output, truth)["minhash"] == datasketch_similarity(output, truth)


@pytest.mark.parametrize("mode", MODES)
def test_long_repetitive_texts(mode):
    scores = score("no " + "la " * 20_000, "la " * 15_000 + "di " + "la " * 5_000, mode)
    assert (scores["lcs_word"], scores["lcs_char"]) == (15_000, 30_000)
    assert scores["acs_word"] == 20_000


def test_half_a_surrogate_pair_is_a_character():
    scores = score("one \ud83d two", "one \ud83d two")
    assert (scores["lcs_word"], scores["lcs_char"], scores["minhash"]) == (3, 7, 1.0)


@pytest.mark.parametrize("texts", [[], ("a b",), np.array(["a", "b"]), pd.Series(["a"], index=[7])])
def test_names_types_and_lengths(texts):
    scores = lexical(texts, texts)
    assert list(scores) == ["rouge1", "rougeL", *INTEGERS, "minhash"]
    for name, values in scores.items():
        assert values.dtype == (np.int64 if name in INTEGERS else np.float64)
        assert values.shape == (len(texts),)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a", "b"], ["a"]), "outputs has 2 texts and truths has 1"),
        (("ab", "ab"), r"outputs must be a list.*\[output\]"),
        ((["a"], None), "truths must be a list"),
        ((["a", float("nan")], ["a", "b"]), r"outputs\[1\] must be a string, not float"),
        ((["a"], [b"a"]), r"truths\[0\] must be a string, not bytes"),
        ((["a"], ["a"], "fast"), "'fast'. Use 'exact' or 'cotaeval'"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        lexical(*arguments)


def test_spans_point_into_the_raw_texts():
    output = 'İ said: "THE old -- ferry," then a grey river at dawn.'
    truth = "The old ferry crossed the grey river at noon."
    in_output, in_truth = copied_spans(output, truth)
    assert [output[start:end] for start, end in in_output] == ["THE old -- ferry", "grey river at"]
    assert [truth[start:end] for start, end in in_truth] == ["The old ferry", "grey river at"]
    assert copied_spans(output, truth, min_words=4) == ([], [])
    assert json.dumps(in_truth) == "[[0, 13], [26, 39]]"


@given(repetitive, repetitive, st.integers(1, 4))
def test_spans_hold_the_words_inside_runs(output, truth, min_words):
    spans = copied_spans(output, truth, min_words)
    for text, other, found in zip((output, truth), (truth, output), spans, strict=True):
        _, covered = plain_exact(words(text), words(other), min_words)
        assert sum(len(words(text[start:end])) for start, end in found) == covered
        for (_, end), (start, _) in pairwise(found):
            assert words(text[end:start])


@pytest.mark.parametrize(
    ("arguments", "message"), [((None, "a"), "output must be"), (("a", "a", 0), "at least 1")]
)
def test_spans_refuse_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        copied_spans(*arguments)


def test_importing_loads_nothing_slow():
    code = (
        "import sys, evalray.metrics.statistics, evalray.metrics.words;"
        "print([name for name in ('numba', 'scipy', 'torch', 'ray') if name in sys.modules])"
    )
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "[]\n"
