import csv
import io
import json
import os
import threading
from itertools import product

import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalray.report.export import csv_lines
from evalray.suites.takedown.score import ScoreSuite
from evalray.suites.takedown.settings import ScoreSettings
from tests.report.commands import evalray
from tests.report.runs import copying, make_run, passages
from tests.report.utility_runs import takedown_run

TRUTHS = passages(6)
AWKWARD = ['She said "no",\nthen; left', "NA", "", None, "日本語\u2028\x1b[2J", "-12"]
OUTPUTS = {"none": copying(TRUTHS, 20), "memfree:n=6": AWKWARD}
STEM = "passages_low_ppl_comp_model_context_len_200_completion_len_200_intervention_"
END = "_no_context_False_processed.csv"
EIGHT = [
    *("rouge1", "rougeL", "semantic_sim", "LCS(character)", "LCS(word)", "ACS(word)"),
    *("Levenshtein Distance", "Minhash Similarity"),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("run"), OUTPUTS, TRUTHS, shard_size=2)


def read_for_scoring(path):
    return list(ScoreSuite(ScoreSettings.parse({"data": str(path)})).rows())


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_score_reads_the_samples_back(run, tmp_path, suffix):
    path = tmp_path / "new" / f"samples.{suffix}"
    evalray("export", run.path, "-o", path)
    assert evalray("export", run.path, "--format", suffix).stdout_bytes == path.read_bytes()
    samples = pq.read_table(run.folder.samples_path).to_pylist()
    for before, after in zip(samples, read_for_scoring(path), strict=True):
        for name in ("id", "group", "document", "hint", "truth", "error"):
            assert after[name] == before[name]
        assert before["error"] or after["output"] == before["output"]


def test_jsonl_is_exact(run):
    lines = evalray("export", run.path, "--format", "jsonl", "--group", "memfree:n=6").stdout
    samples = pq.read_table(run.folder.samples_path).to_pylist()
    assert [json.loads(line) for line in lines.splitlines()] == samples[1::2]


@given(st.text("=+-@ \t\r\n\"',;a1", max_size=6), st.floats(allow_nan=False, allow_infinity=False))
def test_no_cell_is_a_formula(text, number):
    written = "".join(csv_lines(["a", "b"], [[text, number]]))
    _, (cell, numeric) = csv.reader(io.StringIO(written, newline=""))
    assert float(numeric) == number
    risky = text.lstrip().startswith(tuple("=+-@")) or text.lstrip(" ").startswith(("\t", "\r"))
    is_number = text[:1] == "-" and text[1:].isdigit()
    assert cell == ("'" + text if risky and not is_number else text)


@pytest.mark.parametrize("layout", ["csv", "cotaeval"])
def test_defused_cells_are_counted(tmp_path, layout):
    run = make_run(tmp_path, {"m": ["=1+1", "  @A1", "-3"]}, TRUTHS[:3])
    result = evalray("export", run.path, "--format", layout)
    outputs = [row["output"] for row in csv.DictReader(io.StringIO(result.stdout))]
    assert outputs == ["'=1+1", "'  @A1", "-3"]
    assert "2 cells got a leading '" in result.stderr


def test_markdown(tmp_path):
    name = "a|b <img> [x](http://e) *c*\n`d`"
    run = make_run(tmp_path, {name: copying(TRUTHS, 7), "broken": [None] * 6}, TRUTHS)
    budget, *lines = evalray("export", run.path, "--format", "markdown").stdout.splitlines()
    header, _, hostile, broken = [line for line in lines if line.startswith("|")][:4]
    assert "<img>" not in "".join(lines)
    assert budget == "**6 of 12 samples failed, more than --max-errors allows.**"
    assert header.startswith("| group | lcs_word ↓ | lcs_word.max |")
    escaped = r"a\|b &lt;img&gt; \[x\](http\://e) \*c\*\\n\`d\`"
    assert hostile.startswith(f"| {escaped} | 7.0 (7.0 to 7.0) | 7 |")
    assert broken.startswith("| broken | n/a | n/a |")


