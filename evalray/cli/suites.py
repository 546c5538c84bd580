"""A command for each suite, `evalray run` for a suite in a file, and the demo."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from evalray._util.junit import record, write_to
from evalray._util.terminal import printable
from evalray.cli.audit import run_together
from evalray.cli.compat import compat_for
from evalray.cli.compat.cleanslate import DATASET, EVAL
from evalray.cli.options import config_option, given, options_for, paths, print_json, read_config
from evalray.errors import InputError
from evalray.settings import RunSettings
from evalray.suites import SUITES, SuiteClasses

DEMO = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": "example:news",
    # Through its chat template, a model this small recites the hint instead of continuing it.
    "prompt_style": "plain",
    "method": [
        *("none", "system-prompt:name=bing", "memfree:n=6", "memfree:n=6,unit=token"),
        *("top-k:std=3", "rcad:alpha=3"),
    ],
}


def run_and_print(settings: RunSettings, as_json: bool) -> None:
    from evalray import api
    from evalray.report.cases import cases_of_runs
    from evalray.report.terminal import print_summary

    if settings.dry_run:
        preview = api.preview(settings)
        return print_json(asdict(preview)) if as_json else click.echo(printable(str(preview)))
    run = api.compute(settings)
    record(cases_of_runs([run]))
    if as_json:
        print_json(run.summary)
    else:
        print_summary(run)
    return run.enforce()


def suite_command(name: str) -> click.Command:
    try:
        return _command(name, SUITES[name])
    except InputError as error:
        return _broken_command(name, error)


def _broken_command(name: str, error: InputError) -> click.Command:
    """Another package's suite that does not load must not stop `evalray --help`."""

    def refuse() -> None:
        raise error

    anything = {"ignore_unknown_options": True, "allow_extra_args": True}
    return click.Command(name, anything, refuse, help=str(error))


def eval_command() -> click.Command:
    text = f"CleanSlate's name for memorization.\n\nWithout -d it reads {DATASET}."
    return _command(EVAL, SUITES["memorization"], text=text)


def demo_command() -> click.Command:
    text = (
        "Compare takedown methods on the bundled articles, with a small model.\n\n"
        "Takes a few minutes on two cores. Every option of `evalray takedown` works here."
    )
    return _command("demo", SUITES["takedown"], DEMO, text)


@click.command(
    context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True},
    options_metavar="",
)
@click.argument("suite", shell_complete=paths)
@click.argument("arguments", nargs=-1, metavar="[OPTIONS]", type=click.UNPROCESSED)
@click.pass_context
def run(context: click.Context, suite: str, arguments: tuple[str, ...]) -> None:
    """Run a suite of your own, named as file.py:Class or module:Class.

    It takes the options of every run and model, and a flag for each of its own settings.
    `evalray run SUITE --help` lists them.
    """
    if suite.startswith("-"):
        raise InputError("Name the suite first, as in evalray run surprise.py:Surprise -m MODEL.")
    command = _command(suite, *SUITES.find(suite))
    with command.make_context(f"run {suite}", list(arguments), context.parent) as own:
        command.invoke(own)


def _command(
    name: str, suite: SuiteClasses, preset: Mapping[str, Any] = {}, text: str | None = None
) -> click.Command:
    """Flags win over the file that --config names, and that over `preset`."""
    compat = compat_for(suite.name)

    def invoke(data_argument: str | None, config: Path | None, as_json: bool, **flags: Any) -> None:
        flags = given(flags)
        write_to(flags.get("junit"))
        if data_argument and flags.setdefault("data", data_argument) != data_argument:
            raise InputError(
                f"Unexpected argument '{data_argument}'. Give the data once, and quote a glob."
            )
        saved = read_config(config) if config else {}
        write_to(saved.get("junit"))
        if saved.pop("suite", name) not in (name, suite.name):
            raise InputError(f"--config {config} is for another suite than {suite.name}.")
        saved = {**preset, **saved}
        if not compat:
            return run_and_print(suite.settings.parse(saved | flags), as_json)
        runs = compat.runs(name if name == EVAL else suite.name, flags, saved)
        every = {one: SUITES[one].settings.parse(values) for one, values in runs.items()}
        if len(every) > 1:
            return run_together(every, as_json)
        return run_and_print(every.popitem()[1], as_json)

    params: list[click.Parameter] = [
        click.Argument(["data_argument"], required=False, metavar="[DATA]", shell_complete=paths),
        *options_for(suite.settings),
        config_option(),
        click.Option(["as_json", "--json"], is_flag=True, help="Print the summary as JSON."),
        *(compat.options if compat else ()),
    ]
    # Not `getdoc`, which would show a base class's docstring for a suite that has none.
    text = text or inspect.cleandoc(suite.settings.__doc__ or "")
    epilog = compat.epilog if compat else None
    return click.Command(name, callback=invoke, params=params, help=text, epilog=epilog)
