"""`evalray audit`, which also runs a suite's command that asks for several suites."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from evalray._util.terminal import printable
from evalray.cli.options import given, json_option, junit_option, options_for, paths, print_json
from evalray.errors import InputError
from evalray.models.settings import ModelSettings
from evalray.settings import RunSettings

if TYPE_CHECKING:
    from evalray.auditing.plan import AuditPlan
    from evalray.report.audit import Audit


_FOR_EVERY_SUITE = (
    *("limit", "overwrite", "reuse", "retry_failed", "max_errors", "dry_run"),
    *("executor", "address", "device", "backend", "workers"),
)


@click.command(
    params=[
        option
        for option in (*options_for(RunSettings), *options_for(ModelSettings))
        if option.name in _FOR_EVERY_SUITE
    ]
)
@click.argument("file", required=False, metavar="FILE.yaml", shell_complete=paths)
@click.option("--config", metavar="FILE.yaml", shell_complete=paths, hidden=True)
@click.option(
    "-m",
    "--model",
    multiple=True,
    metavar="MODEL",
    shell_complete=paths,
    help="Audit this in place of the file's models.  [repeats]",
)
@click.option(
    "-o",
    "--output",
    metavar="FOLDER",
    shell_complete=paths,
    help="The audit's folder; by default runs/audit-FILE. The same command resumes it.",
)
@click.option(
    "--fail-if",
    multiple=True,
    metavar="GATE",
    help="A further gate, for every run that has its metric.  [repeats]",
)
@junit_option()
@json_option("the scorecard as JSON")
def audit(
    file: str | None, config: str | None, as_json: bool, dry_run: bool | None, **flags: Any
) -> None:
    """Run several suites over one or more models, and write one report.

    Try `evalray audit example:quick`. Flags apply to every suite, and win over the file:

    \b
      models: [MODEL, OTHER]
      suites:
        takedown: {data: articles.jsonl, fail-if: 'lcs_word > 20'}
        conflicts: {data: questions.jsonl}
    """
    if bool(file) == bool(config):
        raise InputError("Give one audit: evalray audit FILE.yaml, or evalray audit example:quick.")

    from evalray.auditing.plan import read_plan
    from evalray.report.audit import print_scorecard

    plan = read_plan(str(file or config), given(flags))
    if dry_run:
        return _print_preview(plan, as_json)
    done = _conduct_and_print(plan, as_json)
    if as_json:
        print_json(done.summary)
    else:
        print_scorecard(done)
        _name_report(done)
    return done.enforce()


def _print_preview(plan: AuditPlan, as_json: bool) -> None:
    from evalray.auditing.running import preview

    previews = preview(plan)
    if as_json:
        print_json(list(map(asdict, previews)))
    else:
        click.echo(printable("\n\n".join(map(str, previews))))


def _conduct_and_print(plan: AuditPlan, quietly: bool) -> Audit:
    """Print each run's summary as it ends, and then copying against utility."""
    from evalray.auditing.running import conduct
    from evalray.report.terminal import print_summary, print_tradeoff
    from evalray.report.tradeoff import find_tradeoff

    done = conduct(plan, on_run=None if quietly else print_summary)
    if not quietly and (tradeoff := find_tradeoff(done.runs)):
        print_tradeoff(tradeoff)
    return done


def _name_report(done: Audit) -> None:
    from evalray.report.tables import Screen

    if done.path:
        Screen().line(f"Report: {done.path / 'report.html'}")
    elif len(done.runs) > 1:
        Screen().line(f"For one page: evalray report {' '.join(str(r.path) for r in done.runs)}")


def run_together(suites: Mapping[str, RunSettings], as_json: bool) -> None:
    """Run the suites as an audit that has no file."""
    from evalray.auditing.plan import plan_together

    plan = plan_together(suites)
    if plan.parts[0].settings.dry_run:
        return _print_preview(plan, as_json)
    done = _conduct_and_print(plan, as_json)
    if as_json:
        print_json([run.summary for run in done.runs])
    else:
        _name_report(done)
    return done.enforce()
