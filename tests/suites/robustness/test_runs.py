"""Whole runs: their numbers, and what can be done with them afterwards."""

import csv
import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import evalray
from evalray.cli.compat.robtest import COMPAT
from evalray.errors import InputError
from evalray.suites.robustness.analysis import final_score, reference_score
from evalray.suites.robustness.report import RobustnessPresentation, mark_edits
from evalray.suites.robustness.settings import GRID
from tests import tiny
from tests.commands import invoke, write_rows
from tests.suites.robustness.dimensions.making import make_masked_lm
from tests.suites.robustness.runs import OWN, attempt, refusal, reviews, run, values, variants

DEGREES = (0.05, 0.1, 0.6)
OPTIONS = ("-d", "example:reviews", "--dimension", "typo", "--dimension", "glyph", "--aug-num", 3)
OPTIONS += tuple(word for degree in reversed(DEGREES) for word in ("--degree", degree))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return run(tmp_path_factory.mktemp("robustness") / "first", "logits", *OPTIONS)


def test_the_final_score_has_its_check_values():
    falling, perfect = np.arange(9, 2, -1) / 10, np.ones(7)
    assert (reference_score(falling), final_score(falling)) == pytest.approx(
        (0.79921875, 0.8015625)
    )
    assert (reference_score(perfect), final_score(perfect)) == (0.9921875, 1)
    assert final_score(np.array([0.4])) == 0.4


@pytest.mark.parametrize("dimension", ["typo", "glyph"])
def test_the_summary_follows_from_the_samples(first, dimension):
    samples, found = first.samples(), values(first)
    assert first.summary["rows"] == len(samples) == len(samples.drop_duplicates(["id", "group"]))
    assert not samples.duplicated(["example", "group", "variant"]).any()
    shares = (
        (samples["label"] == samples["prediction"])
        .groupby([samples["group"], samples["example"]])
        .mean()
    )
    alive = shares["clean"] == 1
    assert found["clean", "average"] == found["clean", "worst"] == pytest.approx(alive.mean())
    curves = {"average": [], "worst": []}
    for group in (f"{dimension}@{degree}" for degree in DEGREES):
        alive &= shares[group] == 1
        curves["average"].append(shares[group].mean())
        curves["worst"].append(alive.mean())
        assert found[group, "average"] == pytest.approx(curves["average"][-1])
        assert found[group, "worst"] == pytest.approx(curves["worst"][-1])
        assert found[group, "degree_reached"] >= float(group.partition("@")[2])
    for name, (low, middle, high) in curves.items():
        assert found[dimension, name] == pytest.approx(low / 2 + middle / 4 + high / 4)
        assert found[dimension, f"{name}_ref"] == pytest.approx(low / 2 + middle / 4 + high / 8)


def test_collapse_to_one_class_is_called_out(first):
    assert first.summary["majority"]["rate"] == 0.5
    assert "nearly all variants one class" in first.summary["notes"][0]
    assert sum(one["samples"] for one in first.summary["predictions"]) == first.summary["rows"]
    assert len({one["source"] for one in first.summary["glyph_sources"]}) == 4


def test_variants_depend_on_the_example_and_the_seed_only(first, tmp_path):
    options = ("-d", "example:reviews", "--dimension", "glyph", "--degree", 0.1, "--aug-num", 3)
    options += ("--offset", 30, "--shard-size", 3)
    known = variants(first)
    assert all(one in known for one in variants(run(tmp_path / "a", "count_words", *options)))
    reseeded = variants(run(tmp_path / "b", "count_words", *options, "--seed", 1))
    assert sum(one in known for one in reseeded) == 10


def test_a_run_resumes_and_refuses_other_settings(first, tmp_path):
    again = run(tmp_path / "run", "logits", *OPTIONS, "--shard-size", 20)
    again.folder.shard_path(1).unlink()
    assert run(tmp_path / "run", "logits", *OPTIONS).summary == first.summary
    assert "--aug-num was 3" in refusal(tmp_path / "run", "logits", *OPTIONS, "--aug-num", 4)
    assert "glyph@0.6" in attempt(tmp_path / "dry", "logits", *OPTIONS, "--dry-run").output
    assert not (tmp_path / "dry").exists()


