"""Putting report.html together from its runs, with a chapter for each suite."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from markupsafe import Markup

from evalray import __version__
from evalray.data.filesystem import AnyPath, writing
from evalray.errors import InputError
from evalray.report.audit import Audit, ScorecardLine
from evalray.report.entries import Group, RunEntry, families, metrics_of
from evalray.report.gates import Gate, check_all, check_gates
from evalray.report.html.charts import Drawings, Figure, figures, interval_axis, sketch
from evalray.report.html.command import command_for, format_setting
from evalray.report.html.comparison import ComparisonView, compare_for_report
from evalray.report.html.samples import (
    BUDGET_BYTES,
    DocumentList,
    EmbeddedSamples,
    embed,
    list_documents,
)
from evalray.report.html.scatter import scatter
from evalray.report.html.works import WorkList, list_works
from evalray.report.pairing import differing_bases, settings_notes
from evalray.report.redaction import original_of, without_names
from evalray.report.run import Run, refuse_run_data, shortest_ends
from evalray.report.templates import asset, render
from evalray.report.tradeoff import Tradeoff, find_tradeoff
from evalray.suites.analysis import COUNTS, Metric
from evalray.suites.formatting import format_percent
from evalray.suites.presentation import Presentation

_SIGNATURE = b'<meta name="generator" content="evalray '
_STYLES = (
    *("page", "drawings", "tradeoff", "comparison"),
    *("browser", "documents", "works", "scorecard"),
)
_SCRIPTS = ("address", "texts", "search", "sample", "paper", "browser", "page")
_MOST_IN_TITLE = 2
_IN_TEMPLATES = (command_for, format_percent, format_setting, interval_axis, scatter, sketch)


@dataclass(frozen=True)
class Chapter:
    """What the page shows of the runs that measure the same things."""

    # Ends the ids of its elements. The first chapter's is empty.
    suffix: str
    entries: Sequence[RunEntry]
    presentation: Presentation
    tables: Sequence[tuple[Sequence[Group], Sequence[Metric]]]
    figures: Sequence[Figure | Drawings]
    # One of the two.
    samples: EmbeddedSamples | None
    library: DocumentList | None
    works: Sequence[WorkList]
    # Its runs' lines on an audit's scorecard.
    scores: Sequence[ScorecardLine]


def write_report(
    runs: Sequence[Run],
    path: AnyPath,
    *,
    redact: bool = False,
    gates: Sequence[Gate] = (),
    tradeoff: Tradeoff | None = None,
    audit: Audit | None = None,
    comparisons: Sequence[ComparisonView] | None = None,
) -> None:
    """Write one HTML page for the runs. The file gets the whole page or stays as it was.

    Args:
        runs: The runs to show, of any suites.
        path: The file to write.
        redact: Leave out every sample's texts and titles, and put stand-ins for ids and paths.
        gates: Gates to check and show, beside each run's own.
        tradeoff: Replaces the one that `find_tradeoff` makes of the runs by default.
        audit: The audit that the runs come from. The page then opens with its scorecard.
        comparisons: Replace those that `compare_for_report` makes of the runs by default.
    """
    if not (runs or audit):
        raise InputError("A report needs a run. Give one or more run folders.")
    refuse_run_data(path, list(map(original_of, runs)))
    if redact:
        runs, audit = without_names(runs, audit)
    by_suite: dict[type, list[Run]] = {}
    for run in runs:
        by_suite.setdefault(type(run.analysis), []).append(run)
    kinds = list(by_suite.values())
    # An audit gives each suite a heading, so a label need only tell a suite's runs apart.
    entries = {
        run: RunEntry(run.analysis, label)
        for some in (kinds if audit else [runs])
        for run, label in zip(some, _labels(some), strict=True)
    }
    labels = {run.path: entry.label for run, entry in entries.items()}
    budget = BUDGET_BYTES // max(1, len(kinds))
    chapters = [
        _chapter({run: entries[run] for run in kind}, number, redact, budget, audit)
        for number, kind in enumerate(kinds, 1)
    ]
    tradeoff = tradeoff or find_tradeoff(runs)
    if comparisons is None:
        comparisons = [] if audit or tradeoff else compare_for_report(runs, redact)
    # A scorecard shows the runs' own.
    results = (check_gates if audit else check_all)(gates, runs)
    page = render(
        "page.html.j2",
        version=__version__,
        entries=list(entries.values()),
        audit=audit,
        about=_about(runs, audit),
        comparisons=comparisons,
        anchors={
            run: f"suite{c.suffix}" for c, kind in zip(chapters, kinds, strict=True) for run in kind
        },
        chapters=chapters,
        tradeoff=tradeoff,
        counts=COUNTS,
        mismatches=[list(_mismatches(kind)) for kind in kinds],
        gates=[(labels[result.path], result) for result in results],
        overspent=[(labels[run.path], run.overspent) for run in entries if run.overspent],
        redact=redact,
        style=Markup().join(asset(f"{name}.css") for name in _STYLES),
        script=Markup('"use strict";\n') + Markup().join(asset(f"{name}.js") for name in _SCRIPTS),
        **{function.__name__: function for function in _IN_TEMPLATES},
    )
    save_report(page, path)


def save_report(text: str, path: AnyPath) -> None:
    """Write `text` to `path` in one step, and raise InputError if that fails."""
    try:
        with writing(path) as draft:
            # The page's policy names its script by a hash, which other line ends would change.
            draft.write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Give `evalray report` another file with -o."
        ) from None


def is_report(path: AnyPath) -> bool:
    """Tell whether `path` is a page that evalray wrote, and so may replace."""
    try:
        with path.open("rb") as file:
            return _SIGNATURE in file.read(512)
    except OSError:
        return False


def _labels(runs: Sequence[Run]) -> list[str]:
    """One run needs no label."""
    paths = [PurePath(*run.path.resolve().parts) for run in runs]
    for run, path in zip(runs, paths, strict=True):
        if paths.count(path) > 1:
            raise InputError(f"The run '{run.path}' is given twice. Give each once.")
    return shortest_ends(paths) if len(runs) > 1 else [""]


def _about(runs: Sequence[Run], audit: Audit | None) -> str:
    """The models and the runs, in few enough words to tell browser tabs apart."""
    models = [PurePath(m).name for run in runs if (m := run.manifest.settings.get("model"))]
    paths = [audit.path] if audit and audit.path else [run.path for run in runs]
    told = []
    for names in (models, [path.resolve().name for path in paths]):
        own = list(dict.fromkeys(names))
        more = len(own) - _MOST_IN_TITLE
        told.append(", ".join(own[:_MOST_IN_TITLE]) + f" and {more} more" * (more > 0))
    return " · ".join(filter(None, told))


def _chapter(
    runs: Mapping[Run, RunEntry], number: int, redact: bool, budget: int, audit: Audit | None
) -> Chapter:
    entries = list(runs.values())
    metrics, documents = metrics_of(entries), list_documents(entries, redact)
    groups = [group for entry in entries for group in entry.groups]
    return Chapter(
        f"-{number}" if number > 1 else "",
        entries,
        entries[0].presentation,
        families(groups, [metric for metric in metrics.values() if not metric.relative]),
        list(figures(runs, metrics)),
        None if documents else embed(entries, redact, budget),
        documents,
        list_works(entries, redact),
        [score for score in audit.scorecard if score.outcome.run in runs] if audit else [],
    )


def _mismatches(runs: Sequence[Run]) -> Iterator[str]:
    for basis in runs[0].analysis.bases:
        having = [run for run in runs if basis.metrics[0] in run.analysis.measurements]
        if having and basis in differing_bases(having):
            names = ", ".join(basis.metrics)
            yield f"The runs differ in {basis.label}, so do not compare their {names}."
    yield from settings_notes(runs)
