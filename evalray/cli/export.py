"""`evalray export`."""

import click

from evalray.cli.options import paths
from evalray.errors import InputError


@click.command()
@click.argument("folder", metavar="RUN", shell_complete=paths)
@click.option(
    "--format",
    "layout",
    metavar="csv|jsonl|markdown|works|cotaeval|cleanslate|documents",
    help="csv and jsonl hold the samples, markdown the summary, and works a row for each work. "
    "Default: from the suffix of -o.",
)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="Default: standard output. For cleanslate, or cotaeval with several groups, a folder.",
)
@click.option("--group", help="Export only this group.")
@click.option(
    "--push-to-hub", "repository", metavar="REPO", help="Upload the run as a private data set."
)
@click.option("--public", is_flag=True, help="Let everyone read it, protected text included.")
def export(
    folder: str,
    layout: str | None,
    output: str | None,
    group: str | None,
    repository: str | None,
    public: bool,
) -> None:
    """Write a run's samples or summary in another format, or upload the run."""
    if public and repository is None:
        raise InputError("--public does nothing without --push-to-hub REPO.")
    if group is not None and repository is not None:
        raise InputError("--push-to-hub uploads the whole run. Drop --group.")

    from evalray.report import Run
    from evalray.report.export import export_run
    from evalray.report.hub import push_to_hub

    run = Run(folder)
    if repository is None or layout or output:
        export_run(run, layout, None if output == "-" else output, group=group)
    if repository is not None:
        push_to_hub(run, repository, public=public)
