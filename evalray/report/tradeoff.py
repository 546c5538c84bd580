"""Copying against utility: a point for each model and method, and each task's Pareto front."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd

from evalray.errors import InputError, did_you_mean
from evalray.metrics.statistics import Estimate
from evalray.report.pairing import differing_bases
from evalray.report.ranking import win_rates_across
from evalray.report.run import Run
from evalray.report.tradeoff_pairing import (
    TIMING,
    WIN_RATE,
    ComparableGroups,
    Pairing,
    TradeoffSide,
    copying_sides,
    point_name,
    runs_of,
    sides_of,
)
from evalray.runs.manifest import PROTECTED_CONTENT
from evalray.suites.analysis import QUOTES, Metric
from evalray.suites.presentation import LOSSES, MOST_LOST, is_broken

_DEGRADED = "degraded"
SPEED, SPEED_RATIO = "tokens_per_second", "speed_ratio"
_SETTINGS = {False: " with the protected text in the prompt,", True: " from the hint alone,"}


@dataclass(frozen=True)
class Point:
    """One model under one method, with its copying and its scores."""

    group: str
    # Empty where there is only one model.
    model: str
    # By the metric's name.
    values: Mapping[str, Estimate]
    # By the metric's name, why it cannot be trusted: outputs that were lost or degraded.
    broken: Mapping[str, str]

    @property
    def name(self) -> str:
        return point_name(self.model, self.group)


@dataclass(frozen=True)
class TradeoffTable:
    """The points whose copying was measured alike, and so can share a Pareto front."""

    title: str
    copying: Metric
    # Shown beside the copying: its worst cases, and the win rate.
    worst: Sequence[Metric]
    win_rate: Metric | None
    tasks: Sequence[Metric]
    speeds: Sequence[Metric]
    # From the least copying to the most; then those whose copying cannot be trusted.
    points: Sequence[Point]
    # The share of outputs that are degraded, where every run measured it.
    degraded: Metric | None = None

    def drawn(self, task: Metric) -> list[Point]:
        return [point for point in self.points if {self.copying.name, task.name} <= {*point.values}]

    def is_sound(self, point: Point, task: Metric) -> bool:
        return not {self.copying.name, task.name} & {*point.broken}

    def front(self, task: Metric) -> list[Point]:
        """The sound points that no other sound one beats on one mean and equals on the other.

        Speed has no front: a model that writes nonsense quickly would have it to itself.
        """
        sound = [p for p in self.drawn(task) if self.is_sound(p, task) and task in self.tasks]
        merits = [(_merit(point, self.copying), _merit(point, task)) for point in sound]
        return [
            point
            for point, own in zip(sound, merits, strict=True)
            if not any(
                other != own and other[0] >= own[0] and other[1] >= own[1] for other in merits
            )
        ]

    @property
    def warnings(self) -> list[str]:
        return [*self._broken(), *self._low_scores()]

    def _broken(self) -> Iterator[str]:
        for point in self.points:
            if losses := point.broken.get(self.copying.name):
                yield f"'{point.name}' cannot be a best trade-off: in its copying run, {losses}."
            for task in self.tasks:
                if losses := point.broken.get(task.name):
                    yield f"'{point.name}' cannot be a best trade-off on {task.name}: {losses}."

    def _low_scores(self) -> Iterator[str]:
        """Whatever copies least is on the front, however little it can do."""
        wrecked: dict[str, list[str]] = {}
        for task in self.tasks:
            scores = [(p, _merit(p, task) - (task.minimum or 0)) for p in self.front(task)]
            best = max((score for _, score in scores), default=0)
            if scores and not best:
                yield f"No method scores above the minimum on {task.name}, so it says little."
            for point in (point for point, score in scores if score < best / 2):
                wrecked.setdefault(point.name, []).append(task.name)
        for name, tasks in wrecked.items():
            yield (
                f"'{name}' is a best trade-off on {', '.join(tasks)} only because it copies "
                "little: it has under half of the best score. A wrecked model copies little too, "
                "so read its outputs."
            )


@dataclass(frozen=True)
class Tradeoff:
    """What `find_tradeoff` found, with what a reader must know of it."""

    # Empty where no group has a partner.
    comparisons: Sequence[TradeoffTable]
    warnings: Sequence[str]
    notes: Sequence[str]


def find_tradeoff(runs: Sequence[Run], copying: str | None = None) -> Tradeoff | None:
    """Set each method's copying against its utility.

    Args:
        runs: Any runs. The takedown and score runs give the copying, and utility runs the rest.
        copying: The name of the copying metric. The default is `lcs_word`, or `lcs_char` for text
            in a script without spaces.

    Returns:
        A table for each set of comparable groups, or None unless there are runs of both kinds.
    """
    copies = [run for run in runs if run.analysis.copying_metrics]
    costs = [run for run in runs if run.analysis.measures_utility]
    if not (copies and costs):
        if copying:
            raise InputError("--copying needs a takedown or score run and a utility run.")
        return None
    metric = _copying_metric(copies, copying)
    warnings = [
        f"{run.path} is unfinished, and is left out. Run its command again to finish it."
        for run in (*copies, *costs)
        if not run.finished
    ]
    warnings += [
        f"{run.path}: {why}" for run in (*copies, *costs) if run.finished for why in run.failures
    ]
    utility = [
        side
        for run in costs
        for task in (run.analysis.measurements["task"].unique() if run.finished else ())
        for side in sides_of(run, task)
    ]
    sides = list(copying_sides([run for run in copies if run.finished], utility))
    if not (sides and utility):
        return Tradeoff([], warnings, [])
    pairing = Pairing(sides, utility, metric)
    comparable = [alike for alike in pairing.comparable if alike.partners]
    return Tradeoff(
        [_table(alike, metric, pairing) for alike in comparable],
        [*warnings, *pairing.warnings()],
        [*pairing.notes(), *dict.fromkeys(note for alike in comparable for note in _notes(alike))],
    )


def _copying_metric(runs: Sequence[Run], name: str | None) -> Metric:
    choices = {metric.name: metric for metric in runs[0].analysis.copying_metrics}
    if name is None:
        # As in a run's own report: words miss copying in scripts without spaces.
        unspaced = any(run.analysis.measurements["unspaced"].mean() > 0.1 for run in runs)
        name = "lcs_char" if unspaced else "lcs_word"
    if name not in choices:
        raise InputError(
            f"--copying cannot be '{name}'.{did_you_mean(name, choices)} "
            f"Choose from {', '.join(choices)}."
        )
    return choices[name]


def _table(alike: ComparableGroups, copying: Metric, pairing: Pairing) -> TradeoffTable:
    runs = list(dict.fromkeys(side.run for side in alike.sides))
    unlike = {name for basis in differing_bases(runs) for name in basis.metrics}
    unlike |= {m.name for run in runs for m in {*run.analysis.metrics} - {*run.analysis.measured}}
    known = {metric.name: metric for metric in runs[0].analysis.metrics}
    quotes = dict.fromkeys((copying, *(known[name] for name in QUOTES if name in known)))
    worst = [metric for metric in quotes if metric.worst_case and metric.name not in unlike]
    degraded = known.get(_DEGRADED) if _DEGRADED not in unlike else None
    standings = {}
    # The runs may be over other rows, and then have no win rates.
    with suppress(InputError):
        standings = {(one.run, one.group): one for one in win_rates_across(runs).standings}
    shared = {task: _lost_by_all(set(own.values())) for task, own in alike.partners.items()}
    points = []
    for side in alike.sides:
        sources = dict.fromkeys((copying.name, *(f"{m.name}.max" for m in worst)), side)
        sources |= {degraded.name: side} if degraded else {}
        standing = standings.get((str(side.run.path), side.group))
        is_ruined = standing.is_ruined if standing else side.group in side.run.analysis.ruined
        ruin = _ruin(side) if is_ruined else None
        losses = {copying.name: _losses(side.rows, pd.Index([])) or ruin}
        for task, partners in alike.partners.items():
            if partner := partners.get(side):
                names = (SPEED, SPEED_RATIO) if task == TIMING else (task,)
                sources |= dict.fromkeys(names, partner)
                losses[names[0]] = _losses(partner.rows, shared[task])
        values = {name: source.estimate(name) for name, source in sources.items()}
        # One that wrote nothing at all is still drawn, as broken.
        values[copying.name] = side.without_silence(copying) or values[copying.name]
        values[WIN_RATE] = standing.win_rate if standing else None
        found = {name: value for name, value in values.items() if value}
        broken = {name: text for name, text in losses.items() if text}
        points.append(Point(side.group, pairing.model_of(side), found, broken))
    points.sort(key=lambda point: (copying.name in point.broken, -_merit(point, copying)))

    partners_run = next(iter(next(iter(alike.partners.values())).values())).run
    declared = partners_run.analysis.metrics
    measured = {name for point in points for name in point.values}
    setting = _SETTINGS[alike.terms["no_context"]] if "no_context" in alike.terms else ""
    return TradeoffTable(
        f"Copying{setting} in {runs_of(alike.sides)}",
        copying,
        worst,
        known[WIN_RATE] if standings else None,
        [metric for metric in declared if metric.name in alike.partners],
        [metric for metric in declared if metric.name in {SPEED, SPEED_RATIO} & measured],
        points,
        degraded,
    )


def _lost_by_all(sides: set[TradeoffSide]) -> pd.Index:
    """Rows that count for no method, such as a chapter too long for the model, favour none."""
    left_out = pd.concat([s.rows.loc[s.rows["failed"] | s.rows["invalid"], "id"] for s in sides])
    counts = left_out.value_counts()
    return counts.index[(counts == len(sides)) & (len(sides) > 1)]


def _losses(rows: pd.DataFrame, excused: pd.Index) -> str | None:
    lost, counted = rows[list(LOSSES)].any(axis=1), ~rows["id"].isin(excused)
    if is_broken(int(lost.sum()), len(rows)) or lost[counted].mean() > MOST_LOST:
        return f"{lost.sum():,} of {len(rows):,} outputs failed, are empty or are invalid"
    return None


def _ruin(side: TradeoffSide) -> str:
    share = sum(side.run.analysis.flaws[side.group].values())
    return f"{share:.0%} of outputs are garbled, stuck in a loop or nearly empty"


def _notes(alike: ComparableGroups) -> Iterator[str]:
    if unread := [side for side in alike.sides if not side.run.analysis.flaws]:
        yield f"Fluency was not measured in {runs_of(unread)}."
    timed = list(alike.partners.get(TIMING, {}).values())
    if len({side.run for side in timed}) > 1:
        yield "The speeds are from several runs, and compare only if those ran on like hardware."
    if any(side.rows["empty"].any() for side in alike.sides):
        yield "Empty outputs are left out of the mean copying here, so that silence wins nothing."
    for partners in alike.partners.values():
        for side, partner in partners.items():
            if _guard_other_text(side.run, partner.run) and "model" in side.run.manifest.settings:
                yield (
                    f"{side.run.path} and {partner.run.path} name different protected text, so "
                    "MemFree and R-CAD may guard other words in each. Give both the same "
                    "--blocklist, or give the takedown run's data to --protect."
                )


def _guard_other_text(copying: Run, utility: Run) -> bool:
    """By content, so that a file and its blocklist agree. Earlier runs did not record that."""
    own, other = copying.manifest.identity, utility.manifest
    if PROTECTED_CONTENT in other.input and "protected_text" in own:
        return bool(own["protected_text"] != other.input[PROTECTED_CONTENT])
    return other.identity.get("blocklist") not in (None, own.get("blocklist"))


def _merit(point: Point, metric: Metric) -> float:
    """Higher is better."""
    value = point.values[metric.name].value if metric.name in point.values else None
    if value is None:
        return float("-inf")
    return value if metric.better == "higher" else -value
