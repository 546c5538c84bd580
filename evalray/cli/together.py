"""Several suites from one command, with one report."""

import json
from collections import deque
from collections.abc import Mapping

import click

from evalray.errors import InputError
from evalray.settings import RunSettings
from evalray.suites import SUITES


def run_together(suites: Mapping[str, RunSettings], as_json: bool) -> None:
    """All share one -o, in which each gets a folder, and one set of gates."""
    from evalray import api
    from evalray.report.gates import enforce, parse_gates
    from evalray.report.html import is_report, write_report
    from evalray.report.tables import Screen
    from evalray.report.terminal import print_summary
    from evalray.report.tradeoff import find_tradeoff
    from evalray.report.tradeoff_tables import print_tradeoff
    from evalray.runs.location import resolve_output

    first = next(iter(suites.values()))
    gates = parse_gates(first.fail_if)
    output = first.output and first.output.rstrip("/")
    page = resolve_output(output) / "report.html" if output else None
    if page and (
        (page.parent / "manifest.json").exists() or (page.exists() and not is_report(page))
    ):
        raise InputError(f"-o {output} holds a run or a report.html of its own. Give another -o.")
    # A mistake in the last suite's input must not wait for the first suite's hours.
    for name in list(suites)[1:]:
        deque(SUITES[name].suite(suites[name]).rows(), maxlen=0)

    runs = []
    for name, shared in suites.items():
        settings = shared.model_copy(
            update={"output": output and f"{output}/{name}", "fail_if": ()}
        )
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
    enforce(gates, runs)
