"""An audit's scorecard in the terminal and in Markdown."""

from evalray.report.audit import Audit, KeyFigure, ScorecardLine
from evalray.report.markdown import markdown_table
from evalray.report.tables import Column, Screen
from evalray.suites.charts import Table
from evalray.suites.formatting import format_estimate

_STYLES = {"passed": "bold green", "ungated": "bold"}


def print_scorecard(audit: Audit) -> None:
    screen = Screen()
    screen.line()
    screen.paragraph(f"Scorecard: {audit.verdict}", _STYLES.get(audit.status, "bold red"))
    for score in audit.scorecard:
        screen.line()
        screen.line(f"{score.outcome.title}: {score.word}", _STYLES.get(score.status, "bold red"))
        if score.outcome.error:
            screen.paragraph(" ".join(score.outcome.error.split()), "red", indent=2)
        if score.finding:
            screen.paragraph("".join(score.finding.text), indent=2)
            for words in score.finding.warnings:
                screen.paragraph(f"Warning: {''.join(words)}", "yellow", indent=2)
        names = Column("", [_name(figure) for figure in score.figures])
        for name, figure in zip(names.cells, score.figures, strict=True):
            screen.line(f"    {name:<{names.width}}  {_value(figure)}", "cyan")
        for result in score.gates:
            word, style = ("Passed", "green") if result.passed else ("Failed", "red")
            screen.paragraph(f"{word} '{result.gate.text}': {result.reason}", style, indent=2)
    screen.line()
    screen.paragraph("In brackets: 95% intervals.", "dim")


def markdown_scorecard(audit: Audit) -> str:
    rows = [[s.outcome.title, s.word, _finding(s), _figures(s)] for s in audit.scorecard]
    columns = ["Suite", "Result", "Finding", "Figures, with 95% intervals"]
    return "\n\n".join(markdown_table(Table("Scorecard", audit.verdict, columns, rows))) + "\n"


def _finding(score: ScorecardLine) -> str:
    """Without an error's message, which may quote a sample."""
    said = [score.finding.text, *score.finding.warnings] if score.finding else []
    failed = [f"Failed '{one.gate.text}': {one.reason}" for one in score.gates if not one.passed]
    return " ".join([*map("".join, said), *failed])


def _figures(score: ScorecardLine) -> str:
    return "; ".join(f"{_name(figure)} {_value(figure)}" for figure in score.figures)


def _name(figure: KeyFigure) -> str:
    """As a gate names it."""
    return f"{figure.group}/{figure.metric.name}"


def _value(figure: KeyFigure) -> str:
    return format_estimate(figure.estimate, figure.metric)
