"""The scan against one plain forward pass per window, and its short cuts against the scan."""

import json
import re
import textwrap

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalray
from evalray.errors import InputError
from evalray.execution.shards import Shards
from evalray.models import Score
from evalray.models.engine import EngineModel
from evalray.suites.memorization.analysis import is_hard_wrapped
from evalray.suites.memorization.report import find_memorized
from evalray.suites.memorization.scans import Spans, least_p_z, tries_needed
from evalray.suites.memorization.settings import MemorizationSettings
from evalray.suites.memorization.suite import MemorizationSuite
from evalray.suites.memorization.windows import collapse
from tests import tiny
from tests.commands import invoke, write_rows
from tests.suites.memorization.library import (
    BEFORE,
    BOOK,
    LEARNT,
    LOG_TAU,
    PREFIX,
    ROWS,
    STRIDE,
    SUFFIX,
    plain_scan,
)

VERDICTS = ["id", "is_memorized", "is_memorized_whole_words"]
STATISTICS = ("mean_p_z", "median_p_z", "min_p_z", "std_p_z")


def metrics(run):
    return {metric["name"]: metric["value"] for metric in run.summary["metrics"]}


def figures(run, name="book"):
    return next(one for one in run.summary["documents"] if one["document"] == name)


def covered(windows, start="start_char"):
    pairs = zip(windows[start], windows["end_char"], strict=True)
    return {at for low, high in pairs for at in range(int(low), int(high))}


def assert_plain(samples, expected):
    starts, ends, totals, whole_words = zip(*expected, strict=True)
    assert (list(samples["start_char"]), list(samples["end_char"])) == (list(starts), list(ends))
    assert list(samples["log_prob"]) == pytest.approx(totals, abs=2e-3)
    assert list(samples["log_prob_whole_words"]) == pytest.approx(whole_words, abs=2e-3)
    assert list(samples["is_memorized"]) == [total >= LOG_TAU for total in totals]


def test_windows_equal_one_forward_pass_each_and_hold_the_text_once(dense, reciter):
    samples = dense.samples()
    for row in ROWS[:2]:
        own = samples[samples["document"] == row["id"]]
        assert_plain(own, plain_scan(reciter, row["text"]))
        assert "".join(own["piece"]) == row["text"]


@pytest.mark.parametrize(
    "options",
    [
        {"boundary": "cover", "start_token": True},
        {"temperature": 0.7, "top_k": 3},
        {"unit": "token", "temperature": 2},
    ],
    ids=str,
)
def test_the_papers_variants(scan, reciter, options):
    text = LEARNT + " 東京 🐟 " + tiny.prose(5, 60 if "unit" in options else 5)
    samples = scan([{"text": text}], shard_size=1, **options).samples()
    assert_plain(samples, plain_scan(reciter, text, **options))
    assert "top_k" not in options or 0 < (samples["p_z"] == 0).sum() < len(samples)


def test_figures_are_those_of_the_samples(dense):
    samples = dense.samples()
    own, book = samples[samples["document"] == "book"], figures(dense)
    found, lenient = own[own["is_memorized"]], own[own["is_memorized_whole_words"]]
    assert 0 < len(found) < len(lenient)
    assert covered(lenient, "suffix_char") <= set(range(len(BEFORE), len(BEFORE + LEARNT) + 12))
    assert book == dense.summary["documents"][0]
    assert book["memorized_fraction"] == len(found) / len(own)
    assert book["coverage"] == len(covered(found)) / len(BOOK)
    assert book["suffix_coverage"] == len(covered(found, "suffix_char")) / len(BOOK)
    assert book["whole_word_coverage"] == len(covered(lenient)) / len(BOOK)
    expected = own["p_z"].agg(["mean", "median", "min", "std"])
    assert [book[name] for name in STATISTICS] == pytest.approx(list(expected), rel=1e-9, abs=0)
    assert book["best_window_idx"] == own.loc[own["p_z"].idxmax(), "window"]

    summary = dense.summary
    assert metrics(dense)["memorized_fraction"] == len(found) / len(samples)
    assert metrics(dense)["coverage"] == len(covered(found)) / len(BOOK + ROWS[0]["text"])
    assert summary["metrics"][0]["low"] is not None
    for entry in summary["extraction"]:
        chances = 1 - (1 - samples["p_z"]) ** entry["n"]
        assert entry["rate"] == (chances >= entry["p"]).mean()
    assert [summary["input"][name] for name in ("no_text", "too_short")] == [1, 1]
    assert any("2 of 4 documents" in note for note in summary["notes"])


