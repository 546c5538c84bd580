"""`evalray doctor`."""

import sys
from dataclasses import asdict

import click

from evalray.cli.as_json import json_option, print_json
from evalray.terminal import printable

_COLOURS = {"ok": "green", "absent": "yellow", "problem": "red"}


@click.command()
@click.option(
    "--address", metavar="HOST:PORT", help="A Ray cluster to look at, if not RAY_ADDRESS."
)
@json_option("the checks as JSON")
def doctor(address: str | None, as_json: bool) -> None:
    """Say what is installed and in sight, and what to do about a gap.

    Exits with 1 if something would stop a run. What is merely absent is optional.
    """
    from evalray.doctor import examine

    checks = list(examine(address))
    if as_json:
        print_json(list(map(asdict, checks)))
    else:
        width = max(len(check.topic) for check in checks)
        for check in checks:
            state = click.style(f"{check.state:7}", fg=_COLOURS[check.state])
            click.echo(f"{state}  {check.topic:{width}}  {printable(check.found)}")
            if check.advice:
                click.echo(f"{'':{width + 11}}{check.advice}")
    if any(check.state == "problem" for check in checks):
        sys.exit(1)
