"""Comparisons and rankings in the terminal."""

from collections.abc import Sequence

from evalray._util.terminal import format_count
from evalray.metrics.statistics import LEVEL
from evalray.report.compare import AuditComparison
from evalray.report.difference import Change
from evalray.report.ranking import Ranking
from evalray.report.tables import Column, Screen
from evalray.report.verdicts import Comparison, GroupComparison, Side
from evalray.suites.analysis import Metric, TextChange, format_interval, format_number, format_p

_VERDICT_STYLES = {"better": "green", "worse": "bold red", None: ""}
# More groups than this get a table for each metric, with a row for each group.
_MOST_TABLES = 8
_MOST_COPIES, _MOST_REASONS = 5, 8
_WIN_RATE = Metric("win_rate", "Win rate", 0, 1, "higher")


def print_comparison(comparison: Comparison) -> None:
    _print_findings(screen := Screen(), comparison)
    _print_verdict(screen, comparison.verdict, comparison.regressions())


def _print_findings(screen: Screen, comparison: Comparison) -> None:
    if len(comparison.groups) > _MOST_TABLES:
        _print_by_metric(screen, comparison.groups)
    else:
        for group in comparison.groups:
            _print_group(screen, group)
    screen.paragraph(
        f"p is corrected for the number of tests (Holm); better and worse need p < {LEVEL}. "
        "The intervals resample documents and are not corrected.",
        "dim",
    )
    if comparison.changed_rows:
        screen.line()
        screen.line("Rows that changed most", "bold")
    for row in comparison.changed_rows:
        where = f" ({row.group_b})" if len(comparison.groups) > 1 else ""
        screen.paragraph(f"id {row.id}{where}: {row.metric} {row.value_a:g} to {row.value_b:g}")
        if row.output_a is not None:
            screen.paragraph(f"A: {row.output_a or '(empty)'}", "dim", indent=2)
            screen.paragraph(f"B: {row.output_b or '(empty)'}", "dim", indent=2)
    for change in comparison.text_changes:
        _print_text_change(screen, change)
    _print_notes(screen, comparison.notes)


def print_audit_comparison(audits: AuditComparison) -> None:
    screen = Screen()
    for title, comparison in audits.comparisons.items():
        screen.line(title, "bold underline")
        _print_findings(screen, comparison)
        screen.line()
    verdicts: list[list[str | None]] = [
        [change.verdict for group in one.groups for change in (*group.changes, *group.shares)]
        for one in audits.comparisons.values()
    ]
    counts = {"worse": "worse", "better": "better", "no change shown": None}
    screen.table(
        Column("B's metrics in", list(audits.comparisons), left=True),
        [Column(name, [str(own.count(v)) for own in verdicts]) for name, v in counts.items()],
    )
    left_out = [f"Left out {title}: {why}" for title, why in audits.left_out.items()]
    _print_notes(screen, [*left_out, *audits.notes])
    _print_verdict(screen, audits.verdict, audits.regressions())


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


def _print_group(screen: Screen, group: GroupComparison) -> None:
    for letter, side in (("A", group.a), ("B", group.b)):
        screen.line(f"{letter}  {side.run}:{side.group}", "bold")
    changes = [*group.changes, *group.shares]
    names = [change.metric.name for change in group.changes]
    names += [f"{share.metric.name} share" for share in group.shares]
    screen.line()
    screen.table(Column("metric", names, left=True), _columns(changes))
    fewest = min(group.changes, key=lambda change: change.pairs)
    counted = f"Pairs: {fewest.pairs:,} of {group.rows:,}. Documents: {fewest.documents:,}."
    has_losses = group.a.lost or group.b.lost
    is_whole = fewest.pairs == group.rows or not has_losses
    if fewest.metric.task or len({change.pairs for change in group.changes}) > 1:
        counted = f"Pairs: {', '.join(f'{c.metric.name} {c.pairs:,}' for c in group.changes)}."
    dropped = f" Dropped: {_dropped(group.a)} in A; {_dropped(group.b)} in B."
    dropped += " So are B's empty outputs, where they would win." * bool(group.b.counts["empty"])
    screen.paragraph(counted + (" None dropped." if is_whole else dropped))
    for copy in group.new_copies[:_MOST_COPIES]:
        before = "no result" if copy.words_a is None else f"{copy.words_a:,}"
        said = f"id {copy.id}, {copy.measure} {before} to {copy.words_b:,} words"
        screen.paragraph(f"New long copy: {said}", "bold red")
    screen.line()


def _print_by_metric(screen: Screen, groups: Sequence[GroupComparison]) -> None:
    screen.line(f"A  {groups[0].a.run}", "bold")
    screen.line(f"B  {groups[0].b.run}", "bold")
    screen.line()
    by_metric: dict[Metric, dict[str, Change]] = {}
    for group in groups:
        for change in (*group.changes, *group.shares):
            by_metric.setdefault(change.metric, {})[group.label] = change
    for metric, own in by_metric.items():
        changes = list(own.values())
        *numbers, verdicts = _columns(changes)
        pairs = Column("pairs", [f"{change.pairs:,}" for change in changes])
        screen.paragraph(f"{metric.label}: {metric.name}, {metric.better} is better", "bold")
        screen.table(Column("group", list(own), left=True), [*numbers, pairs, verdicts])
        screen.line()


def _columns(changes: Sequence[Change]) -> list[Column]:
    return [
        Column("A", [format_number(c.mean_a, c.metric) for c in changes]),
        Column("B", [format_number(c.mean_b, c.metric) for c in changes]),
        Column("B - A", [format_number(c.difference, c.metric, signed=True) for c in changes]),
        Column("95% interval", [format_interval(c.low, c.high, c.metric) for c in changes]),
        Column("p", [format_p(c.corrected_p) if c.pairs else "n/a" for c in changes]),
        Column(
            "B is",
            [change.verdict or "" for change in changes],
            left=True,
            styles=[_VERDICT_STYLES[change.verdict] for change in changes],
        ),
    ]


def _print_text_change(screen: Screen, change: TextChange) -> None:
    size = f"{change.characters:,} characters in {format_count(change.passages, 'passage')}"
    screen.line()
    screen.paragraph(f"{change.heading}: {size if change.passages else 'nothing'}", "bold")
    for one in change.longest:
        more = "..." if one.start + len(one.text) < one.end else ""
        screen.paragraph(f"id {one.document}, {one.start:,} to {one.end:,}:")
        screen.paragraph(" ".join(one.text.split()) + more, "dim", indent=2)


def _dropped(side: Side) -> str:
    return f"{side.counts['failed']:,} failed, {side.counts['invalid']:,} invalid"


def _print_verdict(screen: Screen, verdict: str, reasons: Sequence[str] = ()) -> None:
    screen.line()
    for reason in reasons[:_MOST_REASONS]:
        screen.paragraph(reason, "red")
    if len(reasons) > _MOST_REASONS:
        screen.paragraph(f"And {len(reasons) - _MOST_REASONS:,} more, which --json lists.", "red")
    screen.line(f"Verdict: {verdict}", "bold red" if reasons else "bold")


def _print_notes(screen: Screen, notes: Sequence[str]) -> None:
    if notes:
        screen.line()
    for note in notes:
        screen.paragraph(f"Note: {note}", "yellow")
