"""Settings in a YAML file."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from evalray.errors import InputError, describe

logger = logging.getLogger(__name__)

MOST_BYTES = 1 << 20
# Values and their characters, once every alias is written out.
MOST_EXPANDED = 1 << 22
MOST_NESTING = 100
_MOST_DIGITS = 1000
_TAG = "tag:yaml.org,2002:"


class _Bounded(yaml.SafeLoader):
    """Measures each node as it is composed: aliases let a few lines stand for billions."""

    def __init__(self, content: bytes) -> None:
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

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
                if key.value in seen:
                    raise _set_twice(key)
                seen.add(key.value)
        return node


# These pass as typed, like flags: YAML would read `workers: 1:4` in base 60.
for _kind in ("int", "float", "timestamp"):
    _AsTyped.add_constructor(f"{_TAG}{_kind}", _AsTyped.construct_text)


def read_yaml(path: Path, what: str) -> Any:
    """Numbers and dates stay text at every level. `what` names the file in errors."""
    content = _read(path, what)
    with _explained(path, what):
        return yaml.load(content, _AsTyped)


def read_flags(path: Path, what: str) -> dict[str, Any]:
    """One command's settings, by the flags' names.

    Only the top level's numbers stay text: those below enter the fingerprints of runs as numbers.
    """
    raw = _read(path, what)
    with _explained(path, what):
        loader = _Bounded(raw)
        if (tree := loader.get_single_node()) is None:
            return {}
        pairs = list(tree.value)  # constructing rewrites them
        content = loader.construct_document(tree)
    if not isinstance(content, dict) or not all(isinstance(key.value, str) for key, _ in pairs):
        raise InputError(f"{what} must hold settings as lines of `key: value`.")
    values: dict[str, Any] = {}
    for key, node in pairs:
        if (name := _flag_name(key.value)) in values:
            raise InputError(f"{path}, {_set_twice(key)}")
        if key.value not in content:
            logger.warning("%s, %s", path, _at(key, f"passing over '{key.value}': no setting."))
        value = content.get(key.value)
        values[name] = node.value if type(value) in (int, float) else value
    return values


def flag_names(section: Any, where: str) -> dict[str, Any]:
    """Keys are the flags' names, with hyphens or underscores."""
    if section is not None and not isinstance(section, Mapping):
        raise InputError(f"{where} must hold settings as lines of `key: value`.")
    values: dict[str, Any] = {}
    for key, value in (section or {}).items():
        if (name := _flag_name(key)) in values:
            raise InputError(f"{where}: '{key}' is set twice. Keep one.")
        values[name] = value
    return values


def _flag_name(key: object) -> str:
    return str(key).lstrip("-").replace("-", "_")


def _read(path: Path, what: str) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {what}: {error.strerror}.") from None
    if len(content) > MOST_BYTES:
        raise InputError(
            f"{what} is over {MOST_BYTES >> 20} MiB, too large for settings. Data goes to --data."
        )
    return content


@contextmanager
def _explained(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise InputError(f"{what} is not valid YAML: {problem}") from None
    # From an escape beyond Unicode, as in "C:\Uffffffff".
    except (ValueError, OverflowError) as error:
        raise InputError(f"{what} is not valid YAML ({describe(error)}).") from None


def _at(place: Any, problem: str) -> InputError:
    return InputError(f"line {place.start_mark.line + 1}: {problem}")


def _set_twice(key: yaml.Node) -> InputError:
    return _at(key, f"'{key.value}' is set twice. Keep one; several values go in a list.")
