"""A run's own gates and error budget hold wherever it is read again."""

import pytest

from evalray import open_run
from evalray.errors import EvalrayError, GateError
from evalray.report.compare import compare_runs
from tests.commands import invoke
from tests.report.commands import evalray
from tests.report.runs import copying, make_run, passages

TRUTHS = passages(20)
SOUND = copying(TRUTHS, 3)
FAULTS = {
    "budget": ([None] * 9 + SOUND[9:], {}, "9 of 20 samples failed, more than --max-errors"),
    "gate": (SOUND, {"fail_if": "lcs_word > 2"}, "on average: 3 for the method"),
}


@pytest.fixture(scope="module", params=FAULTS)
def failed(request, tmp_path_factory):
    outputs, settings, reason = FAULTS[request.param]
    run = make_run(tmp_path_factory.mktemp("run"), {"m": outputs}, TRUTHS, settings=settings)
    return run.path, reason


def test_no_other_gate_passes_it(failed):
    path, reason = failed
    assert reason in evalray("report", path, "--fail-if", "lcs_word.max > 5", code=3).stderr
    assert reason in evalray("compare", path, path, "--fail-on-regression", code=3).stderr


@pytest.mark.parametrize("flags", [[], ["--redact"]])
def test_the_page_still_shows_it(failed, tmp_path, flags):
    path, reason = failed
    assert reason in evalray("report", path, "-o", tmp_path / "page.html", *flags).stderr
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    gates = page.partition('id="gates"')[2].partition("</section>")[0]
    assert "Failed" in gates
    assert reason in gates
    assert not flags or "did not answer" not in page


def test_exports_and_python_tell_of_it(failed):
    path, reason = failed
    assert reason in evalray("export", path, "--format", "csv").stderr
    assert reason.replace("_", "") in evalray(
        "export", path, "--format", "markdown"
    ).stdout.replace("_", "")
    run = open_run(path)
    assert reason in run._repr_html_()
    with pytest.raises(EvalrayError, match=reason) as caught:
        run.enforce()
    assert isinstance(caught.value, GateError) == ("method" in reason)


def test_in_a_comparison_a_gate_counts_against_the_group_that_fails_it(tmp_path):
    outputs = {"none": copying(TRUTHS, 30), "m": SOUND}
    run = make_run(tmp_path, outputs, TRUTHS, settings={"fail_if": "lcs_word > 20"}).path
    found = compare_runs(f"{run}:none", f"{run}:m")
    assert found.regressions() == []
    assert "In A: The gate 'lcs_word > 20' failed" in " ".join(found.notes)
    assert "The gate" in compare_runs(f"{run}:none", f"{run}:none").regressions()[0]


def test_the_gates_of_the_latest_command_are_the_runs_own(small_run, tmp_path):
    assert invoke(*small_run, "-n", 2).exit_code == 0
    assert invoke(*small_run, "-n", 2, "--fail-if", "lcs_word >= 0").exit_code == 3
    assert "'lcs_word >= 0' failed" in open_run(tmp_path / "run").failures[0]
