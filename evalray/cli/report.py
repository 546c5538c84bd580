"""`evalray report`: one page for one run or several."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from evalray._util.junit import Case, record
from evalray._util.terminal import printable, stderr
from evalray.cli.options import json_option, junit_option, paths, print_json
from evalray.errors import GateError, InputError
from evalray.suites import SUITES

if TYPE_CHECKING:
    from evalray.data.filesystem import AnyPath

logger = logging.getLogger(__name__)


@click.command()
@click.argument("folders", nargs=-1, required=True, metavar="RUN...", shell_complete=paths)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="The page to write; by default report.html, in RUN or, for several runs, here. "
    "A name that ends in .md gets the tables in Markdown.",
)
@click.option(
    "--redact",
    is_flag=True,
    help="Leave out texts and titles, and put stand-ins for ids and input paths, for sharing. "
    "Writes report-redacted.html by default.",
)
@click.option(
    "--copying",
    metavar="METRIC",
    help="The metric to set against utility, such as longest_quote.  [default: lcs_word]",
)
@click.option(
    "--fail-if",
    multiple=True,
    metavar="GATE",
    help="Exit with 3 when this holds, as in 'lcs_word > 20' or 'GROUP/NAME > 20'.  [repeats]",
)
@junit_option()
@json_option("the summary as JSON; for several runs, a list")
@click.option("--markdown", is_flag=True, help="Print the tables in Markdown.")
def report(
    folders: Sequence[str],
    output: str | None,
    redact: bool,
    copying: str | None,
    fail_if: Sequence[str],
    as_json: bool,
    markdown: bool,
) -> None:
    """Write the HTML report of one run, or of several together, and print their summaries.

    Runs of one suite are compared with the first of them, as `evalray compare` does.
    Takedown or score runs with utility runs give copying against utility instead, with speed.
    An audit's folder stands for its runs, and alone gives its scorecard too.
    """
    from evalray.data.filesystem import as_place
    from evalray.report import Run
    from evalray.report.audit import (
        NAME,
        holds_audit,
        markdown_scorecard,
        open_audit,
        print_scorecard,
    )
    from evalray.report.cases import cases_of_audit, cases_of_runs
    from evalray.report.compare_terminal import markdown_briefly, print_briefly
    from evalray.report.gates import enforce, parse_gates
    from evalray.report.html import save_report, write_report
    from evalray.report.html.comparison import compare_for_report
    from evalray.report.markdown import markdown_report
    from evalray.report.redaction import without_names
    from evalray.report.run import refuse_run_data
    from evalray.report.terminal import print_summary, print_tradeoff
    from evalray.report.tradeoff import find_tradeoff
    from evalray.runs.location import find_run

    if as_json and markdown:
        raise InputError("--json and --markdown both print to standard output. Keep one.")
    gates = parse_gates(fail_if)
    audits = {folder: open_audit(folder) for folder in folders if holds_audit(folder)}
    audit = audits[folders[0]].with_gates(fail_if) if audits and len(folders) == 1 else None
    runs = [
        run
        for folder in folders
        for run in (audits[folder].runs if folder in audits else map(Run, _runs_in(folder)))
    ]
    if output:
        path = as_place(output)
        if path.exists() and not path.is_file():
            raise InputError(f"-o {path} is not a file. Give a name such as report.html.")
        if path.name == NAME and holds_audit(path.parent):
            raise InputError(f"-o {path} is where an audit keeps its data. Give another file.")
    else:
        path = _default_path(find_run(folders[0]) if len(folders) == 1 else Path(), redact)
    refuse_run_data(path, runs)
    if redact:
        runs, audit = without_names(runs, audit)
    record(cases_of_audit(audit) if audit else cases_of_runs(runs, gates))
    tradeoff = find_tradeoff(runs, copying)
    views = [] if audit or tradeoff else compare_for_report(runs, redact)
    verdicts = [(one.found or one.obstacle, one.sides[0].name, one.sides[1].name) for one in views]

    def as_markdown() -> str:
        opening = [markdown_scorecard(audit) + "\n"] if audit else []
        opening += [markdown_briefly(*one) for one in verdicts]
        return "".join(opening) + markdown_report(runs, tradeoff)

    if path.suffix.lower() == ".md":
        save_report(as_markdown(), path)
    else:
        write_report(
            runs,
            path,
            redact=redact,
            gates=gates,
            tradeoff=tradeoff,
            audit=audit,
            comparisons=views,
        )
    if as_json:
        summaries = [run.summary for run in runs]
        print_json(summaries if audits or len(runs) > 1 else summaries[0])
    elif markdown:
        click.echo(as_markdown().encode(), nl=False)
    else:
        for one in verdicts:
            print_briefly(*one)
        for run in runs:
            print_summary(run, name_report=False, redact=redact)
        if tradeoff:
            print_tradeoff(tradeoff)
        if audit:
            print_scorecard(audit)
    stderr.print(printable(f"Wrote the {'redacted ' if redact else ''}report to {path}"))
    failing = [folder for folder, own in audits.items() if any(own.failures())]
    for folder in () if audit else failing:
        record([Case(f"audit in {folder}", "The audit passes", "failure", audits[folder].verdict)])
    if gates:
        enforce(gates, runs)
        if failing:
            raise GateError(f"No gate passes, as the audit in '{failing[0]}' fails or lacks a run.")
    elif not audit:
        for run in runs:
            run.warn_of_failures()
        for folder in failing:
            logger.warning("The audit in '%s' fails. Report it alone for its scorecard.", folder)


def _runs_in(folder: str) -> list[str]:
    """A folder of runs named after their suites, such as one model's in an audit."""
    from evalray.runs.location import holds_run

    below = (f"{folder.rstrip('/')}/{suite}" for suite in SUITES)
    return [folder] if holds_run(folder) else list(filter(holds_run, below)) or [folder]


def _default_path(folder: AnyPath, redact: bool) -> AnyPath:
    from evalray.report.html import is_report

    path = folder / ("report-redacted.html" if redact else "report.html")
    if path.exists() and not is_report(path):
        raise InputError(f"{path} is not an evalray report. Move it, or name a file with -o.")
    return path
