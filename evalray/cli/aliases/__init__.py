"""The flags and config keys of the tools that the suites replace: a module for each suite."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol, cast

import click


class Aliases(Protocol):
    EPILOG: str

    def their_options(self) -> Iterable[click.Option]: ...

    def translate(
        self, command: str, flags: Mapping[str, Any], saved: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The suite's settings. `flags` win over `saved`, which are a file's."""


def aliases_of(suite: str) -> Aliases | None:
    module = f"{__name__}.{suite}"
    return cast(Aliases, import_module(module)) if find_spec(module) else None
