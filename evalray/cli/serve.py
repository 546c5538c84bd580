"""`evalray serve`."""

import inspect
from pathlib import Path
from typing import Any

import click

from evalray.cli.options import config_option, given, options_for, read_config
from evalray.errors import InputError
from evalray.serve.settings import BATCH_ONLY, CommandSettings

_FIRST = ("model", "protect", "blocklist", "method", "backend", "base_url", "host", "port")


def _serve(config: Path | None, **flags: Any) -> None:
    # Click's own message would quote it, and it may be a URL with a password.
    if click.get_current_context().args:
        raise InputError(
            "Each value needs its flag, as in -m MODEL --protect CORPUS --blocklist URL."
        )
    settings = CommandSettings.parse({**(read_config(config) if config else {}), **given(flags)})
    from evalray.serve.launch import run_server

    def announce(url: str) -> None:
        click.echo(f"Serving {', '.join(settings.method)} at {url}")
        click.echo(f"Playground: {url}/   OpenAI base URL: {url}/v1   Ctrl-C stops it.")

    run_server(settings, announce)


def _options() -> list[click.Parameter]:
    options = {option.name: option for option in options_for(CommandSettings)}
    names = dict.fromkeys([*_FIRST, *options])
    return [*(options[name] for name in names if name not in BATCH_ONLY), config_option()]


serve = click.Command(
    "serve",
    callback=_serve,
    params=_options(),
    help=inspect.getdoc(CommandSettings),
    context_settings={"allow_extra_args": True},
)
