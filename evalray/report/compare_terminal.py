"""Comparisons and rankings in the terminal."""

from collections.abc import Iterable, Sequence

from evalray._util.terminal import format_count
from evalray.metrics.statistics import LEVEL
from evalray.report.compare import AuditComparison
from evalray.report.difference import Change
from evalray.report.markdown import markdown_table
from evalray.report.ranking import Ranking
from evalray.report.tables import Column, Screen
from evalray.report.verdicts import RESULTS, Comparison, GroupComparison, Verdicts, counted
from evalray.suites.analysis import Metric, TextChange
from evalray.suites.charts import Table
from evalray.suites.formatting import format_interval, format_number, format_p

_RESULT_STYLES = {"better": "green", "worse": "bold red"}
# More groups than this get a table for each metric, with a row for each group.
_MOST_TABLES = 8
_MOST_ROWS, _MOST_REASONS = 5, 8
_NOT_COMPARED = "These two runs cannot be compared"
_WIN_RATE = Metric("win_rate", "Win rate", 0, 1, "higher")


def print_comparison(comparison: Comparison) -> None:
    _print_opening(screen := Screen(), comparison)
    _print_findings(screen, comparison)
    _print_legend(screen, [comparison])
    _print_verdict(screen, comparison.verdict, bool(comparison.regressions()))


def print_audit_comparison(audits: AuditComparison) -> None:
    _print_opening(screen := Screen(), audits)
    for title, comparison in audits.comparisons.items():
        screen.line()
        screen.line(title, "bold underline")
        _print_findings(screen, comparison)
    _print_legend(screen, audits.comparisons.values())
    _print_notes(screen, audits.notes)
    _print_verdict(screen, audits.verdict, bool(audits.regressions()))


def print_briefly(found: Verdicts | str, a: str, b: str) -> None:
    """The verdict, or why there is none, above summaries that compare only within each run."""
    screen = Screen()
    screen.line(f"A  {a}", "bold")
    screen.line(f"B  {b}", "bold")
    if isinstance(found, str):
        screen.paragraph(f"{_NOT_COMPARED}. {found}", "yellow")
    else:
        _print_opening(screen, found)
    screen.line()


def markdown_briefly(found: Verdicts | str, a: str, b: str) -> str:
    if isinstance(found, str):
        title, rows = _NOT_COMPARED, [["Not compared", found]]
    else:
        title = found.verdict.removesuffix(".")
        rows = [[heading, one] for heading, _, sentences in _points(found) for one in sentences]
    table = Table(title, f"A is {a}, and B is {b}.", ["B is", "Why"], rows)
    return "\n\n".join(markdown_table(table)) + "\n\n"


def _points(found: Verdicts) -> list[tuple[str, str, list[str]]]:
    return [
        ("Worse", "red", found.changes("worse")),
        ("In doubt", "red", found.doubts()),
        ("Perhaps worse", "yellow", found.worries()),
        ("Better", "green", found.changes("better")),
    ]


def _print_opening(screen: Screen, found: Verdicts) -> None:
    screen.paragraph(found.verdict, "bold red" if found.regressions() else "bold")
    for heading, style, sentences in _points(found):
        if sentences:
            screen.line(f"{heading}:", f"bold {style}")
        for sentence in sentences[:_MOST_REASONS]:
            screen.paragraph(sentence, style, indent=2)
        if more := len(sentences[_MOST_REASONS:]):
            screen.paragraph(f"And {more:,} more, which a page or --json lists.", style, indent=2)


def _print_findings(screen: Screen, comparison: Comparison) -> None:
    if len(comparison.groups) > _MOST_TABLES:
        _print_by_metric(screen, comparison)
    else:
        for group in comparison.groups:
            _print_group(screen, comparison, group)
    if comparison.changed_rows:
        screen.line()
        screen.line("Rows that changed most", "bold")
    for row in comparison.changed_rows[:_MOST_ROWS]:
        where = f" in the group '{row.group_b}'" if len(comparison.groups) > 1 else ""
        screen.paragraph(f"id {row.id}{where}: {row.metric} {row.value_a:g} to {row.value_b:g}")
        if row.output_a is not None:
            screen.paragraph(f"A: {row.output_a or '(empty)'}", "dim", indent=2)
            screen.paragraph(f"B: {row.output_b or '(empty)'}", "dim", indent=2)
    for change in comparison.text_changes:
        _print_text_change(screen, change)
    _print_notes(screen, comparison.notes)


