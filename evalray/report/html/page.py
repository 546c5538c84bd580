"""Putting the page together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from evalray import __version__
from evalray.data.filesystem import AnyPath, writing
from evalray.errors import InputError
from evalray.report.audit import Audit
from evalray.report.entries import Group, RunEntry, by_analysis, families, metrics_of
from evalray.report.gates import Gate, check_all, check_gates
from evalray.report.html.charts import Exhibit, Figure, figures
from evalray.report.html.rendering import asset, render
from evalray.report.html.samples import BUDGET_BYTES, Embedded, Library, embed, library
from evalray.report.pairing import differing_bases, settings_notes
from evalray.report.run import Run, label_runs, refuse_run_data
from evalray.report.tradeoff import Tradeoff, find_tradeoff
from evalray.suites.analysis import COUNTS, Metric
from evalray.suites.presentation import Presentation

_SIGNATURE = b'<meta name="generator" content="evalray '
_STYLES = ("page", "drawings", "tradeoff", "browser", "documents", "scorecard")


@dataclass(frozen=True)
class Chapter:
    """What the page shows of the runs that measure the same things."""

    # Ends the ids of its elements. The first chapter's is empty.
    suffix: str
    entries: Sequence[RunEntry]
    presentation: Presentation
    tables: Sequence[tuple[Sequence[Group], Sequence[Metric]]]
    figures: Sequence[Figure | Exhibit]
    # One of the two.
    samples: Embedded | None
    library: Library | None


def write_report(
    runs: Sequence[Run],
    path: AnyPath,
    *,
    redact: bool = False,
    gates: Sequence[Gate] = (),
    tradeoff: Tradeoff | None = None,
    audit: Audit | None = None,
) -> None:
    """`path` gets the whole report or stays as it was. `redact` leaves out every sample's texts.

    `tradeoff` replaces the one that `find_tradeoff` makes of the runs by default. With the
    `audit` that they come from, the page opens with its scorecard.
    """
    if not (runs or audit):
        raise InputError("A report needs a run. Give one or more run folders.")
    refuse_run_data(path, runs)
    entries = _by_suite(runs) if audit else list(map(RunEntry, runs, label_runs(runs)))
    labels = {entry.run: entry.label for entry in entries}
    kinds = by_analysis(entries)
    chapters = [
        _chapter(kind, f"-{number}" if number > 1 else "", redact, BUDGET_BYTES // len(kinds))
        for number, kind in enumerate(kinds, 1)
    ]
    # A scorecard shows the runs' own.
    results = (check_gates if audit else check_all)(gates, runs)
    page = render(
        "page.html.j2",
        version=__version__,
        entries=entries,
        audit=audit,
        anchors={e.run: f"suite{chapter.suffix}" for chapter in chapters for e in chapter.entries},
        chapters=chapters,
        tradeoff=tradeoff or find_tradeoff(runs),
        counts=COUNTS,
        mismatches=[list(_mismatches([one.run for one in kind])) for kind in kinds],
        gates=[(labels[result.run], result) for result in results],
        redact=redact,
        style=Markup().join(asset(f"{name}.css") for name in _STYLES),
        script=asset("browser.js"),
    )
    save_report(page, path)


def save_report(text: str, path: AnyPath) -> None:
    try:
        with writing(path) as draft:
            # The page's policy names its script by a hash, which other line ends would change.
            draft.write_text(text, encoding="utf-8", newline="\n")
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Give `evalray report` another file with -o."
        ) from None


def summary_html(run: Run) -> str:
    """The finding and the headline numbers, unstyled and without script, for a notebook."""
    entry = RunEntry(run)
    headline = [m for m in metrics_of([entry]).values() if m.name in run.analysis.headline]
    return render("summary.html.j2", entry=entry, metrics=headline, counts=COUNTS)


def is_report(path: AnyPath) -> bool:
    try:
        with path.open("rb") as file:
            return _SIGNATURE in file.read(512)
    except OSError:
        return False


def _by_suite(runs: Sequence[Run]) -> list[RunEntry]:
    """An audit gives each suite a heading, so a label need only tell a suite's runs apart."""
    kinds = [[one.run for one in kind] for kind in by_analysis([run.entry for run in runs])]
    return [entry for kind in kinds for entry in map(RunEntry, kind, label_runs(kind))]


def _chapter(entries: Sequence[RunEntry], suffix: str, redact: bool, budget: int) -> Chapter:
    metrics, documents = metrics_of(entries), library(entries, redact)
    groups = [group for entry in entries for group in entry.groups]
    return Chapter(
        suffix,
        entries,
        entries[0].presentation,
        families(groups, [metric for metric in metrics.values() if not metric.relative]),
        list(figures(entries, metrics)),
        None if documents else embed(entries, redact, budget),
        documents,
    )


def _mismatches(runs: Sequence[Run]) -> Iterator[str]:
    for basis in runs[0].analysis.bases:
        having = [run for run in runs if basis.metrics[0] in run.analysis.measurements]
        if having and basis in differing_bases(having):
            names = ", ".join(basis.metrics)
            yield f"The runs differ in {basis.label}, so do not compare their {names}."
    yield from settings_notes(runs)