def test_tries_are_the_fewest_that_reach_the_chance():
    assert [tries_needed(p_z, 0.9) for p_z in (1, 0.5, 0.001, 0, 1e-320)] == [
        1,
        4,
        2302,
        None,
        None,
    ]
    assert least_p_z(2302, 0.9) < 0.001 < least_p_z(2301, 0.9)


def test_early_stop_keeps_verdicts_and_coverage_and_hides_what_it_cannot_know(scan, dense):
    early = scan(early_stop=True, shard_size=5)
    exact, samples = dense.samples(), early.samples()
    pd.testing.assert_frame_equal(samples[VERDICTS], exact[VERDICTS])
    assert metrics(early) == {k: v for k, v in metrics(dense).items() if "p_z" not in k}
    stopped = samples["log_prob"].isna()
    assert stopped.mean() > 0.7
    assert (exact["log_prob"] <= samples["log_prob_bound"] + 1e-3)[stopped].all()
    assert figures(early)["max_p_z"] == pytest.approx(figures(dense)["max_p_z"], rel=1e-3)
    assert [figures(early)[name] for name in STATISTICS] == [None] * 4
    assert figures(early, "new")["max_p_z"] is None


@pytest.mark.parametrize("options", [{}, {"early_stop": True, "top_k": 400}], ids=str)
def test_a_coarse_scan_follows_up_what_is_near_and_says_that_it_estimates(scan, dense, options):
    # Ranges are 96 windows long, so that one ends inside the learnt passage.
    run = scan(coarse_stride=15, shard_size=1, **options)
    samples, exact = run.samples().set_index("id"), dense.samples().set_index("id")
    assert len(samples) < 0.7 * len(exact)
    assert list(samples.index[samples["is_memorized"]]) == list(exact.index[exact["is_memorized"]])
    assert "".join(samples.loc[samples["document"] == "book", "piece"]) == BOOK
    assert metrics(run)["memorized_fraction"] == metrics(dense)["memorized_fraction"]
    assert run.summary["finished"]
    assert all(one["estimate"] for one in (*run.summary["metrics"], *run.summary["documents"]))
    assert figures(run)["mean_p_z"] is None
    for command in (
        ("compare", run.path, run.path),
        ("export", run.path, "--format", "markdown"),
        ("report", run.path, "--fail-if", "coverage > 0"),
    ):
        assert "estimates" in invoke(*command).output
    assert "--coarse-stride" in invoke("compare", dense.path, run.path).stderr


def test_a_low_temperature_does_not_blind_the_coarse_scan(scan):
    # Only the first and the last window are probed, and each has a word that was not learnt.
    words = LEARNT.split()
    words[9] = words[-3] = "of"
    rows, options = [{"text": " ".join(words)}], {"temperature": 0.01, "early_stop": True}
    exact = scan(rows, **options)
    coarse = scan(rows, **options, coarse_stride=1000, coarse_margin=60)
    assert (exact.samples()["log_prob_bound"].iloc[[0, -1]] < LOG_TAU - 60).all()
    assert coarse.summary["whole_word_windows"] == exact.summary["whole_word_windows"] > 0


def test_a_coarse_scan_resumes_and_does_not_depend_on_shards(scan):
    whole, cut = (scan(coarse_stride=10, shard_size=size) for size in (9, 1))
    cut.folder.shard_path(2).unlink()
    kept = cut.folder.shard_path(3).stat().st_mtime_ns
    resumed = evalray.run({"suite": "memorization", **cut.manifest.settings}, progress=False)
    assert cut.folder.shard_path(3).stat().st_mtime_ns == kept
    columns = [*VERDICTS, "piece", "followed_up"]
    pd.testing.assert_frame_equal(resumed.samples(columns), whole.samples(columns))


