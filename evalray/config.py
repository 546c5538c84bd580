"""Settings in a YAML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from evalray.errors import InputError

_MERGE = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                if key.value in seen:
                    raise InputError(
                        f"line {key.start_mark.line + 1}: '{key.value}' is set twice. "
                        "Keep one; several values go in a list."
                    )
                seen.add(key.value)
        return node


# These pass as typed, like flags: YAML would read `workers: 1:4` in base 60.
for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)


def read_yaml(path: Path, what: str) -> Any:
    """`what` names the file in errors."""
    try:
        return yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise InputError(f"Cannot read {what}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    except RecursionError:
        raise InputError(f"{what} is nested too deeply to be settings.") from None
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise InputError(f"{what} is not valid YAML: {problem}") from None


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
