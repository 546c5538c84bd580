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
from evalray.metrics.overlap import words
from tests.text import reference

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


def covered(text, other, min_words):
    """Which of the text's letters lie in a quote of the other."""
    runs = (run for run in reference.runs(text, [other]) if run.words >= min_words)
    return {place for run in runs for place in range(run.start, run.end)}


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


@settings(max_examples=150)
@given(output=repetitive, truth=repetitive)
def test_cotaevals_runs_equal_a_plain_scan(output, truth):
    scores = score(output, truth, "cotaeval")
    output_words, truth_words = words(output), words(truth)
    assert (scores["lcs_word"], scores["acs_word"]) == plain_scan(output_words, truth_words, 3)
    assert scores["lcs_char"] == plain_scan("".join(output_words), "".join(truth_words), 1)[0]


@settings(max_examples=100)
@given(output=repetitive, truth=repetitive)
def test_the_longest_runs_equal_a_plain_search(output, truth):
    scores, longest = score(output, truth), reference.longest(output, [truth])
    letters = (reference.parse(text)[0] for text in (output, truth))
    assert scores["lcs_word"] == (longest if longest >= 3 else 0) <= scores["acs_word"]
    assert scores["lcs_char"] == max((n for _, _, n in maximal_runs(*letters, 1)), default=0)


def test_runs_of_two_words_equal_a_plain_search():
    random = np.random.default_rng(0)
    for _ in range(200):
        share = random.uniform(0.05, 0.5)
        output, truth = (random.choice(["ab", "cd"], 50, p=[share, 1 - share]) for _ in range(2))
        runs = list(maximal_runs(output, truth, 3))
        inside = {i + k for i, _, n in runs for k in range(n)}
        exact, scanned = (score(" ".join(output), " ".join(truth), mode) for mode in MODES)
        assert exact["lcs_word"] == max((n for _, _, n in runs), default=0)
        assert exact["acs_word"] == len(inside)
        assert (scanned["lcs_word"], scanned["acs_word"]) == plain_scan(output, truth, 3)


@given(*[st.text(st.characters(max_codepoint=127) | st.sampled_from("ab '"))] * 3)
def test_rouge_equals_its_package_on_ascii(first, shared, second):
    scores = score(first + shared, shared + second)
    expected = RougeScorer(["rouge1", "rougeL"]).score(shared + second, first + shared)
    for name, own in expected.items():
        assert scores[name] == pytest.approx(own.fmeasure, abs=1e-12)


@pytest.mark.parametrize(
    "text",
    [
        "Старый паром пересёк реку на рассвете",
        "老渡船在黎明时分过河，傍晚才回到码头。",
        "古いふねがあさはやく川をわたった",
        "낡은 배가 새벽에 강을 건넜다",
        "पुरानी नाव ने भोर में नदी पार की",
        "عبرت العبارة القديمة النهر عند الفجر",
        "เรือข้ามฟากเก่าข้ามแม่น้ำตอนเช้า",
    ],
)
def test_every_script_is_measured(text):
    same, half = score(text, text), score(text[: len(text) // 2], text)
    assert (same["rouge1"], same["rougeL"]) == (1, 1)
    assert same["lcs_word"] >= 4
    assert 0.4 < half["rougeL"] < 0.8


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


@pytest.mark.parametrize(("mode", "expected"), [("exact", (0, 6, 1)), ("cotaeval", (3, 7, 1))])
def test_half_a_surrogate_pair_is_no_error(mode, expected):
    scores = score("one \ud83d two", "one \ud83d two", mode)
    assert (scores["lcs_word"], scores["lcs_char"], scores["minhash"]) == expected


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
    in_output, in_truth = copied_spans(output, truth, min_words)

    def marked(text, spans):
        offsets = enumerate(reference.parse(text)[2])
        return {place for place, at in offsets if any(start <= at < end for start, end in spans)}

    assert marked(output, in_output) == covered(output, truth, min_words)
    for run in reference.runs(output, [truth]):
        own = set(range(run.place, run.place + run.end - run.start))
        assert run.words < min_words or own <= marked(truth, in_truth)
    for (_, end), (start, _) in pairwise(in_output):
        assert words(output[end:start])


@pytest.mark.parametrize(
    ("arguments", "message"), [((None, "a"), "output must be"), (("a", "a", 0), "at least 1")]
)
def test_spans_refuse_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        copied_spans(*arguments)


def test_importing_loads_nothing_slow():
    code = (
        "import sys, evalray.metrics.statistics, evalray.metrics.answers;"
        "print([name for name in ('numba', 'scipy', 'torch', 'ray') if name in sys.modules])"
    )
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "[]\n"