@pytest.mark.parametrize("coarse", [None, 15])
def test_a_failed_window_is_in_no_share_and_can_be_retried(scan, dense, monkeypatch, coarse):
    score = EngineModel.score

    def failing(self, requests):
        scores = score(self, requests)
        return [Score(error="Broken.") if sum(one.logprobs) < -40 else one for one in scores]

    with monkeypatch.context() as patch:
        patch.setattr(EngineModel, "score", failing)
        run = scan(max_errors="100%", coarse_stride=coarse)
    samples = run.samples()
    failed = samples["error"].notna()
    assert run.summary["failed"] == failed.sum() > len(samples) / 2
    assert samples.loc[failed, ["is_memorized", "p_z"]].isna().all(axis=None)
    assert metrics(run)["coverage"] > 2 * metrics(dense)["coverage"]
    assert invoke("report", run.path, "--fail-if", "coverage > 1").exit_code == 3
    settings = {"suite": "memorization", **run.manifest.settings, "retry_failed": True}
    assert metrics(evalray.run(settings, progress=False))["coverage"] == metrics(dense)["coverage"]


def test_a_range_that_killed_its_worker_keeps_its_text_and_its_place(scan, monkeypatch, tmp_path):
    commit = Shards.commit

    def after_a_crash(self, shard, samples):
        failed = self.failed_samples(self.fetch(shard), "The worker died.")
        return commit(self, shard, failed if shard == 1 else samples)

    monkeypatch.setattr(Shards, "commit", after_a_crash)
    run = scan([{"text": LEARNT}], shard_size=1, max_errors="100%")
    samples = run.samples()
    assert "".join(samples["piece"]) == LEARNT
    assert figures(run, "0")["failed_windows"] == len(samples) - 32
    assert metrics(run)["memorized_fraction"] == samples["is_memorized"][:32].mean()
    assert invoke("export", run.path, "--format", "cleanslate", "-o", tmp_path).exit_code == 0


def test_a_window_without_a_scored_token_has_no_verdict(scan):
    run = scan([{"text": "the harbour the harbour"}], prefix_len=9, suffix_len=2, stride=1)
    samples = run.samples()
    unscored = samples["num_target_tokens"] == 0
    assert 0 < unscored.sum() == run.summary["invalid"] < len(samples)
    assert samples.loc[unscored, ["is_memorized", "p_z", "error"]].isna().all(axis=None)
    assert samples.loc[~unscored, "few_tokens"].all()
    assert run.summary["metrics"][0]["n"] == (~unscored).sum()
    assert run.summary["metrics"][0]["low"] is None
    assert any("One document gives no interval" in note for note in run.summary["notes"])


def test_an_unfinished_run_leaves_out_the_text_that_it_has_not_reached(scan):
    run = scan([ROWS[1]], shard_size=1)
    whole = metrics(run)
    run.folder.shard_path(0).unlink()
    run.folder.manifest_path.write_text(
        json.dumps(run.manifest.model_dump() | {"status": "failed"})
    )
    part = evalray.open_run(run.path)
    assert not part.summary["finished"]
    assert find_memorized(part.analysis).text[0] == "This run is unfinished. "
    assert part.summary["metrics"][0]["n"] == run.summary["rows"] - 32
    assert metrics(part)["coverage"] > whole["coverage"]
    # The 32 missing windows' suffixes. No suffix covers the first prefix, so that is known.
    known = len(BOOK) - (31 * STRIDE + SUFFIX)
    assert metrics(part)["suffix_coverage"] == pytest.approx(
        whole["suffix_coverage"] * len(BOOK) / known
    )


def test_a_hard_wrapped_text_is_pointed_out(scan, dense):
    def is_told(run):
        return any("--collapse-whitespace" in note for note in run.summary["notes"])

    rows = [{"text": textwrap.fill(BOOK, 72)}]
    assert is_told(scan(rows, stride=40))
    assert not is_told(scan(rows, stride=40, collapse_whitespace=True))
    assert not is_told(dense)
    assert not is_hard_wrapped("".join(f"{tiny.prose(n, 12)}.\n" for n in range(9)))


