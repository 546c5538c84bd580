"""Several suites from one command, with one report."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from evalray.errors import InputError
from evalray.settings import RunSettings
from evalray.suites import SUITES
from evalray.terminal import printable

if TYPE_CHECKING:
    from evalray.runs.places import Place


def run_together(suites: Mapping[str, RunSettings], as_json: bool) -> None:
    """All share one -o, in which each gets a folder, and one set of gates."""
    from evalray import api
    from evalray.report.gates import enforce, parse_gates
    from evalray.report.html import write_report
    from evalray.report.tables import Screen
    from evalray.report.terminal import print_summary
    from evalray.report.tradeoff import find_tradeoff
    from evalray.report.tradeoff_tables import print_tradeoff

    first = next(iter(suites.values()))
    gates, output = parse_gates(first.fail_if), first.output
    page = _page_in(output) if output else None
    apart = [
        one.model_copy(update={"output": output and f"{output.rstrip('/')}/{name}", "fail_if": ()})
        for name, one in suites.items()
    ]
    if first.dry_run:
        return _preview(apart, as_json)
    # A mistake in the last suite's input must not wait for the first suite's hours.
    for name in list(suites)[1:]:
        deque(SUITES[name].suite(suites[name]).rows(), maxlen=0)

    runs = []
    for settings in apart:
        runs.append(run := api.compute(settings))
        if not as_json:
            print_summary(run)
        api.judge(run, settings)
    tradeoff = find_tradeoff(runs)
    if page:
        write_report(runs, page, gates=gates, tradeoff=tradeoff)
    if as_json:
        click.echo(json.dumps([run.summary for run in runs], indent=2))
    elif tradeoff:
        print_tradeoff(tradeoff)
        paths = " ".join(str(run.path) for run in runs)
        Screen().line(f"Report: {page}" if page else f"For one page: evalray report {paths}")
    return enforce(gates, runs)


def _page_in(output: str) -> Place:
    from evalray.report.html import is_report
    from evalray.runs import RunFolder
    from evalray.runs.location import resolve_output

    folder = RunFolder(resolve_output(output))
    page = folder.report_path
    if folder.manifest_path.exists() or (page.exists() and not is_report(page)):
        raise InputError(f"-o {output} holds a run or a report.html of its own. Give another -o.")
    return page


def _preview(suites: Sequence[RunSettings], as_json: bool) -> None:
    from evalray import api

    previews = list(map(api.preview, suites))
    text = printable("\n\n".join(map(str, previews)))
    click.echo(json.dumps(list(map(asdict, previews)), indent=2) if as_json else text)
