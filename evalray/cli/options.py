"""Click options made from settings fields, and the YAML file that can stand in for them."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic.fields import FieldInfo

from evalray.cli.completion import one_of, paths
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
    from evalray.config import read_flags  # --help has no need of YAML

    return given(read_flags(path, f"--config {path}"))
