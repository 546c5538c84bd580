"""A run's summary as a table in the terminal."""

from evalray.report.run import Run


def print_summary(run: Run) -> None:
    for metric in run.summary["metrics"]:
        if metric["name"] in run.analysis.headline:
            print(metric)
