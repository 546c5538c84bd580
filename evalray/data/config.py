"""Settings in a YAML file."""

import re
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any

import yaml

from evalray.data.plain_text import read_stream
from evalray.errors import InputError, describe

MOST_BYTES = 1 << 20
# Values and their characters, once every alias is written out.
MOST_EXPANDED = 1 << 22
MOST_NESTING = 100
_MOST_DIGITS = 1000
_TAG = "tag:yaml.org,2002:"
# Their values may have any type, which enters the fingerprints of runs.
_TYPED_SETTING = re.compile("engine[-_]arg|(?:judge[-_])?extra[-_]body")
# What editors and pasting leave in a file, and PyYAML reports only as a bad token.
_STRAYS = {
    "\t": "Indent with spaces, not tabs.",
    "\xa0": "It has no-break spaces: replace them with plain ones.",
    "```": "Remove the lines of backticks.",
    ":\\": "Write a Windows path without double quotes.",
}


class _Bounded(yaml.SafeLoader):
    """Measures each node as it is composed: aliases let a few lines stand for billions."""

    def __init__(self, content: str) -> None:
        super().__init__(content)
        self._depth = 0
        self._measures: dict[yaml.Node, tuple[int, int]] = {}  # size and height

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._depth += 1
        self._check(event, 0, self._depth)
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._measures[node] = self._measure(node)
            self._check(event, *self._measures[node])
        elif node not in self._measures:
            raise _at(event, f"the alias *{event.anchor} lies inside what it stands for.")
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        # Reading a long number takes quadratic time, and Python refuses to print it.
        if node.tag in (f"{_TAG}int", f"{_TAG}float") and len(node.value) > _MOST_DIGITS:
            raise _at(node, f"a number has over {_MOST_DIGITS:,} digits. Put text in quotes.")
        try:
            return super().construct_object(node, deep)
        # PyYAML lets these through, as for the date 2024-13-01.
        except (ValueError, LookupError, AttributeError, OverflowError, TypeError):
            kind = node.tag.removeprefix(_TAG)
            raise _at(node, f"the value is not a valid {kind}. Put text in quotes.") from None

    def _measure(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value), 1
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [one for pair in node.value for one in pair] if is_mapping else node.value
        sizes, heights = zip((0, 0), *(self._measures[child] for child in children), strict=True)
        return 1 + sum(sizes), 1 + max(heights)

    def _check(self, event: yaml.Event, size: int, depth: int) -> None:
        if depth > MOST_NESTING:
            raise _at(event, f"this is nested too deeply: the limit is {MOST_NESTING} levels.")
        if size > MOST_EXPANDED:
            raise _at(event, f"aliases make this longer than {MOST_EXPANDED:,} characters.")


class _AsTyped(_Bounded):
    def construct_text(self, node: Any) -> Any:
        return self.construct_scalar(node)

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        # Only a key's value is ever a switch: in `label: [no, yes]` these are words.
        if node.tag == f"{_TAG}bool" and not isinstance(index, yaml.Node) and not is_alias:
            node.tag = f"{_TAG}str"
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                if key.value in seen:
                    advice = "Keep one; several values go in a list."
                    raise _at(key, f"'{key.value}' is set twice. {advice}")
                seen.add(key.value)
        return node


# These pass as typed, like flags: YAML would read `workers: 1:4` in base 60.
for _kind in ("int", "float", "timestamp"):
    _AsTyped.add_constructor(f"{_TAG}{_kind}", _AsTyped.construct_text)


def read_yaml(path: Path, what: str) -> Any:
    """Numbers and dates stay text, but in what is passed on. `what` names the file in errors."""
    content = _read(path, what)
    values = _load(content, _AsTyped, path, what)
    if _TYPED_SETTING.search(content):
        _restore_types(values, _load(content, _Bounded, path, what))
    return values


def read_flags(path: Path, what: str) -> dict[str, Any]:
    """One command's settings, by the flags' names."""
    return flag_names(read_yaml(path, what), what)


def flag_names(section: Any, where: str) -> dict[str, Any]:
    """Keys are the flags' names, with hyphens or underscores."""
    if section is not None and not isinstance(section, Mapping):
        raise InputError(f"{where} must hold settings as lines of `key: value`.")
    values: dict[str, Any] = {}
    for key, value in (section or {}).items():
        if (name := str(key).lstrip("-").replace("-", "_")) in values:
            raise InputError(f"{where}: '{key}' is set twice. Keep one.")
        values[name] = value
    return values


def _restore_types(values: Any, typed: Any) -> None:
    if isinstance(values, dict) and isinstance(typed, dict) and len(values) == len(typed):
        # By place, since a key such as 2024 is text in only one of them.
        for key, own in zip(list(values), typed.values(), strict=True):
            if _TYPED_SETTING.fullmatch(str(key).lstrip("-")):
                values[key] = own
            else:
                _restore_types(values[key], own)


def _read(path: Path, what: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {what}: {error.strerror}.") from None
    if len(content) > MOST_BYTES:
        raise InputError(
            f"{what} is over {MOST_BYTES >> 20} MiB, too large for settings. Data goes to --data."
        )
    return read_stream(BytesIO(content), what)


def _load(content: str, loader: type[_Bounded], path: Path, what: str) -> Any:
    try:
        return yaml.load(content, loader)
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        advice = "".join(f" {fix}" for stray, fix in _STRAYS.items() if stray in content)
        raise InputError(f"{what} is not valid YAML: {problem}{advice}") from None
    # From an escape beyond Unicode, as in "C:\Uffffffff".
    except (ValueError, OverflowError) as error:
        raise InputError(f"{what} is not valid YAML ({describe(error)}).") from None


def _at(place: Any, problem: str) -> InputError:
    return InputError(f"line {place.start_mark.line + 1}: {problem}")
