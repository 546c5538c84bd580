"""`evalray compare`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from evalray._util.junit import not_gated, record
from evalray._util.terminal import printable, stderr
from evalray.cli.options import json_option, junit_option, paths
from evalray.errors import InputError

if TYPE_CHECKING:
    from evalray.data.filesystem import AnyPath
    from evalray.report.verdicts import Comparison

_JSON_FORMAT = 1


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="A B [C]...", shell_complete=paths)
@click.option(
    "-o",
    "--output",
    metavar="FILE.html",
    shell_complete=paths,
    help="Also write the comparison as a page that opens offline.",
)
@click.option(
    "--redact", is_flag=True, help="Leave out texts, and put stand-ins for ids, for sharing."
)
@click.option("--metric", "metrics", multiple=True, metavar="NAME", help="Test only these.")
@click.option("--common-rows", is_flag=True, help="Compare the rows that all the runs share.")
@click.option(
    "--fail-on-regression",
    is_flag=True,
    help="Exit with 3 if B is significantly worse or newly copies at length in any row, or if the "
    "runs could not show that.",
)
@click.option(
    "--long-copy",
    type=click.IntRange(min=1),
    metavar="WORDS",
    help="A row regresses if it copies this many words, and twice as many as in A.  [default: 50]",
)
@junit_option()
@json_option()
def compare(
    runs: tuple[str, ...],
    output: str | None,
    redact: bool,
    metrics: tuple[str, ...],
    common_rows: bool,
    fail_on_regression: bool,
    long_copy: int | None,
    as_json: bool,
) -> None:
    """Compare two runs row by row, or rank more by win rate.

    Each of A, B and C is a run's folder, or RUN:GROUP for one of its groups. Two audits are
    compared suite by suite; AUDIT:MODEL stands for the runs of one of its models.
    """
    if len(runs) < 2:
        raise InputError(
            f"Give two runs, or two groups of one: evalray compare {runs[0]}:GROUP {runs[0]}:OTHER"
        )
    paired = {
        "--fail-on-regression": fail_on_regression,
        "--metric": metrics,
        "--long-copy": long_copy,
    }
    if len(runs) > 2 and (flag := next(filter(paired.get, paired), None)):
        raise InputError(f"{flag} takes exactly two runs, not {len(runs)}. Compare them in pairs.")

    from evalray.metrics.near_verbatim import LONG_COPY
    from evalray.report.compare import (
        AuditComparison,
        compare_audits,
        compare_runs,
        names_audit,
        select_redacted,
    )
    from evalray.report.compare_terminal import (
        print_audit_comparison,
        print_comparison,
        print_ranking,
    )
    from evalray.report.html import save_report
    from evalray.report.html.comparison import comparison_page
    from evalray.report.ranking import Ranking, win_rates_across

    if any(are_audits := list(map(names_audit, runs))) and are_audits != [True, True]:
        raise InputError(
            f"'{runs[are_audits.index(True)]}' is an audit. Compare it with one other audit, "
            "or give the folder of one of the runs in it."
        )
    path = None if output is None else _page_path(output, runs)
    found: Comparison | AuditComparison | Ranking
    if len(runs) > 2:
        groups = [one for side in select_redacted(runs) for one in side] if redact else runs
        found = win_rates_across(groups, common_rows=common_rows)
    else:
        found = (compare_audits if any(are_audits) else compare_runs)(
            runs[0],
            runs[1],
            metrics=metrics,
            common_rows=common_rows,
            long_copy=long_copy or LONG_COPY,
            redact=redact,
        )
    # Before anything is printed, which fails in a closed pipe.
    if path:
        save_report(comparison_page(found, runs, redact), path)
    if isinstance(found, Ranking):
        content = {**asdict(found), "verdict": found.verdict}
        _print_json(content) if as_json else print_ranking(found)
    elif as_json:
        _print_json(found.as_json())
    elif isinstance(found, AuditComparison):
        print_audit_comparison(found)
    else:
        print_comparison(found)
    if path:
        stderr.print(printable(f"Wrote the {'redacted ' if redact else ''}comparison to {path}"))
    if fail_on_regression and not isinstance(found, Ranking):
        record([found.case])
        found.enforce()
    else:
        record([not_gated("compare", "--fail-on-regression")])


def _page_path(output: str, names: Sequence[str]) -> AnyPath:
    from evalray.data.filesystem import as_place
    from evalray.report.audit import holds_audit
    from evalray.report.compare import runs_named
    from evalray.report.run import refuse_run_data
    from evalray.runs.location import check_writable, holds_run

    path = as_place(output)
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise InputError(f"-o {output} is not a page. Give a name such as comparison.html.")
    refuse_run_data(path, [run for name in names for run in runs_named(name)])
    if path.name == "report.html" and (holds_run(str(path.parent)) or holds_audit(path.parent)):
        raise InputError(f"-o {output} is the report of '{path.parent}'. Give another file.")
    check_writable(path.parent)
    return path


def _print_json(content: dict[str, object]) -> None:
    click.echo(json.dumps({"format": _JSON_FORMAT, **content}, indent=2, allow_nan=False))
