"""Several suites from one suite's command: an audit without a file."""

import json
from collections.abc import Mapping

import click

from evalray.cli.audit import conduct_and_print, name_report, print_preview
from evalray.settings import RunSettings


def run_together(suites: Mapping[str, RunSettings], as_json: bool) -> None:
    from evalray.auditing.plan import plan_together

    plan = plan_together(suites)
    if plan.parts[0].settings.dry_run:
        return print_preview(plan, as_json)
    done = conduct_and_print(plan, as_json)
    if as_json:
        click.echo(json.dumps([run.summary for run in done.runs], indent=2))
    else:
        name_report(done)
    return done.enforce()
