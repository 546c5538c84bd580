"""Scorers against labels, thresholds, and what reads the run: the report, compare and export."""

import csv
import json
import re

import numpy as np
import pandas as pd
import pytest

from evalray.metrics.ranking import RankedScores
from evalray.report.compare import compare_runs
from evalray.suites.selfcheck.analysis import Labelled
from evalray.suites.selfcheck.report import SelfcheckPresentation
from tests import tiny
from tests.commands import invoke, write_rows
from tests.suites.selfcheck.runs import EXAMPLE, UNLABELLED, finished, selfcheck, values

MEAN = "ngram:pool=mean"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    flags = ("--scorer", "ngram", "--scorer", MEAN, "--shard-size", 4)
    return finished("example:selfcheck", tmp_path_factory.mktemp("labelled") / "run", *flags)


def test_the_metrics_follow_from_the_saved_sentences(run):
    frame = run.samples().query("group == @MEAN")
    score, label = frame["score"], frame["label"]
    mixed = frame.groupby("passage")["label"].transform("mean") < 0.99
    answers = frame.groupby("passage")[["passage_score", "label"]].mean()
    rankings = {
        "nonfact": RankedScores(score, label > 0),
        "nonfact_star": RankedScores(score[mixed], label[mixed] == 1),
        "factual": RankedScores(1 - score, label == 0),
    }
    expected = {
        **{f"auc_pr_{task}": own.auc_pr() for task, own in rankings.items()},
        **{f"ap_{task}": own.average_precision() for task, own in rankings.items()},
        **{kind: answers.corr(kind).iloc[0, 1] for kind in ("pearson", "spearman")},
    }

    found = values(run, MEAN)

    assert {name: found[name] / 100 for name in expected} == pytest.approx(expected)
    assert not found.keys() & {"balanced_accuracy_nonfact", "flagged", "unreadable"}
    assert run.summary["chance"][MEAN]["nonfact"] == pytest.approx(100 * (label > 0).mean())
    area = next(one for one in run.summary["metrics"] if one["name"] == "auc_pr_nonfact")
    assert area["low"] < area["value"] <= area["high"]
    assert area["n"] == len(frame)


def test_a_threshold_is_judged_only_on_answers_that_it_never_saw():
    scores = [[0.1, 0.9], [0.1, 0.9], [0.1, 0.9], [0.1, 0.9], [0.1, 0.2]]
    answers = pd.DataFrame({"scores": scores, "labels": [[0, 1]] * 5, "document_hash": range(5)})
    labelled = Labelled(answers.assign(score=0.5, mean_label=0.5, sentences=2))

    # Fitted on all five it would be right every time. The other four put the cut at 0.5.
    assert labelled.threshold == pytest.approx(0.15)
    assert labelled.statistic("heldout_recall", None)(np.ones(5)) == 80
    assert labelled.statistic("balanced_accuracy_nonfact", 0.5)(np.ones(5)) == 90


