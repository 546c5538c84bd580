"""Comparing two runs or two groups row by row, and two audits suite by suite."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import pandas as pd

from evalray.errors import InputError, did_you_mean
from evalray.metrics.fluency import ruins
from evalray.metrics.near_verbatim import LONG_COPY
from evalray.report.audit import Audit, Outcome, holds_audit, open_audit
from evalray.report.difference import change_in, most_changed, new_copies
from evalray.report.gates import failures_in
from evalray.report.pairing import (
    Alignment,
    Contender,
    Selection,
    align,
    comparable_metrics,
    refusal_notes,
    select,
    settings_notes,
)
from evalray.report.redaction import without_names
from evalray.report.run import Run
from evalray.report.verdicts import (
    SHARES,
    Comparison,
    GroupComparison,
    Side,
    Verdicts,
    cautions,
    corrected,
    without_credit_for_losses,
)
from evalray.suites.analysis import COUNTS, Metric
from evalray.suites.presentation import (
    MOST_LOST,
    count_lost,
    count_unscored,
    task_failure,
)


def compare_runs(
    a: Selection,
    b: Selection,
    *,
    metrics: Sequence[str] = (),
    common_rows: bool = False,
    long_copy: int = LONG_COPY,
    among: int = 1,
    redact: bool = False,
) -> Comparison:
    """Pair the rows of two runs by id, and test each metric for a change.

    Args:
        a: The run to compare with: a `Run`, a run's folder, or "RUN:GROUP" for one of its groups.
        b: The run to judge, given in the same way.
        metrics: The names of the metrics to test; by default all that mean the same in both runs.
        common_rows: Compare the rows that both runs have, if their rows differ.
        long_copy: The number of words from which a new copy in B counts as a regression.
        among: How many comparisons are made together. Each p-value is multiplied by it.
        redact: Leave out the rows' texts, and put stand-ins for their ids.

    Returns:
        The changes in each pair of groups, and the verdict.

    Raises:
        InputError: A run is unfinished, or the two have no suite, group, metric or rows in common.
    """
    left, right = (select_redacted if redact else select)([a, b])
    chosen, notes = _choose_metrics(left[0].run, right[0].run, metrics)
    notes += settings_notes([left[0].run, right[0].run])
    notes += dict.fromkeys(filter(None, (side[0].run.analysis.caveat for side in (left, right))))
    pairs = _match_groups(left, right)
    notes += refusal_notes(list(dict.fromkeys(one for pair in pairs for one in pair)))
    if unpaired := [c.label for c in (*left, *right) if not any(c in pair for pair in pairs)]:
        notes.append(f"Left out, as the other run has no such group: {'; '.join(unpaired)}.")
    covered = {*(a.group for a, _ in pairs), *right[0].run.analysis.groups}
    missing = [contender.group for contender in left if contender.group not in covered]
    if any(a.run.analysis.scale_of(a.group) != b.run.analysis.scale_of(b.group) for a, b in pairs):
        scaled = [metric.name for metric in chosen if metric.own_scale]
        notes += [f"Left out {name}, as each group has a scale of its own." for name in scaled]
        chosen = [metric for metric in chosen if not metric.own_scale]
    tested = {pair: [m for m in chosen if all(one.has(m) for one in pair)] for pair in pairs}
    if not (pairs := [pair for pair in pairs if tested[pair]]):
        raise InputError(" ".join(["The groups have no metric in common.", *notes]))
    alignments = {pair: align(pair, common_rows) for pair in pairs}
    if common_rows:
        notes += dict.fromkeys(aligned.note for aligned in alignments.values())
    analysis = left[0].run.analysis
    changes = corrected(
        among, [[change_in(m, p, one) for m in tested[p]] for p, one in alignments.items()]
    )
    # A family of their own, so that many metrics cannot hide a run that broke.
    shares = corrected(
        among,
        [
            [change_in(m, pair, one) for m in SHARES if any(f[m.name].any() for f in one.frames)]
            for pair, one in alignments.items()
        ],
    )
    copies = new_copies(alignments, long_copy)
    groups = [
        GroupComparison(
            _side(pair, aligned, 0), _side(pair, aligned, 1), aligned.rows, own, share, new
        )
        for (pair, aligned), own, share, new in zip(
            alignments.items(), changes, shares, copies, strict=True
        )
    ]
    groups = list(map(without_credit_for_losses, groups))
    for group in groups:
        notes += [f"{group.title}: " * (len(groups) > 1) + caution for caution in cautions(group)]
    is_better = any(change.verdict == "better" for group in groups for change in group.changes)
    if is_better and analysis.copying_metrics and not right[0].run.analysis.flaws:
        notes.append("Fluency was not measured in B, where rubbish could pass for a gain.")
    texts = analysis.text_changes(right[0].run.analysis, alignments[pairs[0]].frames[0].index)
    if redact:
        texts = [replace(one, longest=[replace(s, text="") for s in one.longest]) for one in texts]
    rows = most_changed(alignments, chosen, with_texts=not redact)
    return Comparison(groups, rows, notes, missing, texts, among, (left[0].run, right[0].run))


def select_redacted(selections: Sequence[Selection]) -> list[list[Contender]]:
    """As `select`, with stand-ins for the runs' ids."""
    sides = select(selections)
    opened = list(dict.fromkeys(side[0].run for side in sides))
    hidden = dict(zip(opened, without_names(opened)[0], strict=True))
    return [[replace(one, run=hidden[one.run]) for one in side] for side in sides]


