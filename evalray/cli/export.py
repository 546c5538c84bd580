"""`evalray export`."""

import click

from evalray._util.terminal import first_few
from evalray.cli.options import paths
from evalray.errors import InputError


@click.command()
@click.argument("folder", metavar="RUN", shell_complete=paths)
@click.option(
    "--format",
    "layout",
    metavar="csv|jsonl|markdown|mlflow|stand-ins|works|cotaeval|...",
    help="csv and jsonl hold the samples, markdown the summary, stand-ins the names behind a "
    "redacted report, and works a row for each work. mlflow logs the settings, metrics and report. "
    "Default: from the suffix of -o.",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="Default: standard output. For cleanslate, or cotaeval with several groups, a folder. "
    "For mlflow, a tracking URI or a folder; by default MLFLOW_TRACKING_URI.",
)
@click.option("--group", help="Export only this group.")
@click.option("--redact", is_flag=True, help="With --format mlflow, log the redacted report.")
@click.option(
    "--push-to-hub", "repository", metavar="REPO", help="Upload the run as a private data set."
)
@click.option("--public", is_flag=True, help="Let everyone read it, protected text included.")
def export(
    folder: str,
    layout: str | None,
    output: str | None,
    group: str | None,
    redact: bool,
    repository: str | None,
    public: bool,
) -> None:
    """Write a run's samples or summary in another format, or upload the run."""
    if public and repository is None:
        raise InputError("--public does nothing without --push-to-hub REPO.")
    if group is not None and repository is not None:
        raise InputError("--push-to-hub uploads the whole run. Drop --group.")
    if redact and repository is not None:
        raise InputError("--push-to-hub uploads the samples, which --redact cannot hide. Drop one.")

    from evalray.report import Run
    from evalray.report.audit import holds_audit, open_audit
    from evalray.report.export import export_run
    from evalray.report.hub import push_to_hub

    if holds_audit(folder):
        runs = first_few([str(run.path) for run in open_audit(folder).runs], 8)
        raise InputError(f"'{folder}' is an audit. Export each of the runs in it: {runs}.")
    run = Run(folder)
    if repository is None or layout or output:
        export_run(run, layout, None if output == "-" else output, group=group, redact=redact)
    if repository is not None:
        push_to_hub(run, repository, public=public)