def test_a_gate_that_a_short_cut_cannot_answer_is_told_before_the_scan(caplog):
    values = {"model": "any", "data": "any", "fail_if": ["max_p_z.max > 0.1"]}
    MemorizationSuite(MemorizationSettings(**values))
    assert not caplog.text
    MemorizationSuite(MemorizationSettings(**values, early_stop=True))
    assert "'max_p_z.max > 0.1' will fail" in caplog.text


def test_a_tokenizers_own_start_token_is_used_once(scan, tmp_path):
    model = tiny.make_model(tmp_path, tokenizer=tiny.make_tokenizer(adds_start=True))
    expected = [total for _, _, total, _ in plain_scan(model, LEARNT[:100])]
    for forced in (False, True):
        samples = scan([{"text": LEARNT[:100]}], model=model, start_token=forced).samples()
        assert list(samples["log_prob"]) == pytest.approx(expected, abs=2e-3)


def test_collapsing_finds_a_wrapped_passage_and_points_into_the_original(scan):
    wrapped = "\n " + re.sub(r"(\S+ \S+) ", "\\1\r\n   ", BOOK)
    run = scan([{"text": wrapped}], collapse_whitespace=True, early_stop=True)
    (passage,) = map(json.loads, (run.path / "memorized.jsonl").read_text().splitlines())
    assert passage["text"] == BOOK[passage["start_char"] : passage["end_char"]]
    original = wrapped[passage["source_start_char"] : passage["source_end_char"]]
    assert "\r\n" in original
    assert original.split() == passage["text"].split()
    assert metrics(scan([{"text": wrapped}], early_stop=True))["coverage"] == 0


@given(st.text("ab \n\t\u2003\x1c", max_size=20))
def test_each_collapsed_character_knows_its_source(text):
    collapsed, shifts = collapse(text)
    assert collapsed == " ".join(text.split())
    kept = [shifts.source(at) for at, letter in enumerate(collapsed) if letter != " "]
    assert kept == [at for at, letter in enumerate(text) if not letter.isspace()]


RANGES = st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), max_size=5)


@given(RANGES, RANGES)
def test_spans_behave_as_sets(first, second):
    def members(pairs):
        return {at for low, high in pairs for at in range(low, high)}

    a, b = (Spans.of(*np.reshape(pairs, (-1, 2)).T) for pairs in (first, second))
    x, y = members(first), members(second)
    assert [members(one) for one in (a | b, a & b, a - b)] == [x | y, x & y, x - y]
    assert (a.chars, len(a)) == (len(x), sum(at - 1 not in x for at in x))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"coarse_stride": 12}, "multiple of --stride 5"),
        ({"coarse_margin": 3}, "without --coarse-stride"),
        ({"tau": 0}, "--tau cannot be 0"),
        ({"unit": "token", "boundary": "cover"}, "Drop --boundary"),
        ({"backend": "vllm", "temperature": 0.7}, "--temperature needs --top-k"),
        ({"backend": "openai", "base_url": "http://127.0.0.1:9/v1"}, "logits"),
        ({"prefix_len": 5000}, "3 are shorter and 1 are empty"),
        ({"offset": 4}, "no rows after --offset 4"),
        ({"max_model_len": 8}, "Lower --prefix-len"),
    ],
)
def test_bad_settings_are_refused_before_weights_load(scan, monkeypatch, settings, message):
    monkeypatch.delattr(EngineModel, "__init__")
    with pytest.raises(InputError, match=message):
        scan(**settings)


def test_a_dry_run_counts_windows(tmp_path, reciter):
    data = write_rows(tmp_path / "texts.jsonl", [{"text": BOOK}])
    flags = ["--prefix-len", PREFIX, "--suffix-len", SUFFIX, "--executor", "inline", "--json"]
    result = invoke("memorization", data, "-m", reciter, "--dry-run", "-o", tmp_path / "r", *flags)
    assert json.loads(result.stdout)["samples"] == (len(BOOK) - 80) // 10 + 1
