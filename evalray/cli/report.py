"""`evalray report`: one page for one run or several."""

import json
from collections.abc import Sequence
from pathlib import Path

import click

from evalray.errors import InputError
from evalray.terminal import printable, stderr


@click.command()
@click.argument("folders", nargs=-1, required=True, metavar="RUN...", type=Path)
@click.option(
    "-o",
    "--output",
    type=Path,
    metavar="FILE",
    help="The page to write; by default report.html, in RUN or, for several runs, here.",
)
@click.option(
    "--redact",
    is_flag=True,
    help="Leave out every sample's texts, for sharing. Writes report-redacted.html by default.",
)
@click.option(
    "--fail-if",
    multiple=True,
    metavar="GATE",
    help="Exit with 3 when this holds, as in 'lcs_word > 20' or 'GROUP/NAME > 20'.  [repeats]",
)
@click.option(
    "--json", "as_json", is_flag=True, help="Print the summary as JSON; for several runs, a list."
)
def report(
    folders: Sequence[Path],
    output: Path | None,
    redact: bool,
    fail_if: Sequence[str],
    as_json: bool,
) -> None:
    """Write the HTML report of one run, or of several together, and print their summaries."""
    from evalray.report import Run
    from evalray.report.gates import enforce, parse_gates
    from evalray.report.html import write_report
    from evalray.report.terminal import print_summary

    gates = parse_gates(fail_if)
    runs = [Run(folder) for folder in folders]
    if output:
        path = output.expanduser()
        if path.exists() and not path.is_file():
            raise InputError(f"-o {path} is not a file. Give a name such as report.html.")
    else:
        path = _default_path(runs[0].path if len(runs) == 1 else Path(), redact)
    write_report(runs, path, redact=redact, gates=gates)
    if as_json:
        summaries = [run.summary for run in runs]
        click.echo(json.dumps(summaries if len(runs) > 1 else summaries[0], indent=2))
    else:
        for run in runs:
            print_summary(run, name_report=False)
    stderr.print(printable(f"Wrote the {'redacted ' if redact else ''}report to {path}"))
    enforce(gates, runs)


def _default_path(folder: Path, redact: bool) -> Path:
    from evalray.report.html import is_report

    path = folder / ("report-redacted.html" if redact else "report.html")
    if path.exists() and not is_report(path):
        raise InputError(f"{path} is not an evalray report. Move it, or name a file with -o.")
    return path
