"""Click options made from settings fields, and the YAML file that can stand in for them."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from evalray.cli.completion import one_of, paths
from evalray.errors import InputError
from evalray.settings import Flag, Settings, SourceSettings, flag_of


def options_for(settings: type[Settings]) -> list[click.Option]:
    """Values pass as text, and only when given: checking and defaults are the settings' job."""
    fields = sorted(settings.model_fields.items(), key=lambda item: not item[1].is_required())
    return [_option(name, field) for name, field in fields]


def _option(name: str, field: FieldInfo) -> click.Option:
    flag = next((item for item in field.metadata if isinstance(item, Flag)), Flag())
    names = [name, flag_of(name), *flag.aliases]
    text = field.description or ""
    if field.annotation is bool:
        if not name.startswith("no_"):
            names[1] += "/" + flag_of(f"no_{name}")
        return click.Option(names, is_flag=True, default=None, help=text)
    origin = get_origin(field.annotation)
    metavar = "|".join(get_args(field.annotation)) if origin is Literal else flag.metavar
    repeats = origin in (tuple, dict)
    default = None if field.is_required() else field.default
    if default not in (None, (), {}) and not field.default_factory:
        text += f"  [default: {', '.join(default) if repeats else default}]"
    text += "  [repeats]" if repeats else ""
    offers = one_of(get_args(field.annotation)) if origin is Literal else paths
    return click.Option(names, metavar=metavar, multiple=repeats, help=text, shell_complete=offers)


def config_option() -> click.Option:
    text = "Settings, under the flags' names. Flags win."
    return click.Option(
        ["--config"], type=Path, metavar="FILE.yaml", help=text, shell_complete=paths
    )


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in (None, ())}


def source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that name data, and passes them as `source`: None without --data."""

    @functools.wraps(command)
    def with_source(**values: Any) -> None:
        own = given({name: values.pop(name) for name in SourceSettings.model_fields})
        command(source=SourceSettings.parse(own).source if own else None, **values)

    declared = getattr(command, "__click_params__", [])
    with_source.__click_params__ = [*declared, *reversed(options_for(SourceSettings))]  # type: ignore[attr-defined]
    return with_source


def read_config(path: Path) -> dict[str, Any]:
    """Keys are the flags' names, with hyphens or underscores."""
    import yaml

    try:
        raw = path.read_bytes()
        content, tree = yaml.safe_load(raw), yaml.compose(raw, yaml.BaseLoader)
    except OSError as error:
        raise InputError(f"Cannot read --config {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        problem = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise InputError(f"--config {path} is not valid YAML: {problem}") from None
    if tree is None:
        return {}
    if not isinstance(content, dict):
        raise InputError(f"--config {path} must hold settings as lines of `key: value`.")
    values: dict[str, Any] = {}
    for key, node in tree.value:
        name = str(key.value).lstrip("-").replace("-", "_")
        if name in values:
            raise InputError(
                f"{path}, line {key.start_mark.line + 1}: '{key.value}' is set twice. "
                "Keep one; several values go in a list."
            )
        value = content.get(key.value)
        # Numbers pass as typed, like flags: YAML would read `workers: 1:4` in base 60.
        values[name] = node.value if type(value) in (int, float) else value
    return given(values)
