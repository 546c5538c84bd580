"""Settings in a YAML file.

PyYAML parses the file into nodes, and builds the values from them. In between, the nodes are held
to the limits, and numbers and dates are marked as text, so that they arrive as a flag's value does.
"""

import re
from collections.abc import Mapping
from functools import cache
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from evalray.data.plain_text import read_stream
from evalray.errors import InputError, describe

MOST_BYTES = 1 << 20
# Values and their characters, once every alias is written out.
MOST_EXPANDED = 1 << 22
MOST_NESTING = 100
_MOST_DIGITS = 1000
_TAG = "tag:yaml.org,2002:"
_NUMBERS = (f"{_TAG}int", f"{_TAG}float")
_TOO_DEEP = f"this is nested too deeply: the limit is {MOST_NESTING} levels."
# These settings keep YAML's types, since they are passed on to an engine or a server.
_TYPED_SETTING = re.compile("engine[-_]arg|(?:judge[-_])?extra[-_]body")
# What editors and pasting leave in a file, and PyYAML reports only as a bad token.
_STRAYS = {
    "\t": "Indent with spaces, not tabs.",
    "\xa0": "It has no-break spaces: replace them with plain ones.",
    "```": "Remove the lines of backticks.",
    ":\\": "Write a Windows path without double quotes.",
}


def read_yaml(path: Path, what: str) -> Any:
    """Return the file's content, with numbers and dates as text. `what` names it in errors."""
    content = _read(path, what)
    try:
        if (root := yaml.compose(content, yaml.SafeLoader)) is None:
            return None
        _check_limits(root, 1, {})
        return _Constructor().construct_document(_as_written(root))
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    except RecursionError:
        raise InputError(f"{path}: {_TOO_DEEP}") from None
    except yaml.YAMLError as error:
        # Without the quoted lines, which are indented further and may hold a password.
        lines = (line for line in str(error).splitlines() if not line.startswith("    "))
        problem = " ".join(" ".join(lines).replace('in "<unicode string>",', "at").split())
        problem = f"{problem.rstrip(':')}."
        advice = "".join(f" {fix}" for stray, fix in _STRAYS.items() if stray in content)
        raise InputError(f"{what} is not valid YAML: {problem}{advice}") from None
    # From an escape beyond Unicode, as in "C:\Uffffffff".
    except (ValueError, OverflowError) as error:
        raise InputError(f"{what} is not valid YAML ({describe(error)}).") from None


def read_flags(path: Path, what: str) -> dict[str, Any]:
    """Return one command's settings from a YAML file, by the flags' names."""
    return flag_names(read_yaml(path, what), what)


def flag_names(section: Any, where: str) -> dict[str, Any]:
    """Return a section's settings, with `top-k` and `--top-k` both spelt `top_k`."""
    if section is not None and not isinstance(section, Mapping):
        raise InputError(f"{where} must hold settings as lines of `key: value`.")
    values: dict[str, Any] = {}
    for key, value in (section or {}).items():
        if (name := str(key).lstrip("-").replace("-", "_")) in values:
            raise InputError(f"{where}: '{key}' is set twice. Keep one.")
        values[name] = value
    return values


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


def _check_limits(node: yaml.Node, depth: int, sizes: dict[tuple[yaml.Node, int], int]) -> int:
    """Return the node's size with its aliases written out. A few lines can stand for billions."""
    if depth > MOST_NESTING:
        raise _at(node, _TOO_DEEP)
    if isinstance(node, yaml.ScalarNode):
        # Reading a long number takes quadratic time, and Python refuses to print it.
        if node.tag in _NUMBERS and len(node.value) > _MOST_DIGITS:
            raise _at(node, f"a number has over {_MOST_DIGITS:,} digits. Put text in quotes.")
        return 1 + len(node.value)
    if (node, depth) not in sizes:
        is_mapping = isinstance(node, yaml.MappingNode)
        if is_mapping:
            _check_keys(node)
        children = chain.from_iterable(node.value) if is_mapping else node.value
        sizes[node, depth] = 1 + sum(_check_limits(one, depth + 1, sizes) for one in children)
    if sizes[node, depth] > MOST_EXPANDED:
        raise _at(node, f"aliases make this longer than {MOST_EXPANDED:,} characters.")
    return sizes[node, depth]


def _check_keys(mapping: yaml.Node) -> None:
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
            if key.value in seen:
                advice = "Keep one; several values go in a list."
                raise _at(key, f"'{key.value}' is set twice. {advice}")
            seen.add(key.value)


def _as_written(root: yaml.Node) -> yaml.Node:
    """Copy the nodes with numbers and dates as text: YAML would read `workers: 1:4` in base 60."""

    @cache
    def copy(node: yaml.Node, key: yaml.Node | None = None) -> yaml.Node:
        if isinstance(key, yaml.ScalarNode) and _TYPED_SETTING.fullmatch(key.value.lstrip("-")):
            return node
        tag, value = node.tag, node.value
        if isinstance(node, yaml.MappingNode):
            value = [(copy(name), copy(one, name)) for name, one in value]
        elif isinstance(node, yaml.SequenceNode):
            value = list(map(copy, value))
        # Only a key's value is ever a switch: in `label: [no, yes]` these are words.
        elif tag in (*_NUMBERS, f"{_TAG}timestamp") or (tag == f"{_TAG}bool" and key is None):
            tag = f"{_TAG}str"
        return type(node)(tag, value, node.start_mark, node.end_mark)

    return copy(root)


class _Constructor(SafeConstructor):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        # PyYAML lets these through, as for the date 2024-13-01.
        except (ValueError, LookupError, AttributeError, OverflowError, TypeError):
            kind = node.tag.removeprefix(_TAG)
            raise _at(node, f"the value is not a valid {kind}. Put text in quotes.") from None


def _at(node: yaml.Node, problem: str) -> InputError:
    return InputError(f"line {node.start_mark.line + 1}: {problem}")
