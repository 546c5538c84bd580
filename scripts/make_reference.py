"""Writes docs/reference/commands.md from the commands' own options, which the settings declare."""

import inspect
import re
from pathlib import Path

import click

from evalray.cli import cli
from evalray.cli.options import options_for
from evalray.models.settings import ModelSettings
from evalray.settings import RunSettings

PAGE = Path(__file__).parent.parent / "docs/reference/commands.md"
# Other names for a command that is listed.
SAME_AS = {"demo": "takedown", "eval": "memorization"}
OPENING = """# Reference

Every command and option. `scripts/make_reference.py` writes this page from the settings.

A flag is also a key of `--config FILE.yaml` and an argument of the Python settings class:
`--batch-size` is `batch_size`. Flags win over the file.
"""


def escape(text):
    return re.sub(r"([\\|<*_\[])", r"\\\1", " ".join(text.split()))


def row(option):
    names = ", ".join(f"`{name}`" for name in option.opts)
    if not option.is_flag:
        value = option.make_metavar(click.Context(cli)).replace("|", r"\|")
        names += f" `{value}`"
    return f"| {names} | {escape(option.help or '')} |"


def table(rows):
    return ["\n".join(["| Option | Meaning |", "|---|---|", *rows])] if rows else []


def commands(group, path="evalray"):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, f"{path} {name}")
        elif not command.hidden:
            yield f"{path} {name}", command


def section(path, command, shared):
    context = click.Context(command)
    usage = " ".join([path, *command.collect_usage_pieces(context)])
    summary = inspect.cleandoc(command.help or "").partition("\n\n")[0]
    parts = [f"## {path}", f"`{usage}`", escape(summary)]
    if other := SAME_AS.get(command.name):
        return [*parts, f"It takes the options of [{other}](#evalray-{other})."]
    options = [one for one in command.params if isinstance(one, click.Option) and not one.hidden]
    rows, names = list(map(row, options)), {option.name for option in options}
    for title, own in shared.items():
        if own.keys() <= names:
            link = f"[{title.lower()}](#{title.lower().replace(' ', '-')})"
            parts.append(f"It takes the {link}.")
            rows = [one for one in rows if one not in own.values()]
    return [*parts, *table(rows)]


def page():
    shared = {
        title: {option.name: row(option) for option in options_for(settings)}
        for title, settings in (("Run options", RunSettings), ("Model options", ModelSettings))
    }
    parts = [OPENING.strip()]
    for title, rows in shared.items():
        parts += [f"## {title}", *table(list(rows.values()))]
    for path, command in commands(cli):
        parts += section(path, command, shared)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
