"""Running a suite for the command line, and printing what came of it."""

import json

import click

from evalray.settings import RunSettings


def run_and_print(settings: RunSettings, as_json: bool) -> None:
    from evalray import api
    from evalray.report.terminal import print_summary

    run = api.compute(settings)
    if as_json:
        click.echo(json.dumps(run.summary, indent=2))
    else:
        print_summary(run)
    api.judge(run, settings)
