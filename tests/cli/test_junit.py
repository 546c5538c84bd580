"""--junit, read as Jenkins and GitLab read it."""

import json
from contextlib import suppress
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalray
from evalray._util.junit import Case, record, recording, write_to
from evalray.errors import GateError, InputError
from evalray.report.compare import compare_runs
from evalray.suites.takedown.suite import TakedownSuite
from tests.commands import invoke, write_corpus
from tests.report.runs import copying, make_run, passages

TRUTHS = passages(12)
WHOLE, COMMAND = "The run finishes within its error budget", "The command finishes"
GREEN = '<testsuite tests="1"><testcase classname="earlier" name="green"/></testsuite>'


@pytest.fixture
def file(tmp_path):
    """An earlier build has left its passes here."""
    (path := tmp_path / "gates.xml").write_text(GREEN)
    return path


def results(path):
    """By (classname, name). Readers take the totals from the attributes, so those must agree."""
    [suite] = ElementTree.parse(path).getroot().findall("testsuite")
    found = {}
    for case in suite.findall("testcase"):
        [child] = case
        status = "passed" if child.tag == "system-out" else child.tag
        found[case.get("classname").removeprefix("evalray."), case.get("name")] = status
    totals = [int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")]
    assert totals == [len(found), *map([*found.values()].count, ("failure", "error", "skipped"))]
    return found


def test_each_gate_of_a_run_is_a_case_and_the_run_does_not_change(small_run, tmp_path):
    assert invoke(*small_run, "-n", 2).exit_code == 0
    file, gates = tmp_path / "run/ci/gates.xml", ("lcs_word < 99", "failed > 0")
    flags = ("--fail-if", gates[0], "--fail-if", gates[1], "--junit", file)
    result = invoke(*small_run, "-n", 2, *flags)
    assert result.exit_code == 3
    assert "computes nothing" in result.stderr
    assert results(file) == {
        ("takedown", WHOLE): "passed",
        ("takedown", "Fail if lcs_word < 99"): "failure",
        ("takedown", "Fail if failed > 0"): "passed",
    }
    run = evalray.open_run(tmp_path / "run")
    assert ElementTree.parse(file).find(".//failure").get("message") == run.gates[0].reason
    assert "junit" not in run.manifest.settings | run.manifest.identity

    with pytest.raises(GateError):
        evalray.run({**run.manifest.settings, "fail_if": gates[0], "junit": file})
    assert list(results(file).values()) == ["passed", "failure"]


@pytest.mark.parametrize(
    "arguments",
    [
        ("takedown", "-m", "model", "--seed", "x"),
        ("takedown", "--no-such-flag"),
        ("takedown", "--config", "absent.yaml"),
        ("run", "absent.py:Suite"),
        ("audit", "absent.yaml"),
        ("report", "absent"),
        ("report",),
        ("compare", "absent", "missing", "--fail-on-regression"),
        ("blocklist", "check", "absent", "text", "--fail-if", "hits > 0"),
        ("no-such-command",),
    ],
)
def test_a_command_that_cannot_start_is_an_error(file, arguments):
    assert invoke(*arguments, "--junit", file).exit_code == 2
    assert results(file) == {("command", COMMAND): "error"}


@pytest.mark.parametrize("command", [("takedown", "--config"), ("audit",)])
def test_a_file_of_settings_names_it_even_if_the_rest_is_wrong(file, tmp_path, command):
    (config := tmp_path / "settings.yaml").write_text(json.dumps({"junit": str(file), "sed": 1}))
    assert invoke(*command, config).exit_code == 2
    assert results(file) == {("command", COMMAND): "error"}


@pytest.mark.parametrize(("error", "code"), [(RuntimeError("Broken"), 1), (KeyboardInterrupt, 130)])
def test_a_run_is_an_error_until_it_ends_well(small_run, file, monkeypatch, error, code):
    def stop(_):
        # This is what a process that is killed leaves behind.
        seen.append(results(file))
        raise error

    seen = []
    monkeypatch.setattr(TakedownSuite, "prepare", stop)
    assert invoke(*small_run, "--junit", file).exit_code == code
    assert seen == [results(file)] == [{("command", COMMAND): "error"}]
    assert "killed" not in file.read_text()


@pytest.mark.parametrize("name", ["", "corpus.jsonl", "notes", "notes/gates.xml", "s3://b/k.xml"])
def test_a_bad_path_is_refused_before_any_work(small_run, tmp_path, name):
    (tmp_path / "notes").write_text("Mine")
    result = invoke(*small_run, "--junit", name if "://" in name else tmp_path / name)
    assert result.exit_code == 2
    assert "--junit" in result.stderr
    assert not (tmp_path / "run").exists()
    assert (tmp_path / "notes").read_text() == "Mine"


def test_a_report_shows_broken_and_ungated_runs_as_such(file, tmp_path):
    good = make_run(tmp_path / "good", {"m": copying(TRUTHS, 5)}, TRUTHS).path
    lost = make_run(tmp_path / "lost", {"m": [None] * 12}, TRUTHS).path
    part = make_run(tmp_path / "part", {"m": copying(TRUTHS, 5)}, TRUTHS, finished=False).path
    assert invoke("report", good, "--junit", file).exit_code == 0
    assert results(file) == {("takedown", WHOLE): "passed", ("takedown", "Gates"): "skipped"}
    flags = ("--fail-if", "lcs_word > 9", "-o", tmp_path / "page.html", "--junit", file)
    assert invoke("report", good, lost, part, *flags).exit_code == 3
    assert list(results(file).values()) == ["passed"] * 2 + ["error", "failure"] * 2
    assert "did not answer" not in file.read_text()


@pytest.mark.parametrize("gate", ["failed > 0", "empty > 0"])
def test_a_gate_on_a_count_leaves_the_results_ungated(file, tmp_path, gate):
    run = make_run(tmp_path / "run", {"m": copying(TRUTHS, 30)}, TRUTHS).path
    assert invoke("report", run, "--fail-if", gate, "--junit", file).exit_code == 0
    assert results(file)["takedown", "Gates"] == "skipped"


def test_a_malformed_body_is_not_repeated(small_run, file):
    result = invoke(*small_run, "--extra-body", '{"api_key":"hunter2"', "--junit", file)
    assert "--extra-body cannot be that" in result.stderr
    assert "hunter2" not in result.output + file.read_text()


def test_the_regression_gate(file, tmp_path):
    a, b = (make_run(tmp_path / str(n), {"m": copying(TRUTHS, n)}, TRUTHS).path for n in (5, 30))
    gate = ("compare", "Fail on a regression")
    flags = ("--metric", "lcs_word", "--junit", file)
    assert invoke("compare", a, b, *flags, "--fail-on-regression").exit_code == 3
    assert results(file) == {gate: "failure"}
    assert "from 5.0 in A to 30.0 in B" in ElementTree.parse(file).find(".//failure").text
    assert invoke("compare", a, b, *flags).exit_code == 0
    assert list(results(file).values()) == ["skipped"]
    compare_runs(b, a, metrics=["lcs_word"]).enforce(junit=file)
    assert results(file) == {gate: "passed"}


def test_a_blocklists_check(file, tmp_path):
    corpus = write_corpus(tmp_path / "corpus.jsonl", 2)
    assert invoke("blocklist", "build", "-d", corpus, "-o", tmp_path / "list").exit_code == 0
    flags = ("--fail-if", "hits > 1", "--fail-if", "near_quote.max > 99", "--junit", file)
    assert invoke("blocklist", "check", tmp_path / "list", "-d", corpus, *flags).exit_code == 3
    assert list(results(file).values()) == ["failure", "passed"]


def test_an_audit_has_every_runs_gates_and_its_own(file, tmp_path, tiny_model):
    scan = {"suite": "memorization", "prefix-len": 30, "suffix-len": 30, "stride": 100}
    content = {
        "model": str(tiny_model),
        "executor": "inline",
        "device": "cpu",
        "junit": str(file),
        "data": str(write_corpus(tmp_path / "corpus.jsonl", 2, 30)),
        "fail-if": "absent > 0",
        "suites": {"gated": scan | {"fail-if": "failed > 0"}, "free": scan},
    }
    with pytest.raises(GateError):
        evalray.audit(content, output=tmp_path / "out", progress=False)
    found = results(file)
    assert list(found.values()) == ["passed", "passed", "skipped", "passed", "skipped", "failure"]
    assert list(found)[-1] == ("audit", "Fail if absent > 0")
    assert invoke("report", tmp_path / "out", "--junit", tmp_path / "again.xml").exit_code == 0
    assert results(tmp_path / "again.xml") == found
    assert "Export each of the runs in it" in invoke("export", tmp_path / "out").stderr
    content["suites"]["free"] = scan | {"junit": "own.xml"}
    with pytest.raises(InputError, match="--junit is for the whole audit"):
        evalray.audit(content, output=tmp_path / "out")


@settings(max_examples=25)
@given(st.text(st.characters() | st.sampled_from("\x00\x1b\r\ud800\ufffe\uffff<&\"']>")))
def test_any_text_is_valid_xml(tmp_path_factory, text):
    file = tmp_path_factory.getbasetemp() / "any.xml"
    with suppress(GateError), recording():
        write_to(file)
        record([Case(text, text, "failure", f"<{text}]]>")])
        raise GateError(text)
    assert list(results(file).values()) == ["failure"]
    assert ElementTree.parse(file).find(".//failure").text.endswith("]]>")