def _choose_metrics(a: Run, b: Run, names: Sequence[str]) -> tuple[list[Metric], list[str]]:
    comparable, notes = comparable_metrics([a, b])
    by_name = {metric.name: metric for metric in comparable}
    if not by_name:
        raise InputError(" ".join(["The runs have no metric in common.", *notes]))
    for name in names:
        if name not in by_name:
            why = "".join(f" {note}" for note in notes if name in note)
            raise InputError(
                f"--metric {name} cannot be compared.{why or did_you_mean(name, by_name)} "
                f"Choose from {', '.join(by_name)}."
            )
    if names:
        return [by_name[name] for name in dict.fromkeys(names)], []
    timed = [m.name for m in comparable if m.compared == "within_a_run" and a is not b]
    if not (steady := [metric for metric in comparable if metric.name not in timed]):
        return comparable, notes
    reason = "Left out {0}, which moves with the machine and its load. --metric {0} compares it."
    return steady, [*notes, *map(reason.format, timed)]


def _match_groups(
    left: Sequence[Contender], right: Sequence[Contender]
) -> list[tuple[Contender, Contender]]:
    if len(left) == len(right) == 1:
        return [(left[0], right[0])]
    if pairs := [(a, b) for a in left for b in right if a.group == b.group]:
        return pairs
    has = ("; ".join(contender.group for contender in side) for side in (left, right))
    raise InputError(
        f"The runs have no group in common ({' against '.join(has)}). "
        f"Name one of each, as in: evalray compare '{left[0].label}' '{right[0].label}'"
    )


def _side(pair: Sequence[Contender], aligned: Alignment, place: int) -> Side:
    frame = aligned.frames[place]
    tasks: dict[str, pd.DataFrame] = dict(list(frame.groupby("task"))) if "task" in frame else {}
    run, group = pair[place].run, pair[place].group
    flaws_a, flaws_b = (one.run.analysis.flaws.get(one.group, {}) for one in pair)
    return Side(
        str(run.path),
        group,
        {name: int(frame[name].sum()) for name in COUNTS},
        count_lost(frame),
        [task for task, own in tasks.items() if count_unscored(own) > MOST_LOST * len(own)],
        list(filter(None, (task_failure(frame, task) for task in tasks))),
        run.overspent,
        [] if run.overspent else failures_in(run, group),
        group in run.analysis.ruined or (place == 1 and bool(flaws_a) and ruins(flaws_b, flaws_a)),
        pair[place].refused,
    )


@dataclass(frozen=True)
class AuditComparison(Verdicts):
    # By the title of A's run.
    comparisons: dict[str, Comparison]
    # Why each other run of A could not be compared.
    left_out: dict[str, str]
    notes: list[str]
    # The gates of B's whole audit that fail.
    failed_gates: list[str]

    def harms(self) -> list[str]:
        return [f"{title}: {why}" for title, one in self.comparisons.items() for why in one.harms()]

    def doubts(self) -> list[str]:
        found = [(title, why) for title, one in self.comparisons.items() for why in one.doubts()]
        reasons = [f"{title}: {why}" for title, why in (*found, *self.left_out.items())]
        return [*reasons, *(f"In B: {failure}" for failure in self.failed_gates)]

    def changes(self, way: Literal["worse", "better"]) -> list[str]:
        pairs = self.comparisons.items()
        return [f"{title}: {said}" for title, one in pairs for said in one.changes(way)]

    def worries(self) -> list[str]:
        pairs = self.comparisons.items()
        return [f"{title}: {said}" for title, one in pairs for said in one.worries()]

    @property
    def gains(self) -> list[str]:
        return [title for title, one in self.comparisons.items() if one.gains]

    @property
    def is_against_rubbish(self) -> bool:
        return all(one.is_against_rubbish for one in self.comparisons.values())

    def _fields(self) -> dict[str, Any]:
        comparisons = {title: one._fields() for title, one in self.comparisons.items()}
        return {**vars(self), "comparisons": comparisons}


def names_audit(text: str) -> bool:
    return holds_audit(text) or holds_audit(text.rpartition(":")[0] or text)


def runs_named(text: str) -> list[Run]:
    if names_audit(text):
        return _select(text)[0].runs
    return [select([text])[0][0].run]


def compare_audits(
    a: str,
    b: str,
    *,
    metrics: Sequence[str] = (),
    common_rows: bool = False,
    long_copy: int = LONG_COPY,
    redact: bool = False,
) -> AuditComparison:
    """Compare each run of audit `a` with its partner in audit `b`, as `compare_runs` does.

    Each of the two is an audit's folder, or "AUDIT:MODEL" for the runs of one model.
    """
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
                redact=redact,
            )
        except InputError as error:
            left_out[title] = str(error)
    if not comparisons:
        reasons = (f"{title}: {why}" for title, why in left_out.items())
        raise InputError("\n  ".join(["The audits have nothing that can be compared.", *reasons]))
    notes = [f"Left out {one.title}, which only B has." for one in right if one not in matched]
    if len(pairs) > 1:
        notes.append(f"The tests allow for all {len(pairs)} pairs of runs (Bonferroni's rule).")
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
