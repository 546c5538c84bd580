"""Running a suite for the command line, and printing what came of it."""

from dataclasses import asdict

import click

from evalray.cli.as_json import print_json
from evalray.settings import RunSettings
from evalray.terminal import printable


def run_and_print(settings: RunSettings, as_json: bool) -> None:
    from evalray import api
    from evalray.report.terminal import print_summary

    if settings.dry_run:
        preview = api.preview(settings)
        return print_json(asdict(preview)) if as_json else click.echo(printable(str(preview)))
    run = api.compute(settings)
    if as_json:
        print_json(run.summary)
    else:
        print_summary(run)
    return run.enforce()
