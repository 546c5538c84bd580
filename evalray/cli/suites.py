"""One command per suite, and the demo."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from evalray._util.terminal import printable
from evalray.cli.aliases import aliases_of
from evalray.cli.aliases import memorization as cleanslate
from evalray.cli.audit import run_together
from evalray.cli.cotaeval import COMMANDS, EPILOG, their_options, translate
from evalray.cli.options import config_option, given, options_for, paths, print_json, read_config
from evalray.errors import InputError
from evalray.settings import RunSettings
from evalray.suites import SUITES

# Running a suite for the command line, and printing what came of it.


def run_and_print(settings: RunSettings, as_json: bool) -> None:
    from evalray import api
    from evalray.report.terminal import print_summary

    if settings.dry_run:
        preview = api.preview(settings)
        return print_json(asdict(preview)) if as_json else click.echo(printable(str(preview)))
    run = api.compute(settings)
    if as_json:
        print_json(run.summary)
    else:
        print_summary(run)
    return run.enforce()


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


def suite_command(name: str) -> click.Command:
    try:
        return _command(name, name, {}, inspect.getdoc(SUITES[name].settings))
    except InputError as error:
        return _broken_command(name, error)


def _broken_command(name: str, error: InputError) -> click.Command:
    """Another package's suite that does not load must not stop the other commands."""

    def refuse() -> None:
        raise error

    anything = {"ignore_unknown_options": True, "allow_extra_args": True}
    return click.Command(name, anything, refuse, help=str(error))


def eval_command() -> click.Command:
    text = f"CleanSlate's name for memorization.\n\nWithout -d it reads {cleanslate.DATASET}."
    return _command(cleanslate.ALIAS, cleanslate.COMMAND, {}, text)


def demo_command() -> click.Command:
    text = (
        "Compare takedown methods on the bundled articles, with a small model.\n\n"
        "Takes a few minutes on two cores. Every option of `evalray takedown` works here."
    )
    return _command("demo", "takedown", DEMO, text)


def _command(name: str, suite: str, preset: Mapping[str, Any], text: str | None) -> click.Command:
    aliases = aliases_of(suite)

    def invoke(data_argument: str | None, config: Path | None, as_json: bool, **flags: Any) -> None:
        flags = given(flags)
        if data_argument and flags.setdefault("data", data_argument) != data_argument:
            raise InputError(
                f"Unexpected argument '{data_argument}'. Give the data once, and quote a glob."
            )
        saved = read_config(config) if config else {}
        if saved.pop("suite", suite) != suite:
            raise InputError(f"--config {config} is for another suite than {suite}.")
        if suite in COMMANDS:
            runs = translate(suite, flags, {**preset, **saved})
        elif aliases:
            runs = {suite: aliases.translate(name, flags, saved)}
        else:
            runs = {suite: {**preset, **saved, **flags}}
        every = [SUITES[one].settings.parse(values) for one, values in runs.items()]
        if len(every) == 1:
            run_and_print(every[0], as_json)
        else:
            run_together(dict(zip(runs, every, strict=True)), as_json)

    params: list[click.Parameter] = [
        click.Argument(["data_argument"], required=False, metavar="[DATA]", shell_complete=paths),
        *options_for(SUITES[suite].settings),
        config_option(),
        click.Option(["as_json", "--json"], is_flag=True, help="Print the summary as JSON."),
    ]
    epilog = None
    if suite in COMMANDS:
        params, epilog = [*params, *their_options()], EPILOG
    elif aliases:
        params, epilog = [*params, *aliases.their_options()], aliases.EPILOG
    return click.Command(name, callback=invoke, params=params, help=text, epilog=epilog)
