"""The options that several blocklist commands share."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from evalray.cli.completion import paths

if TYPE_CHECKING:
    from evalray.blocklist import Tokenizing

Command = Callable[..., None]
_RECORDED = "Whose tokenizer to use. Default: the one that the blocklist records."


def file_arguments(metavar: str) -> Callable[[Command], Command]:
    """Passes `arguments` and `file`, for `split` or `only_file`."""
    argument = click.argument("arguments", nargs=-1, metavar=metavar, shell_complete=paths)
    option = click.option("--blocklist", "file", help="The blocklist, in place of FILE.")
    return lambda command: argument(option(command))


@dataclass(frozen=True)
class TokenizerChoice:
    model: str | None
    revision: str | None
    trust_remote_code: bool

    def load(self, model: str) -> Tokenizing:
        """Either the model that was named, or the one that the blocklist records."""
        from evalray.models.tokenizer import load_tokenizer

        # The name is recorded, and must mean the same from another working folder.
        if os.path.isdir(model):  # noqa: PTH112
            model = str(Path(model).resolve())
        return load_tokenizer(model, self.revision, self.trust_remote_code)


def tokenizer_options(model_help: str = _RECORDED) -> Callable[[Command], Command]:
    """Passes them as `choice`."""

    def decorate(command: Command) -> Command:
        @click.option("-m", "--model", help=model_help)
        @click.option("--revision", help="The model's branch, tag or commit.")
        @click.option(
            "--trust-remote-code",
            is_flag=True,
            help="Run tokenizer code that comes with the model.",
        )
        @functools.wraps(command)
        def with_choice(
            model: str | None, revision: str | None, trust_remote_code: bool, **values: Any
        ) -> None:
            command(choice=TokenizerChoice(model, revision, trust_remote_code), **values)

        return with_choice

    return decorate
