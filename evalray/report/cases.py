"""The gates of runs and audits, as the test cases of `--junit`."""

from collections.abc import Iterator, Sequence

from evalray._util.junit import Case, not_gated
from evalray.report.audit import Audit
from evalray.report.gates import Gate, GateResult, check_all, is_gated
from evalray.report.run import Run

_WHOLE = "The run finishes within its error budget"


def cases_of_runs(runs: Sequence[Run], more: Sequence[Gate] = ()) -> Iterator[Case]:
    """Each run's own gates, and `more`."""
    results = check_all(more, runs)
    for run in runs:
        # A default folder's name changes with the model, and a case's name should not.
        subject = run.manifest.suite + (f" in {run.path}" if len(runs) > 1 else "")
        fault = run.overspent if run.finished else "The run is unfinished."
        yield from _cases(subject, fault, [one for one in results if one.path == run.path])


def cases_of_audit(audit: Audit) -> Iterator[Case]:
    for score in audit.scorecard:
        outcome, fault = score.outcome, None
        if not outcome.is_whole:
            # The error of a run that lost too many rows may quote one of them.
            overspent = outcome.run and outcome.run.overspent
            fault = overspent or outcome.error or "The run is unfinished."
        yield from _cases(outcome.title, fault, score.gates)
        if not outcome.run:
            for text in outcome.gates:
                yield Case(outcome.title, f"Fail if {text}", "error", "There is no run to check.")
    for gate, failure in zip(audit.stray_gates, audit.stray_failures, strict=True):
        yield Case("audit", f"Fail if {gate.text}", "failure", failure)


def _cases(subject: str, fault: str | None, results: Sequence[GateResult]) -> Iterator[Case]:
    yield Case(subject, _WHOLE, "error" if fault else "passed", fault or "The run is finished.")
    for one in results:
        yield Case(
            subject, f"Fail if {one.gate.text}", "passed" if one.passed else "failure", one.reason
        )
    if not (fault or is_gated(results)):
        yield not_gated(subject)
