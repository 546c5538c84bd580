"""Several suites from one suite's command: an audit without a file."""

from collections.abc import Mapping

from evalray.cli.as_json import print_json
from evalray.cli.audit import conduct_and_print, name_report, print_preview
from evalray.settings import RunSettings


def run_together(suites: Mapping[str, RunSettings], as_json: bool) -> None:
    from evalray.auditing.plan import plan_together

    plan = plan_together(suites)
    if plan.parts[0].settings.dry_run:
        return print_preview(plan, as_json)
    done = conduct_and_print(plan, as_json)
    if as_json:
        print_json([run.summary for run in done.runs])
    else:
        name_report(done)
    return done.enforce()
