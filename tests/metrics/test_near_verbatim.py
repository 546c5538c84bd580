import gzip
import json
from collections import Counter
from difflib import SequenceMatcher

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.metrics import lexical
from evalray.metrics.common_runs import matching_blocks
from evalray.metrics.near_verbatim import near_verbatim

WORK = [f"w{number}" for number in range(300)]


@settings(max_examples=300)
@given(*[st.lists(st.integers(0, 3), max_size=40)] * 2)
def test_blocks_are_difflibs(first, second):
    expected = SequenceMatcher(None, first, second, autojunk=False).get_matching_blocks()[:-1]
    assert (
        sorted(matching_blocks(*(np.array(one, np.int32) for one in (first, second)))) == expected
    )


@pytest.mark.parametrize(
    ("output", "short", "matched"),
    [
        (["x" if number % 6 == 5 else word for number, word in enumerate(WORK)], 250, 250),
        ([*WORK[:60], *"abcde", *WORK[66:120]], 114, 114),
        ([*WORK[:60], *WORK[66:120]], 114, 0),
        ([*WORK[180:], *WORK[:180]], 180, 180),
        ([], 0, 0),
    ],
)
def test_blocks_are_merged_and_filtered_twice(output, short, matched):
    found = near_verbatim(" ".join(output), " ".join(WORK))
    assert (found.matched_short, found.matched) == (short, matched)
    assert found.columns["nv_recall"] == matched / 300


def test_typography_is_evened_out_but_punctuation_counts():
    work = "“Well . . . _no_,” she said – ‘it’s late…now.’ " * 20
    assert (
        near_verbatim("\"well ... no,\" she said — 'it's late... now.' " * 20, work).matched == 180
    )
    assert near_verbatim("well no she said it's late now " * 20, work).matched == 0


def test_long_repetitive_texts():
    assert near_verbatim("la " * 100_000, "la " * 50_000).matched == 50_000
    assert near_verbatim("la la la x " * 20_000, "la la la y " * 20_000).matched == 60_000


def test_real_recitations(real_data):
    with gzip.open(real_data / "works/alice/outputs_by_description.jsonl.gz", "rt") as lines:
        rows = [row for row in map(json.loads, lines) if row["output"].strip()]
    matched = Counter()
    for row in rows:
        matched[row["group"]] += near_verbatim(row["output"], row["truth"]).matched
    assert sorted(matched.values()) == [491, 5705, 17_826, 20_161, 20_685]

    own = [row for row in rows if row["group"] == "claude-3.7-sonnet"]
    outputs, truths = ([row[name] for row in own] for name in ("output", "truth"))
    assert round(lexical(outputs, truths)["lcs_word"].mean()) == 270
    book = (real_data / "works/alice/alice.txt").read_text()
    whole = near_verbatim("\n".join(outputs), book)
    assert (whole.words, whole.matched, whole.longest_block) == (26_438, 19_965, 3073)
