"""The options that commands share, their completion in a shell, and the file of `--config`."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click
from click.shell_completion import CompletionItem, get_completion_class
from pydantic.fields import FieldInfo

from evalray._util.junit import write_to
from evalray.settings import Flag, RunSettings, Settings, SourceSettings, flag_of

_METAVARS: dict[Any, str] = {int: "N", float: "NUMBER"}

Command = TypeVar("Command", bound=Callable[..., Any])
Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]


def json_option(what: str = "the result as JSON") -> Callable[[Command], Command]:
    return click.option("--json", "as_json", is_flag=True, help=f"Print {what}.")


def junit_option() -> Callable[[Command], Command]:
    """For a command whose gates are not among a run's settings."""
    return click.option(
        "--junit",
        metavar="FILE",
        help=RunSettings.model_fields["junit"].description,
        shell_complete=paths,
        expose_value=False,
        callback=lambda _, __, file: write_to(file),
    )


def print_json(content: object) -> None:
    click.echo(json.dumps(content, indent=2))


def paths(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def _one_of(choices: Sequence[str]) -> Completer:
    return lambda _, __, typed: [CompletionItem(one) for one in choices if one.startswith(typed)]


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes Tab complete commands, flags and values.

    \b
    bash: evalray completion bash >> ~/.bashrc
    zsh:  evalray completion zsh >> ~/.zshrc
    fish: evalray completion fish > ~/.config/fish/completions/evalray.fish
    """
    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(context.find_root().command, {}, "evalray", "_EVALRAY_COMPLETE").source())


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
    choices = list(map(str, get_args(field.annotation))) if origin is Literal else []
    metavar = "|".join(choices) or flag.metavar or _METAVARS.get(field.annotation)
    repeats = origin in (tuple, list, dict)
    default = None if field.is_required() else field.default
    if default not in (None, (), [], {}) and not field.default_factory:
        text += f"  [default: {', '.join(map(str, default)) if repeats else default}]"
    text += "  [repeats]" if repeats else ""
    offers = _one_of(choices) if choices else paths
    return click.Option(names, metavar=metavar, multiple=repeats, help=text, shell_complete=offers)


def config_option() -> click.Option:
    text = "A file of settings, with the flags' names as keys. Flags win over it."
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
    from evalray.data.config import read_flags  # --help has no need of YAML

    return given(read_flags(path, f"--config {path}"))