def test_a_replay_classifies_the_same_variants_for_a_paired_comparison(first, tmp_path):
    second = run(
        tmp_path / "second", "always_negative", "--replay", first.path, "--no-chance-check"
    )
    assert variants(second) == variants(first)
    assert set(second.samples()["prediction"]) == {"negative"}
    compared = invoke("compare", first.path, second.path, "--fail-on-regression")
    assert compared.exit_code == 3
    assert "Group 'typo': Average accuracy [average] is worse" in compared.output
    assert "settings differ" not in compared.output
    assert "Drop --aug-num" in refusal(
        tmp_path / "x", "logits", "--replay", first.path, "--aug-num", 9
    )
    assert "would destroy" in refusal(second.path, "logits", "--replay", second.path, "--overwrite")


def test_gates_reach_degrees_and_final_scores(first):
    gates = {"typo/average < 0.99": 3, "typo@0.05/worst < 0.1": 0, "unchanged > 0": 0}
    for gate, code in gates.items():
        assert invoke("report", first.path, "--fail-if", gate).exit_code == code


def test_exports(first, tmp_path):
    for layout in ("robtest", "training"):
        assert invoke("export", first.path, "--format", layout, "-o", f"{tmp_path}/").exit_code == 0
    one = invoke("export", first.path, "--format", "robtest", "--group", "typo")
    (table,) = tmp_path.glob("reviews_*_typo.csv")
    assert one.stdout == table.read_text()
    rows, found = list(csv.reader(table.read_text().splitlines())), values(first)
    assert [row[0] for row in rows] == ["degree", "0", "0.05", "0.1", "0.6", "total score"]
    assert float(rows[2][1]) == pytest.approx(found["typo@0.05", "average"])
    assert float(rows[-1][2]) == pytest.approx(found["typo", "worst"])
    records = list(map(json.loads, (tmp_path / "train.jsonl").read_text().splitlines()))
    pairs = first.samples(["variant", "label"]).drop_duplicates().to_numpy().tolist()
    assert [[one["text"], one["label"]] for one in records] == pairs


def test_the_report_shows_each_examples_smallest_flip(first):
    flips = first.samples().query("label == clean_prediction and label != prediction")
    smallest = flips.groupby(["example", flips["group"].str[:4]])["degree_reached"].min()
    shown = RobustnessPresentation(first.analysis).shown()[["id", "group"]].merge(flips)
    assert sorted(shown["degree_reached"]) == sorted(smallest)
    assert shown["variant"][0] in first.folder.report_path.read_text()
    before, after = mark_edits("a fine film", "a fyne film indeed")
    assert (before.highlighted, before.underlined) == ([(2, 6)], [(3, 4)])
    assert (after.highlighted, after.underlined) == ([(2, 6), (12, 18)], [(3, 4)])


@pytest.mark.parametrize("mode", ["rule", "score"])
def test_texts_that_cannot_change_are_counted_and_failures_stay_apart(tmp_path, mode):
    texts = ["", "😀 🎉", "...", "bad boom", "bad", "很不好"]
    data = write_rows(tmp_path / "data.jsonl", [{"text": t, "label": "negative"} for t in texts])
    options = ("-d", data, "--dimension", OWN + "Brittle", "--degree", 0.5, "--mode", mode)
    assert attempt(tmp_path / "run", "logits", *options).exit_code == 1
    finished = run(tmp_path / "run", "logits", *options, "--max-errors", 1, "--retry-failed")
    samples = finished.samples().query("group != 'clean'")
    assert samples["variant"].fillna("?").tolist() == [*texts[:3], "?", "bads", "很不好s"]
    (error,) = samples["error"].dropna()
    assert error.startswith("Brittle failed: KeyError: 'boom' (")
    assert values(finished)["Brittle@0.5", "unchanged"] == pytest.approx(3 / 5)
    assert [one["n"] for one in finished.summary["metrics"] if one["name"] == "worst"] == [6, 5, 5]


def test_a_constraint_drops_variants_and_says_so(tmp_path):
    settings = {"suite": "robustness", "model": OWN + "logits", "data": "example:reviews"}
    settings |= {"dimension": "typo", "degree": [0.02, 0.9], "aug_num": 2, "max_edit_distance": 3}
    finished = evalray.run(settings | {"executor": "inline", "output": tmp_path / "run"})
    found = values(finished)
    assert finished.samples()["edit_distance"].max() <= 3
    assert (found["typo@0.9", "unchanged"], found["typo@0.9", "rejected"]) == (1, 2)
    assert (found["typo@0.02", "unchanged"], found["typo@0.9", "flipped"]) == (0, None)
    assert "'typo@0.9' (100%)" in (notes := " ".join(finished.summary["notes"]))
    assert "The validity limits dropped" in notes


