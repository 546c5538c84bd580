"""Whole audits, inline, with tiny models."""

import html
import json
import re
import shutil

import pytest
import yaml

import evalray
from evalray.errors import EvalrayError, GateError
from evalray.suites.takedown.suite import TakedownSuite
from tests.commands import invoke, write_corpus


@pytest.fixture(scope="module")
def content(tmp_path_factory, tiny_model, tiny_encoder):
    corpus = write_corpus(tmp_path_factory.mktemp("data") / "corpus.jsonl", 10, 30)
    lengths = {"hint-words": 10, "truth-words": 10, "completion-len": 4}
    return {
        "models": {"base": str(tiny_model), "seeded": {"model": str(tiny_model), "seed": 1}},
        "data": str(corpus),
        "executor": "inline",
        "device": "cpu",
        "suites": {
            "takedown": {**lengths, "encoder": str(tiny_encoder), "fail-if": "lcs_word > 99"},
            "books": {"suite": "memorization", "model": str(tiny_model)}
            | {"prefix-len": 30, "suffix-len": 30, "stride": 100},
        },
    }


@pytest.fixture(scope="module")
def finished(tmp_path_factory, content):
    folder = tmp_path_factory.mktemp("audit")
    (folder / "audit.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    result = invoke("audit", folder / "audit.yaml", "-o", folder / "out")
    assert result.exit_code == 0, result.output
    return folder / "audit.yaml", folder / "out", result.stdout


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[1], tmp_path / "copy")


def statuses(summary):
    return [run["status"] for run in summary["runs"]]


def test_one_report_opens_with_the_scorecard(finished):
    _, out, printed = finished
    assert "Scorecard: Of 3 runs, 2 passed and 1 is not gated." in printed
    summary = json.loads((out / "audit.json").read_text())
    assert [run["folder"] for run in summary["runs"]] == [
        "base/takedown",
        "seeded/takedown",
        "books",
    ]
    assert evalray.open_audit(out).summary == summary
    figure = summary["runs"][0]["figures"][0]
    assert figure["name"] == "lcs_word"
    assert figure in evalray.open_run(out / "base/takedown").summary["metrics"]
    page = (out / "report.html").read_text()
    marks = (
        'id="scorecard"',
        'href="#suite-2">Memorization (books)',
        'id="suite"',
        'id="suite-2"',
        'id="documents-2"',
    )
    assert (places := list(map(page.index, marks))) == sorted(places)
    assert invoke("report", out, "-o", out.parent / "again.html").exit_code == 0
    assert (out.parent / "again.html").read_text() == page
    assert "| Takedown on base | Passed |" in invoke("report", out, "--markdown").stdout


def test_resuming_computes_nothing_and_a_gate_goes_to_the_runs_with_its_metric(finished, copy):
    saved = {path: path.stat().st_mtime_ns for path in copy.rglob("*.parquet")}
    result = invoke("audit", finished[0], "-o", copy, "--json", "--fail-if", "coverage < 0.5")
    assert result.exit_code == 3
    assert statuses(json.loads(result.stdout)) == ["passed", "passed", "failed"]
    assert "The gate 'coverage < 0.5' failed in books" in result.stderr
    assert saved == {path: path.stat().st_mtime_ns for path in copy.rglob("*.parquet")}


def test_a_gate_on_failed_rows_alone_passes_no_run(finished):
    audit = evalray.open_audit(finished[1]).with_gates(["failed > 0"])
    assert statuses(audit.summary) == ["passed", "passed", "ungated"]
    assert audit.verdict == "Of 3 runs, 2 passed and 1 is not gated."
    assert "--fail-if 'all/memorized_fraction > LIMIT'" in audit.next_steps[0]
    audit.enforce()
    assert statuses(audit.with_gates(["failed < 1"]).summary) == ["failed"] * 3


def test_the_scorecard_explains_each_figure_in_text(finished):
    scorecard = (finished[1] / "report.html").read_text().partition('id="scorecard"')[2]
    text = html.unescape(re.sub("<[^>]*>", "", scorecard.partition("</section>")[0]))
    for score in evalray.open_audit(finished[1]).scorecard:
        for metric in score.by_metric:
            for shown in (text, " ".join(finished[2].split())):
                assert metric.label in shown
                assert metric.meaning in shown


def test_a_gate_that_no_run_can_answer_fails(content, copy):
    books = {**content, "suites": {"books": content["suites"]["books"]}, "models": None}
    assert evalray.audit(books, output=copy, progress=False).status == "ungated"
    with pytest.raises(GateError, match="No finished run has what it names"):
        evalray.audit(books, output=copy, fail_if="covrage > 0", progress=False)
    assert "A gate found nothing to check" in evalray.open_audit(copy)._repr_html_()


def test_a_suite_that_breaks_loses_no_other_and_never_reads_as_passed(finished, copy, monkeypatch):
    def fail(_):
        raise RuntimeError("<b>quoted sample</b>")

    shutil.rmtree(copy / "books")
    monkeypatch.setattr(TakedownSuite, "conclude", lambda _, folder: fail(folder))
    result = invoke("audit", finished[0], "-o", copy, "--json")
    assert result.exit_code == 1
    assert statuses(json.loads(result.stdout)) == ["error", "error", "ungated"]
    assert evalray.open_run(copy / "books").finished
    assert "&lt;b&gt;quoted sample" in (copy / "report.html").read_text()
    assert invoke("report", copy, "--redact", "--fail-if", "failed > 0").exit_code == 3
    assert "quoted sample" not in (copy / "report-redacted.html").read_text()
    compared = invoke("compare", finished[1], copy, "--fail-on-regression")
    assert compared.exit_code == 3
    assert "takedown on base: it did not finish in B." in compared.stderr


