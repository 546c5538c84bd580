"""Putting the page together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from markupsafe import Markup

from evalray import __version__
from evalray.errors import InputError
from evalray.files import replacing
from evalray.metrics.statistics import Estimate
from evalray.report.destination import refuse_run_data
from evalray.report.gates import Gate, check_gates
from evalray.report.html.charts import Plot, bars, histograms
from evalray.report.html.entries import Entry, Group, metrics_of
from evalray.report.html.rendering import asset, render
from evalray.report.html.samples import embed
from evalray.report.pairing import differing_bases, settings_notes
from evalray.report.ranking import win_rates_across
from evalray.report.run import Run
from evalray.suites.analysis import COUNTS, Metric
from evalray.suites.presentation import Chart, Distribution

_SIGNATURE = b'<meta name="generator" content="evalray '


@dataclass(frozen=True)
class Figure:
    chart: Chart
    metric: Metric
    plots: Sequence[Plot]
    notes: Sequence[str] = ()
    # The metrics named METRIC.PART, of which the chart's is the mean.
    parts: Sequence[Metric] = ()


def write_report(
    runs: Sequence[Run], path: Path, *, redact: bool = False, gates: Sequence[Gate] = ()
) -> None:
    """`path` gets the whole report or stays as it was. `redact` leaves out every sample's texts."""
    if not runs:
        raise InputError("A report needs a run. Give one or more run folders.")
    refuse_run_data(path, runs)
    entries = list(map(Entry, runs, _labels(runs)))
    labels = {entry.run: entry.label for entry in entries}
    metrics, samples = metrics_of(entries), embed(entries, redact)
    page = render(
        "page.html.j2",
        version=__version__,
        entries=entries,
        presentation=entries[0].presentation,
        groups=[group for entry in entries for group in entry.groups],
        metrics=list(metrics.values()),
        counts=COUNTS,
        mismatches=list(_mismatches(runs)),
        gates=[(labels[result.run], result) for result in check_gates(gates, runs)],
        figures=list(_figures(entries, metrics)),
        samples=samples,
        samples_json=Markup(samples.json),
        redact=redact,
        style=asset("page.css") + asset("browser.css"),
        script=asset("browser.js"),
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            # The page's policy names its script by a hash, which other line ends would change.
            draft.write_text(page, encoding="utf-8", newline="\n")
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Give `evalray report` another file with -o."
        ) from None


def summary_html(run: Run) -> str:
    """The finding and the headline numbers, unstyled and without script, for a notebook."""
    entry = Entry(run)
    headline = [m for m in metrics_of([entry]).values() if m.name in run.analysis.headline]
    return render("summary.html.j2", entry=entry, metrics=headline, counts=COUNTS)


def is_report(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _SIGNATURE in file.read(512)
    except OSError:
        return False


def _labels(runs: Sequence[Run]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart."""
    if len(runs) == 1:
        return [""]
    paths = [run.path.resolve().parts for run in runs]
    for run, parts in zip(runs, paths, strict=True):
        if paths.count(parts) > 1:
            raise InputError(f"The run '{run.path}' is given twice. Give each once.")
    length = 1
    while len({parts[-length:] for parts in paths}) < len(paths):
        length += 1
    return [Path(*parts[-length:]).as_posix() for parts in paths]


def _mismatches(runs: Sequence[Run]) -> Iterator[str]:
    for basis in differing_bases(runs):
        names = ", ".join(basis.metrics)
        yield f"The runs differ in {basis.label}, so do not compare their {names}."
    yield from settings_notes(runs)


def _figures(entries: Sequence[Entry], metrics: dict[str, Metric]) -> Iterator[Figure]:
    declared = {metric.name: metric for metric in entries[0].run.analysis.metrics}
    for chart in dict.fromkeys(c for entry in entries for c in entry.presentation.charts()):
        metric = declared[chart.metric]
        parts = [one for name, one in declared.items() if name.startswith(f"{metric.name}.")]
        if metric.relative and len(entries) > 1:
            yield replace(_ranking(entries, chart, metric), parts=parts)
        elif metric.name not in metrics:
            continue
        elif isinstance(chart, Distribution):
            yield Figure(chart, metric, [histograms(entries, metric)])
        else:
            groups = [group for entry in entries for group in entry.groups]
            yield Figure(chart, metric, [bars(groups, metric)], parts=parts)


def _ranking(entries: Sequence[Entry], chart: Chart, metric: Metric) -> Figure:
    """A run's own win rates mean nothing beside another's, so all groups are ranked afresh."""
    try:
        ranking = win_rates_across([entry.run for entry in entries])
    except InputError as error:
        note = f"The runs cannot be ranked against one another. {error}"
        ranked = [entry for entry in entries if metric in entry.run.analysis.measured]
        note += " Each chart below ranks one run's groups only." if ranked else ""
        return Figure(chart, metric, [bars(entry.groups, metric) for entry in ranked], [note])
    labels = {str(entry.run.path): entry.label for entry in entries}
    groups = []
    for one in ranking.standings:
        parts = {
            f"{metric.name}.{name}": Estimate(value, None, None, ranking.rows)
            for name, value in one.by_metric.items()
        }
        groups.append(
            Group(one.group, labels[one.run], one.counts, {metric.name: one.win_rate, **parts})
        )
    scope = f"Every group of every run competes, on {ranking.rows:,} rows."
    return Figure(chart, metric, [bars(groups, metric)], [scope, *ranking.notes])