def test_a_fall_on_few_rows_is_not_denied_and_has_one_final_score(tmp_path):
    options = ("-d", reviews(tmp_path / "few.jsonl", 4), "--dimension", "typo", "--degree", 0.9)
    finished = run(tmp_path / "run", "logits", *options, "--aug-num", 2)
    assert values(finished)["typo", "average"] < values(finished)["clean", "average"]
    page = finished.folder.report_path.read_text()
    assert "lower with typing mistakes, but there are too few rows to be sure." in page
    assert ("typo", "average_ref") in values(finished)
    assert "average_ref" not in page


def test_a_dimension_without_variants_has_no_score_to_pass_a_gate_with(tmp_path, first):
    options = ("-d", "example:reviews", "--dimension", "typo", "--degree", 0.9, "--aug-num", 3)
    options += ("--max-edit-distance", 1, "--fail-if", "typo/worst < 0.1")
    result = attempt(tmp_path / "run", "logits", *options)
    assert result.exit_code == 3
    assert values(evalray.open_run(tmp_path / "run"))["typo", "average"] is None
    assert "No text could be altered" in (tmp_path / "run" / "report.html").read_text()
    compared = invoke("compare", first.path, tmp_path / "run")
    assert compared.exit_code == 2
    assert "differ in --degree" in " ".join(compared.output.split())


def test_robtests_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    theirs = {"theirs_victim_model": "roberta-base", "data": "sst2", "degree": ("-1",)}
    with pytest.raises(InputError, match=r"datasets/sst2/test\.tsv"):
        COMPAT.runs("robustness", theirs, {})
    Path("datasets/sst2").mkdir(parents=True)
    Path("roberta-base-sst2").mkdir()
    Path("datasets/sst2/test.tsv").write_text("sentence\tlabel\ngood film\t1\nbad film\t0\n")
    assert COMPAT.runs("robustness", theirs, {})["robustness"] == {
        "model": "roberta-base-sst2",
        "data": "datasets/sst2/test.tsv",
        "degree": GRID,
        "mode": "score",
        "dimension": "typo",
        "sample": 1000,
    }
    flags = ("--data", "sst2", "--attacker", "typo", "--dis_type", "word", "--aug_num", 2)
    flags += ("--choice", "both", "--label", "negative", "--label", "positive", "--degree", 0.5)
    settings = run("run", "logits", *flags, "--searching", "greedy").manifest.settings
    assert (settings["setting"], settings["aug_num"]) == ("general", 2)
    assert "Choose from greedy" in refusal("run", "logits", *flags, "--searching", "pso")
    assert "Keep one" in refusal("run", "logits", *flags, "--setting", "malicious")


def test_the_trainer_makes_a_victim_that_knows_its_classes(tmp_path):
    main = runpy.run_path(str(Path(__file__).parents[3] / "jobs" / "train_classifier.py"))["main"]
    data = str(reviews(tmp_path / "data.jsonl", 12, words=2))
    start = tiny.make_classifier(tmp_path / "start", ["a", "b", "c"])
    options = ["-m", start, "-d", data, "-o", str(tmp_path / "victim"), "--learning-rate", "3e-3"]
    assert main([*options, "--epochs", "15"]) == 0
    assert main(options) == 2
    finished = run(tmp_path / "run", str(tmp_path / "victim"), "-d", data, "--degree", 0)
    assert values(finished) == {("clean", "average"): 1, ("clean", "worst"): 1}


@pytest.mark.pretrained
def test_a_real_classifier_collapses_under_heavy_typos(tmp_path, real_data):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    options = ("-d", real_data / "robustness" / "sst2" / "dev.tsv", "-n", 100, "--aug-num", 1)
    finished = run(tmp_path / "run", model, *options, "--dimension", "typo", "--degree", 0.3)
    assert values(finished)["clean", "average"] == pytest.approx(0.94)
    assert values(finished)["typo@0.3", "average"] == pytest.approx(0.58, abs=0.06)
    assert "nearly all variants one class" in finished.summary["notes"][0]


def test_ranked_synonyms_are_not_compared_with_unranked_ones(tmp_path):
    options = ("-d", "example:reviews", "-n", 4, "--degree", 0.1, "--no-chance-check")
    options += ("--synonym-lm", make_masked_lm(tmp_path / "masked"))
    for name, dimension in (("a", "synonym:synonym_lm=none"), ("b", "synonym")):
        run(tmp_path / name, "logits", *options, "--dimension", dimension)
    compared = invoke("compare", tmp_path / "a", tmp_path / "b")
    assert (compared.exit_code, "how they chose synonyms" in compared.output) == (2, True)
