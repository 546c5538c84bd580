"""Comparisons as a page of their own, and as the opening of a report of several runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from evalray import __version__
from evalray.errors import InputError
from evalray.report.compare import AuditComparison, compare_runs
from evalray.report.difference import Change
from evalray.report.html.changed_rows import RowPair, row_pairs
from evalray.report.ranking import Ranking
from evalray.report.run import Run
from evalray.report.templates import asset, render
from evalray.report.verdicts import RESULTS, Comparison, Result, Verdicts, counted

# More groups than this get a table for each metric, with a row for each group.
_MOST_SHEETS = 8
# The share of a plot's width on each side of its middle line.
_REACH = 46


@dataclass(frozen=True)
class Line:
    """A row of a table. `group` is empty where the table is one group's."""

    group: str
    change: Change
    result: Result

    @property
    def places(self) -> list[str]:
        """Of the change and its interval's ends. Worse is to the right, whatever the metric."""
        change = self.change
        values = [v for v in (change.difference, change.low, change.high) if v is not None]
        # Against the figures themselves, so that a trifling change looks trifling.
        scale = max(map(abs, [*values, change.mean_a or 0, change.mean_b or 0])) or 1
        reach = _REACH if change.metric.better == "lower" else -_REACH
        return [f"{50 + reach * value / scale:.1f}%" for value in values]


@dataclass(frozen=True)
class Sheet:
    title: str
    caption: str
    lines: Sequence[Line]

    def count(self, result: Result) -> int:
        return sum(line.result == result for line in self.lines)


@dataclass(frozen=True)
class Section:
    """The tables and rows of one pair of runs."""

    title: str
    comparison: Comparison
    sheets: Sequence[Sheet]
    rows: Sequence[RowPair]


@dataclass(frozen=True)
class Side:
    name: str
    models: Sequence[str]


@dataclass(frozen=True)
class ComparisonView:
    """What `comparison.html.j2` shows. If nothing is `found`, `obstacle` says why."""

    title: str
    sides: Sequence[Side]
    found: Verdicts | None = None
    sections: Sequence[Section] = ()
    notes: Sequence[str] = ()
    obstacle: str = ""
    results = RESULTS


def compare_for_report(runs: Sequence[Run], redact: bool) -> list[ComparisonView]:
    """Compare each run with the first that measures the same things."""
    kinds: dict[type, list[Run]] = {}
    for run in runs:
        kinds.setdefault(type(run.analysis), []).append(run)
    pairs = [(first, later) for first, *others in kinds.values() for later in others]
    views = []
    for a, b in pairs:
        names = [str(a.path), str(b.path)]
        try:
            views.append(_view(compare_runs(a, b, among=len(pairs), redact=redact), names))
        except InputError as error:
            # Beside another suite, runs over different tasks or data are the usual thing.
            if len(kinds) > 1:
                continue
            sides = [Side(name, _models([run])) for name, run in zip(names, (a, b), strict=True)]
            views.append(ComparisonView(a.entry.presentation.title, sides, obstacle=str(error)))
    return views


def comparison_page(found: Verdicts | Ranking, names: Sequence[str], redact: bool) -> str:
    """The page of `evalray compare`. `names` are its arguments, as they were typed."""
    is_ranking = isinstance(found, Ranking)
    return render(
        "comparison_page.html.j2",
        version=__version__,
        names=names,
        ranking=found if is_ranking else None,
        comparisons=[] if isinstance(found, Ranking) else [_view(found, names)],
        redact=redact,
        style=Markup().join(asset(f"{name}.css") for name in ("page", "comparison")),
    )


def _view(found: Verdicts, names: Sequence[str]) -> ComparisonView:
    if isinstance(found, AuditComparison):
        title, parts, notes = "Audit", found.comparisons, found.notes
    else:
        assert isinstance(found, Comparison)
        title, parts, notes = found.runs[0].entry.presentation.title, {"": found}, []
    sides = [
        Side(name, _models([one.runs[place] for one in parts.values()]))
        for place, name in enumerate(names)
    ]
    gravest_first = sorted(parts.items(), key=lambda part: not part[1].is_worse)
    sections = [Section(key, one, _sheets(one), row_pairs(one)) for key, one in gravest_first]
    return ComparisonView(title, sides, found, sections, notes)


def _models(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(filter(None, (run.manifest.settings.get("model") for run in runs))))


def _sheets(comparison: Comparison) -> list[Sheet]:
    by = _by_metric if len(comparison.groups) > _MOST_SHEETS else _by_group
    return sorted(by(comparison), key=lambda one: (not one.count("worse"), not one.count("better")))


def _by_group(comparison: Comparison) -> Iterator[Sheet]:
    for group in comparison.groups:
        lines = [Line("", one, comparison.result(one)) for one in comparison.in_order(group)]
        yield Sheet(group.title, counted(group), lines)


def _by_metric(comparison: Comparison) -> Iterator[Sheet]:
    for metric, changes in comparison.by_metric().items():
        lines = [Line(group, one, comparison.result(one)) for group, one in changes.items()]
        yield Sheet(metric.label, f"{metric.meaning} {metric.better.title()} is better.", lines)
