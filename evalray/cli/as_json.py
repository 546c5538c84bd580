"""--json: the flag, and what it prints."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def json_option(what: str = "the result as JSON") -> Callable[[Command], Command]:
    return click.option("--json", "as_json", is_flag=True, help=f"Print {what}.")


def print_json(content: object) -> None:
    click.echo(json.dumps(content, indent=2))
