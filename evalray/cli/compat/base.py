"""What every translation of another tool's flags looks like."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import click

from evalray.errors import InputError
from evalray.settings import flag_of

Values = dict[str, Any]
# By suite, the settings of a run.
Runs = dict[str, Values]

# Keeps another tool's `--no_context` apart from our `--no-context`.
_PREFIX = "theirs_"


@dataclass(frozen=True)
class Compat:
    """Lets one of our commands take another tool's command line.

    Args:
        epilog: The end of the command's --help.
        options: The other tool's flags, made by `option` and `switch`.
        translate: Takes the command's name, the values of our flags, those of the other tool's and
            those of the file that --config names. Flags win over the file.
    """

    epilog: str
    options: Sequence[click.Option]
    translate: Callable[[str, Values, Values, Values], Runs]

    def runs(self, command: str, flags: Mapping[str, Any], saved: Mapping[str, Any]) -> Runs:
        ours = {name: value for name, value in flags.items() if not name.startswith(_PREFIX)}
        theirs = {name.removeprefix(_PREFIX): flags[name] for name in flags if name not in ours}
        return self.translate(command, ours, theirs, dict(saved))


def option(name: str, *spellings: str, multiple: bool = False) -> click.Option:
    """A hidden flag with a value. Without `spellings`, it is `name` with hyphens."""
    names = [_PREFIX + name, *dict.fromkeys(spellings or [flag_of(name)])]
    return click.Option(names, multiple=multiple, hidden=True)


def switch(name: str, *spellings: str) -> click.Option:
    """A hidden flag without a value."""
    names = [_PREFIX + name, *(spellings or [flag_of(name)])]
    return click.Option(names, is_flag=True, default=None, hidden=True)


def set_once(values: Values, setting: str, value: Any, their_flag: str) -> None:
    if values.setdefault(setting, value) != value:
        raise InputError(f"{their_flag} and {flag_of(setting)} set the same thing. Keep one.")