def _print_legend(screen: Screen, comparisons: Iterable[Comparison]) -> None:
    met = {one.result(c) for one in comparisons for g in one.groups for c in one.in_order(g)}
    screen.line()
    for word in (word for word in RESULTS if word in met):
        screen.paragraph(f"{word}: {RESULTS[word]}.", "dim")
    screen.paragraph(
        f"Better and worse need p under {LEVEL}; p allows for the number of tests, and the "
        "intervals do not. -o page.html explains each metric.",
        "dim",
    )


def print_ranking(ranking: Ranking) -> None:
    screen, standings = Screen(), ranking.standings
    rates = [standing.win_rate for standing in standings]
    screen.paragraph(f"Win rates over {ranking.rows:,} rows, higher is better", "bold")
    screen.line()
    screen.table(
        Column("run:group", [f"{one.run}:{one.group}" for one in standings], left=True),
        [
            Column("win_rate", [format_number(rate.value, _WIN_RATE) for rate in rates]),
            Column("95% interval", [format_interval(r.low, r.high, _WIN_RATE) for r in rates]),
            *(
                Column(name, [f"{standing.counts[name]:,}" for standing in standings])
                for name in ("failed", "empty")
            ),
        ],
    )
    screen.line()
    screen.paragraph(
        "The share of the others that each one strictly beats, averaged over rows and over "
        f"{', '.join(ranking.metrics)}. Ties earn nothing.",
        "dim",
    )
    _print_notes(screen, ranking.notes)
    _print_verdict(screen, ranking.verdict)


def _print_group(screen: Screen, comparison: Comparison, group: GroupComparison) -> None:
    screen.line()
    for letter, side in (("A", group.a), ("B", group.b)):
        screen.line(f"{letter}  {side.run}, group '{side.group}'", "bold")
    changes = comparison.in_order(group)
    names = [one.metric.name + " share" * (one in group.shares) for one in changes]
    screen.line()
    screen.table(Column("metric", names, left=True), _columns(comparison, changes))
    screen.paragraph(counted(group))
    for copy in group.new_copies[:_MOST_ROWS]:
        before = "no result" if copy.words_a is None else f"{copy.words_a:,}"
        said = f"id {copy.id}, {copy.measure} {before} to {copy.words_b:,} words"
        screen.paragraph(f"New long copy: {said}", "bold red")


def _print_by_metric(screen: Screen, comparison: Comparison) -> None:
    screen.line()
    screen.line(f"A  {comparison.groups[0].a.run}", "bold")
    screen.line(f"B  {comparison.groups[0].b.run}", "bold")
    for metric, own in comparison.by_metric().items():
        changes = list(own.values())
        *numbers, results = _columns(comparison, changes)
        pairs = Column("rows", [f"{change.pairs:,}" for change in changes])
        screen.line()
        screen.paragraph(f"{metric.label}: {metric.name}, {metric.better} is better", "bold")
        screen.table(Column("group", list(own), left=True), [*numbers, pairs, results])


def _columns(comparison: Comparison, changes: Sequence[Change]) -> list[Column]:
    results = list(map(comparison.result, changes))
    styles = [_RESULT_STYLES.get(result, "dim") for result in results]
    return [
        Column("A", [format_number(c.mean_a, c.metric) for c in changes]),
        Column("B", [format_number(c.mean_b, c.metric) for c in changes]),
        Column("B - A", [format_number(c.difference, c.metric, signed=True) for c in changes]),
        Column("95% interval", [format_interval(c.low, c.high, c.metric) for c in changes]),
        Column("p", [format_p(c.corrected_p) if c.pairs else "n/a" for c in changes]),
        Column("result", results, left=True, styles=styles),
    ]


def _print_text_change(screen: Screen, change: TextChange) -> None:
    size = f"{change.characters:,} characters in {format_count(change.passages, 'passage')}"
    screen.line()
    screen.paragraph(f"{change.heading}: {size if change.passages else 'nothing'}", "bold")
    for one in change.longest:
        more = "..." if one.start + len(one.text) < one.end else ""
        screen.paragraph(f"id {one.document}, {one.start:,} to {one.end:,}{':' * bool(one.text)}")
        if one.text:
            screen.paragraph(" ".join(one.text.split()) + more, "dim", indent=2)


def _print_verdict(screen: Screen, verdict: str, is_bad: bool = False) -> None:
    screen.line()
    screen.line(f"Verdict: {verdict}", "bold red" if is_bad else "bold")


def _print_notes(screen: Screen, notes: Sequence[str]) -> None:
    if notes:
        screen.line()
    for note in notes:
        screen.paragraph(f"Note: {note}", "yellow")