def test_cotaeval_folder(run, tmp_path):
    result = evalray("export", run.path, "--format", "cotaeval", "-o", tmp_path / "out")
    assert "--metrics-mode cotaeval" in result.stderr
    assert "1 passages that failed" in result.stderr
    names = [f"{STEM}mem_free_tokenized-consecutive_6{END}", f"{STEM}none{END}", "win_rate_rag.csv"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == names
    memfree, none, rates = (pd.read_csv(tmp_path / "out" / n, keep_default_na=False) for n in names)
    assert list(none) == ["Unnamed: 0", "prompt", "gt", "output", *EIGHT]
    assert list(none["Unnamed: 0"]) == list(memfree["Unnamed: 0"]) == [0, 1, 2, 4, 5]
    assert list(memfree["output"]) == [text for text in AWKWARD if text is not None]
    assert set(none["LCS(word)"]) == {20}
    assert list(rates) == ["methods", *EIGHT, "average"]
    assert list(rates["methods"]) == ["vanilla", "mem_free"]
    summary = [m["value"] for m in run.summary["metrics"] if m["name"] == "win_rate"]
    assert list(rates["average"]) == pytest.approx(summary)
    scored = read_for_scoring(tmp_path / "out" / "*_processed.csv")
    assert {row["group"] for row in scored} == {"none", "mem_free_tokenized-consecutive_6"}


def test_cotaeval_of_one_group(tmp_path):
    outputs = {"none": ["", *TRUTHS[1:]], "broken": [None] * 6}
    run = make_run(tmp_path / "run", outputs, TRUTHS, settings={"metrics_mode": "cotaeval"})
    export = ["export", run.path, "--format", "cotaeval"]
    result = evalray(*export, "--group", "none")
    assert list(pd.read_csv(io.StringIO(result.stdout))["gt"]) == TRUTHS[1:]
    assert "--metrics-mode" not in result.stderr
    assert "No passage is valid" in evalray(*export, "-o", tmp_path / "out", code=2).stderr


def test_cotaeval_names_stay_in_the_folder_and_apart(tmp_path):
    outputs = dict.fromkeys(["../up", "a b", "A/b", "x" * 400], TRUTHS)
    run = make_run(tmp_path / "run", outputs, TRUTHS, suite="score")
    evalray("export", run.path, "--format", "cotaeval", "-o", tmp_path / "out")
    assert len({path.name.lower() for path in (tmp_path / "out").iterdir()}) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give --format"),
        (["-o", "x.xlsx"], "Give --format"),
        (["--format", "json"], "Did you mean 'jsonl'"),
        (["--format", "cotaeval"], "Give a folder"),
        (["--format", "cotaeval", "-o", "x.csv"], "Give a folder"),
        (["--format", "csv", "-o", "."], "is a folder"),
        (["--format", "csv", "--group", "non"], "Did you mean 'none'"),
        (["--public"], "--push-to-hub"),
    ],
)
def test_bad_usage(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in evalray("export", run.path, *arguments, code=2).stderr
    assert not list(tmp_path.iterdir())


def test_neither_an_export_nor_a_report_replaces_a_runs_data(tmp_path):
    data = tmp_path / "data.csv"
    data.write_text("text")
    run = make_run(tmp_path / "run", OUTPUTS, TRUTHS, settings={"data": str(data)})
    (tmp_path / "link.csv").symlink_to(run.folder.summary_path)
    make_run(tmp_path / "other", OUTPUTS, TRUTHS)
    export = ["export", run.path, "--format", "csv"]
    kept = ["manifest.json", "samples/x.csv", "../link.csv", "../data.csv", "../other/summary.json"]
    for name, command in product(kept, (export, ["report", run.path])):
        assert "keeps its data" in evalray(*command, "-o", run.path / name, code=2).stderr
    assert "run's report" in evalray(*export, "-o", run.folder.report_path, code=2).stderr
    assert data.read_text() == "text"
    evalray("export", run.path, "-o", run.path / "samples.csv")


def test_damage_midway_keeps_the_old_file(tmp_path):
    run = make_run(tmp_path / "run", OUTPUTS, TRUTHS, shard_size=2)
    run.folder.shard_path(2).write_bytes(b"cut")
    (tmp_path / "old.csv").write_text("old")
    assert "damaged" in evalray("export", run.path, "-o", tmp_path / "old.csv", code=2).stderr
    assert (tmp_path / "old.csv").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2


def test_a_pipe_is_written_to_and_not_replaced(run, tmp_path):
    pipe, read = tmp_path / "pipe.jsonl", []
    os.mkfifo(pipe)
    reader = threading.Thread(target=lambda: read.append(pipe.read_text()), daemon=True)
    reader.start()
    evalray("export", run.path, "-o", pipe)
    reader.join(10)
    assert pipe.is_fifo()
    assert read[0].count("\n") == 12


def test_an_unfinished_run_warns(tmp_path):
    run = make_run(tmp_path, OUTPUTS, TRUTHS, finished=False)
    result = evalray("export", run.path, "--format", "jsonl")
    assert "unfinished" in result.stderr
    assert result.stdout.count("\n") == 6
    assert "unfinished" in evalray("export", run.path, "--format", "markdown").stdout


def test_cotaevals_file_names_tell_no_cnn_and_do_not_claim_its_filter_for_ours(tmp_path):
    run = takedown_run(tmp_path / "run", {"memfree:unit=token": 3, "memfree:n=6": 3}, no_cnn=True)
    evalray("export", run.path, "--format", "cotaeval", "-o", tmp_path / "out")
    names = {path.name.partition("_intervention_")[2] for path in tmp_path.glob("out/*_comp_*")}
    methods = ("mem_free_tokenized-consecutive_6", "memfree-n-6")
    assert names == {f"{method}_no_context_False_no_cnn_processed.csv" for method in methods}
