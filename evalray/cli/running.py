"""Running a suite for the command line, and printing what came of it."""

import json
from dataclasses import asdict

import click

from evalray.settings import RunSettings
from evalray.terminal import printable


def run_and_print(settings: RunSettings, as_json: bool) -> None:
    from evalray import api
    from evalray.report.terminal import print_summary

    if settings.dry_run:
        preview = api.preview(settings)
        click.echo(json.dumps(asdict(preview), indent=2) if as_json else printable(str(preview)))
        return
    run = api.compute(settings)
    if as_json:
        click.echo(json.dumps(run.summary, indent=2))
    else:
        print_summary(run)
    api.judge(run, settings)