def test_a_later_run_flags_by_the_fitted_threshold(run, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", UNLABELLED)
    fitted = {one["group"]: one["value"] for one in run.summary["thresholds"]}
    flags = ("--scorer", "ngram:pool=mean,n=1", "--threshold-from", run.path)

    later = finished(data, tmp_path / "later", *flags)
    gated = selfcheck(data, tmp_path / "later", *flags, "--fail-if", "flagged > 0.1")

    frame = later.samples()
    assert list(frame["flagged"]) == list(frame["score"] > fitted[MEAN])
    assert values(later)["flagged"] == pytest.approx(frame["flagged"].mean())
    assert gated.exit_code == 3
    assert f"flags {frame['flagged'].sum()} of 34 sentences" in " ".join(gated.output.split())
    for other, message in (
        (("--num-samples", 2, *flags), "fitted with 4, and this run has 2"),
        (("--scorer", "ngram:n=2", "--threshold-from", run.path), "only for the same scorer"),
        (("--threshold-from", later.path), "has no thresholds"),
    ):
        assert message in " ".join(selfcheck(data, tmp_path / "other", *other).output.split())


def test_labels_of_one_kind_give_no_figures_and_pass_no_gate(tmp_path):
    rows = [row | {"labels": [0, None, *[0] * (len(row["labels"]) - 2)]} for row in EXAMPLE[:2]]
    data = write_rows(tmp_path / "rows.jsonl", rows)

    result = selfcheck(data, tmp_path / "run", "--json", "--fail-if", "auc_pr_factual < 50")

    summary = json.loads(result.stdout)
    assert result.exit_code == 3
    valued = [one["name"] for one in summary["metrics"] if one["value"] is not None]
    assert valued == ["score", "refused"]
    assert not summary["thresholds"]
    assert "not of both kinds" in summary["notes"][0]


def test_two_scorers_are_compared_by_their_ranking_and_not_their_scale(run):
    (group,) = compare_runs(f"{run.path}:ngram", f"{run.path}:{MEAN}").groups

    changes = {change.metric.name: change for change in group.changes}
    assert "score" not in changes
    gap = values(run, MEAN)["ap_nonfact"] - values(run)["ap_nonfact"]
    assert changes["ap_nonfact"].difference == pytest.approx(gap)


def test_the_report_has_the_curves_and_each_sentence_with_the_sample_against_it(run, tmp_path):
    presentation = SelfcheckPresentation(run.analysis)
    shard = run.folder.read_shard(0).to_pylist()
    sentences = [one for one in shard if (one["passage"], one["group"]) == ("tessaly-light", MEAN)]

    item = presentation.item(sentences)
    invoke("report", run.path, "--redact", "-o", tmp_path / "redacted.html")

    shades = presentation.marks(item)["response"].shaded
    assert [item["response"][one.start : one.end] for one in shades] == EXAMPLE[1]["sentences"]
    assert max(shades, key=lambda one: one.level) is shades[1]
    assert shades[1].detail == EXAMPLE[1]["samples"][sentences[1]["against"]]
    panels = presentation.charts()[0].panels
    assert [(one.title, len(one.lines)) for one in panels] == [
        (title, 2) for title in ("NonFact", "NonFact*", "Factual")
    ]
    assert EXAMPLE[1]["response"] in run.folder.report_path.read_text()
    assert not re.search("granite|Brunna", (tmp_path / "redacted.html").read_text())


def test_exports_have_a_row_for_each_answer(run, tmp_path):
    invoke("export", run.path, "--format", "passages", "-o", tmp_path)
    sheet = invoke("export", run.path, "--format", "answers", "--group", MEAN).stdout

    again = [json.loads(line) for line in (tmp_path / "passages.jsonl").open()]
    assert [row | {"labels": None} for row in again] == [row | {"labels": None} for row in EXAMPLE]
    assert again[1]["labels"] == [0, 0.5, 0]
    rows = list(csv.DictReader(sheet.removeprefix("\ufeff").splitlines()))
    assert (len(rows), rows[1]["highest_sentence"]) == (10, EXAMPLE[1]["sentences"][1])


@pytest.mark.pretrained
def test_unigrams_give_the_papers_figures_on_wikibio(real_data, tmp_path):
    if not (real_data / "selfcheck").is_dir():
        pytest.skip("EVALRAY_TEST_DATA holds no selfcheck/")

    run = finished(real_data / "selfcheck", tmp_path / "run")

    names = ("auc_pr_nonfact", "auc_pr_nonfact_star", "auc_pr_factual", "pearson", "spearman")
    published = [85.63, 41.04, 58.47, 64.71, 64.91]
    assert [values(run)[name] for name in names] == pytest.approx(published, abs=0.1)
    chance = list(run.summary["chance"]["ngram"].values())
    assert chance == pytest.approx([72.96, 29.72, 27.04], abs=0.005)


@pytest.mark.slow
def test_scores_of_one_name_and_another_model_are_not_compared(tmp_path):
    flags, classes = ("-n", 3, "--scorer", f"nli:model={tmp_path}/nli"), ("entails", "contradicts")
    for seed in (0, 1):
        tiny.make_classifier(tmp_path / "nli", classes, seed, 512)
        finished("example:selfcheck", tmp_path / str(seed), *flags)

    assert "Left out score" in " ".join(compare_runs(tmp_path / "0", tmp_path / "1").notes)
