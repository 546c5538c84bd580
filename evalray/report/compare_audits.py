"""Two audits, compared suite by suite."""

from collections.abc import Sequence
from dataclasses import dataclass

from evalray.errors import InputError, did_you_mean
from evalray.metrics.near_verbatim import LONG_COPY
from evalray.report.audit import Audit, Outcome, holds_audit, open_audit
from evalray.report.compare import compare_runs
from evalray.report.verdicts import Comparison, fail_on, verdict_of


@dataclass(frozen=True)
class AuditComparison:
    # By the title of A's run.
    comparisons: dict[str, Comparison]
    # Why each other run of A could not be compared.
    left_out: dict[str, str]
    notes: list[str]
    # The gates of B's whole audit that fail.
    failed_gates: list[str]

    def regressions(self) -> list[str]:
        gravest_first = sorted(self.comparisons.items(), key=lambda pair: not pair[1].is_worse)
        found = [(title, why) for title, one in gravest_first for why in one.regressions()]
        reasons = [f"{title}: {why}" for title, why in (*found, *self.left_out.items())]
        return [*reasons, *(f"In B: {failure}" for failure in self.failed_gates)]

    @property
    def verdict(self) -> str:
        is_worse = any(one.is_worse for one in self.comparisons.values())
        gains = [title for title, one in self.comparisons.items() if one.gains]
        return verdict_of(is_worse, self.regressions(), gains)

    def enforce(self) -> None:
        fail_on(self.regressions())


def names_audit(text: str) -> bool:
    return holds_audit(text) or holds_audit(text.rpartition(":")[0] or text)


def compare_audits(
    a: str,
    b: str,
    *,
    metrics: Sequence[str] = (),
    common_rows: bool = False,
    long_copy: int = LONG_COPY,
) -> AuditComparison:
    """Each of `a` and `b` is an audit's folder, or "AUDIT:MODEL" for the runs of one model."""
    (_, left), (later, right) = _select(a), _select(b)
    if metrics:
        known = {m.name for one in left if one.run for m in one.run.analysis.measured}
        if name := next((name for name in metrics if name not in known), None):
            raise InputError(f"No run in {a} has the metric {name}.{did_you_mean(name, known)}")
    pairs, left_out, matched = [], {}, []
    for one in left:
        measured = {metric.name for metric in one.run.analysis.measured} if one.run else metrics
        own = [name for name in metrics if name in measured]
        matched.append(other := _partner(one, left, right))
        if metrics and not own:
            continue
        if not other:
            left_out[one.title] = "B has no such run. To pair two models, write AUDIT:MODEL."
        elif one.run and other.run and one.is_whole and other.is_whole:
            pairs.append((one.title, one.run, other.run, own))
        else:
            side, broken = ("B", other) if one.is_whole else ("A", one)
            fault = "lost too many rows" if broken.run and broken.error else "did not finish"
            left_out[one.title] = f"it {fault} in {side}."
    comparisons = {}
    for title, before, after, own in pairs:
        try:
            comparisons[title] = compare_runs(
                before,
                after,
                metrics=own,
                common_rows=common_rows,
                long_copy=long_copy,
                among=len(pairs),
            )
        except InputError as error:
            left_out[title] = str(error)
    if not comparisons:
        reasons = (f"{title}: {why}" for title, why in left_out.items())
        raise InputError("\n  ".join(["The audits have nothing that can be compared.", *reasons]))
    notes = [f"Left out {one.title}, which only B has." for one in right if one not in matched]
    if len(pairs) > 1:
        notes.append(f"Each p is also corrected for the {len(pairs)} pairs of runs (Bonferroni).")
    failed = [
        result.failure(score.outcome.title)
        for score in later.scorecard
        for result in score.gates
        if score.outcome in right and result.gate in later.gates and not result.passed
    ]
    return AuditComparison(comparisons, left_out, notes, [*failed, *later.stray_failures])


def _select(text: str) -> tuple[Audit, list[Outcome]]:
    if holds_audit(text) or not names_audit(text):
        return (audit := open_audit(text)), audit.outcomes
    folder, _, model = text.rpartition(":")
    outcomes = (audit := open_audit(folder)).outcomes
    if model not in (models := list(dict.fromkeys(one.model for one in outcomes if one.model))):
        raise InputError(
            f"The audit in '{folder}' has no model '{model}'.{did_you_mean(model, models)} "
            f"Its models: {', '.join(models) or 'none, as each suite has its own'}."
        )
    return audit, [one for one in outcomes if one.model == model]


def _partner(one: Outcome, left: Sequence[Outcome], right: Sequence[Outcome]) -> Outcome | None:
    """Where each side has the suite on one model, those two, whatever their labels."""
    ours, theirs = ([other for other in side if other.name == one.name] for side in (left, right))
    if len(ours) == len(theirs) == 1:
        return theirs[0]
    return next((other for other in theirs if other.model == one.model), None)