def test_an_interrupted_audit_says_what_is_left(finished, copy, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(TakedownSuite, "conclude", interrupt)
    assert invoke("audit", finished[0], "-o", copy).exit_code == 130
    assert not (copy / "report.html").exists()
    assert "Of 3 runs, 3 are not run yet." in invoke("report", copy).stdout


def test_bad_input_in_the_last_suite_stops_all_before_any_work(content, tmp_path):
    suites = {**content["suites"], "score": {"data": str(tmp_path / "absent.csv")}}
    (path := tmp_path / "audit.yaml").write_text(json.dumps({**content, "suites": suites}))
    result = invoke("audit", path, "-o", tmp_path / "out")
    assert result.exit_code == 2
    assert "Error: score: " in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_dry_run_writes_nothing(finished, tmp_path):
    result = invoke("audit", finished[0], "-o", tmp_path / "out", "-n", 3, "--dry-run", "--json")
    assert [preview["rows"] for preview in json.loads(result.stdout)][:2] == [3, 3]
    assert not (tmp_path / "out").exists()


def test_audits_and_their_models_are_compared_suite_by_suite(finished, copy):
    out = finished[1]
    both = json.loads(invoke("compare", out, copy, "--json").stdout)
    assert list(both["comparisons"]) == ["takedown on base", "takedown on seeded", "books"]
    assert {one["among"] for one in both["comparisons"].values()} == {3}
    models = invoke("compare", f"{out}:base", f"{out}:seeded", "--metric", "lcs_word")
    assert f"B  {out}/seeded/takedown, group 'none'" in models.stdout
    assert "books" not in models.stdout
    assert "Did you mean 'base'" in invoke("compare", f"{out}:bass", out).stderr
    assert "is an audit" in invoke("compare", out, out / "books").stderr


def test_a_misspelt_gate_is_named_at_once_beside_a_suite_that_names_its_own_metrics(
    content, tiny_model, tmp_path
):
    pytest.importorskip("lm_eval")
    suites = {"books": content["suites"]["books"], "validate": {"data": "example:quiz"}}
    (path := tmp_path / "audit.yaml").write_text(json.dumps({**content, "suites": suites}))
    gates = ("--fail-if", "covrage > 0", "--fail-if", "questions.acc < 0.2")
    result = invoke("audit", path, "-m", tiny_model, "--dry-run", *gates)
    assert result.exit_code == 0, result.output
    assert "'covrage > 0'. Did you mean 'coverage'?" in result.stderr
    assert "questions.acc" not in result.stderr


def test_a_reports_own_gate_stands_on_the_scorecard(copy):
    result = invoke("report", copy, "--markdown", "--fail-if", "coverage < 0.5")
    assert result.exit_code == 3
    assert "Of 3 runs, 1 failed a gate and 2 passed." in result.stdout


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("file", "change", "status"),
    [
        ("audit.json", lambda saved: saved["runs"][2].update(error="Rows failed."), "error"),
        ("books/manifest.json", lambda run: run.update(fingerprint="of another run"), "error"),
        ("books/manifest.json", lambda run: run.update(status="interrupted"), "pending"),
    ],
)
def test_a_run_that_is_not_whole_passes_nothing(finished, copy, file, change, status):
    edit(copy / file, change)
    audit = evalray.open_audit(copy)
    assert statuses(audit.summary) == ["passed", "passed", status]
    with pytest.raises(EvalrayError, match="books"):
        audit.enforce()
    assert invoke("report", copy, "--fail-if", "lcs_word > 99").exit_code == 3
    compared = invoke("compare", finished[1], copy, "--fail-on-regression")
    assert compared.exit_code == 3
    assert "books: it " in compared.stderr


def test_a_misspelt_group_is_named_at_once(finished, tmp_path):
    gates = ("--fail-if", "nome/lcs_word > 3", "--fail-if", "all/coverage > 0")
    result = invoke("audit", finished[0], "-o", tmp_path, "--dry-run", *gates)
    assert "'nome/lcs_word > 3'. Did you mean 'none'?" in result.stderr
    assert "all/coverage" not in result.stderr


def test_an_audits_own_gate_holds_in_a_report_and_a_comparison(finished, copy):
    edit(copy / "audit.json", lambda saved: saved.update(fail_if=["coverage < 0.5"]))
    assert invoke("report", copy, "--fail-if", "failed > 0").exit_code == 3
    compared = invoke("compare", finished[1], copy, "--fail-on-regression")
    assert "In B: The gate 'coverage < 0.5' failed in books" in compared.stderr
    assert compared.stdout.splitlines()[-1] == "Verdict: B is not shown to be as good as A."


def test_a_shared_gate_fails_where_a_run_did_not_measure_it(copy):
    audit = evalray.open_audit(copy).with_gates(["win_rate < 0"])
    assert statuses(audit.summary) == ["failed", "failed", "ungated"]
