"""`evalray compare`."""

import json
from dataclasses import asdict

import click

from evalray.cli.options import json_option, paths
from evalray.errors import InputError

_JSON_FORMAT = 1


@click.command()
@click.argument("runs", nargs=-1, required=True, metavar="A B [C]...", shell_complete=paths)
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
@json_option()
def compare(
    runs: tuple[str, ...],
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
    from evalray.report.compare import AuditComparison, compare_audits, compare_runs, names_audit
    from evalray.report.compare_terminal import (
        print_audit_comparison,
        print_comparison,
        print_ranking,
    )
    from evalray.report.ranking import win_rates_across

    if any(are_audits := list(map(names_audit, runs))) and are_audits != [True, True]:
        raise InputError(
            f"'{runs[are_audits.index(True)]}' is an audit. Compare it with one other audit, "
            "or give the folder of one of the runs in it."
        )
    if len(runs) > 2:
        ranking = win_rates_across(runs, common_rows=common_rows)
        content = {**asdict(ranking), "verdict": ranking.verdict}
        return _print_json(content) if as_json else print_ranking(ranking)
    found = (compare_audits if any(are_audits) else compare_runs)(
        runs[0], runs[1], metrics=metrics, common_rows=common_rows, long_copy=long_copy or LONG_COPY
    )
    if as_json:
        _print_json({**asdict(found), "regressions": found.regressions(), "verdict": found.verdict})
    elif isinstance(found, AuditComparison):
        print_audit_comparison(found)
    else:
        print_comparison(found)
    return found.enforce() if fail_on_regression else None


def _print_json(content: dict[str, object]) -> None:
    click.echo(json.dumps({"format": _JSON_FORMAT, **content}, indent=2, allow_nan=False))
