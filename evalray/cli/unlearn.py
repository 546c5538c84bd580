"""`evalray unlearn`."""

import inspect
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from evalray._util.terminal import printable
from evalray.cli.options import (
    config_option,
    given,
    json_option,
    options_for,
    print_json,
    read_config,
)
from evalray.unlearning.settings import UnlearnSettings


@click.command(
    params=[*options_for(UnlearnSettings), config_option()], help=inspect.getdoc(UnlearnSettings)
)
@json_option("the folder and the losses as JSON")
def unlearn(config: Path | None, as_json: bool, **flags: Any) -> None:
    from evalray.unlearning import run
    from evalray.unlearning.run import describe_step

    saved = read_config(config) if config else {}
    trained = run.unlearn(UnlearnSettings.parse({**saved, **given(flags)}))
    if as_json:
        log = [asdict(step) for step in trained.log]
        print_json({"model": str(trained.path), "log": log})
        return
    for name, steps in (("First step", trained.log[:1]), ("Last step ", trained.log[-1:])):
        for step in steps:
            click.echo(f"{name}  {describe_step(step)}")
    click.echo(printable(f"The model is in {trained.path}"))
