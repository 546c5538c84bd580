"""What was released keeps working.

names.txt has each module's public names and their parameters: `=` marks an optional one, and `...`
a class that inherits others. flags.txt has each command's flags: `=` marks one that takes a value.
"""

import inspect
from functools import reduce
from importlib import import_module
from pathlib import Path

import click
import pytest

from evalray.cli import cli

HERE = Path(__file__).parent


def released_names():
    modules = {}
    for line in (HERE / "names.txt").read_text().splitlines():
        if line.startswith(" "):
            modules[next(reversed(modules))].append(line.strip())
        else:
            modules[line] = []
    return modules


NAMES = released_names()
FLAGS = dict(line.split(":") for line in (HERE / "flags.txt").read_text().splitlines())


def check_call(found, parameters):
    """Every old call, by position or by keyword, must give each value to the same parameter."""
    signature = inspect.signature(found)
    bind = signature.bind_partial if "..." in parameters else signature.bind
    names = [one.rstrip("=") for one in parameters if one not in ("*", "...")]
    by_position = names[: parameters.index("*")] if "*" in parameters else names
    by_keyword = {name: name for name in names if name not in by_position}
    assert bind(*by_position, **by_keyword).arguments == {name: name for name in names}
    bind(**{name: name for name in names if name in parameters})
    for name in set(names) - set(parameters):
        assert signature.parameters[name].default is not inspect.Parameter.empty, name


@pytest.mark.parametrize(
    "module",
    [pytest.param(name, marks=[pytest.mark.vllm] * (".vllm_backend." in name)) for name in NAMES],
)
def test_names_import_and_take_their_arguments(module):
    home, broken = import_module(module), []
    for line in NAMES[module]:
        name, is_called, parameters = line.removesuffix(")").partition("(")
        try:
            found = reduce(getattr, name.split("."), home)
            if is_called:
                check_call(found, parameters.replace(",", " ").split())
        except (AssertionError, AttributeError, KeyError, TypeError) as error:
            broken.append(f"{line}: {error}")
    assert broken == []


@pytest.mark.parametrize("name", FLAGS)
def test_flags_parse(name):
    command = reduce(lambda group, word: group.commands[word], name.split(), cli)
    for flag in FLAGS[name].split():
        words = [flag.rstrip("="), *["1"] * flag.endswith("=")]
        operands = ["run"] * any(one.required for one in command.params)
        parser = command.make_parser(click.Context(command))
        values, left_over, _ = parser.parse_args([*words, *operands])
        (option,) = (one for one in command.params if words[0] in (*one.opts, *one.secondary_opts))
        assert values[option.name] in (("1", ["1"]) if words[1:] else (True, False)), flag
        assert left_over == []
