"""What every translation of another tool's flags needs."""

from collections.abc import Mapping
from typing import Any

from evalray.errors import InputError
from evalray.settings import flag_of

Values = dict[str, Any]


def split_flags(flags: Mapping[str, Any], prefix: str) -> tuple[Values, Values]:
    """Ours, and without their prefix the other tool's."""
    ours = {name: value for name, value in flags.items() if not name.startswith(prefix)}
    theirs = {name.removeprefix(prefix): flags[name] for name in flags if name not in ours}
    return ours, theirs


def set_once(values: Values, setting: str, value: Any, their_flag: str) -> None:
    if values.setdefault(setting, value) != value:
        raise InputError(f"{their_flag} and {flag_of(setting)} set the same thing. Keep one.")
