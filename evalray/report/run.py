"""`Run`: a run folder, opened for reading."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import PurePath
from typing import Any

import pandas as pd

from evalray.data.filesystem import AnyPath, StoreError, as_place
from evalray.errors import EvalrayError, InputError
from evalray.report.entries import RunEntry, metrics_of
from evalray.report.gates import GateResult, check_gates, enforce, parse_gates
from evalray.report.templates import render
from evalray.runs import RunFolder, lock
from evalray.runs.location import find_run
from evalray.suites import suite_of
from evalray.suites.analysis import COUNTS, Analysis
from evalray.suites.presentation import plain

logger = logging.getLogger(__name__)

# The passages that a run found memorized, if it looked for any.
FINDINGS_FILE = "memorized.jsonl"


class Run:
    """A run folder, finished or not. In a notebook it shows its finding and main numbers.

    `evalray.run` and `evalray.open_run` return one.

    Args:
        path: The folder that a run wrote with `-o`, or its address in a store.
        analysis: One that has read these samples already, which saves reading them again.

    Attributes:
        path: Where the run is.
        manifest: The content of manifest.json: the settings, the fingerprint and the status.
        finished: Whether every sample is saved and the summary is written.
    """

    def __init__(self, path: str | AnyPath, analysis: Analysis | None = None) -> None:
        try:
            self.path = find_run(path)
            self.folder = RunFolder(self.path)
            self.manifest = self.folder.read_manifest()
        except StoreError as error:
            raise InputError(str(error)) from None
        self.finished = self.manifest.status == "finished"
        self.analysis = analysis or suite_of(self.manifest).analysis(self.folder)
        # One that is given may have read the manifest before the run was marked as finished.
        self.analysis.manifest = self.manifest

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json. An unfinished run's covers the rows saved so far."""
        return self.analysis.summary

    @property
    def notes(self) -> list[str]:
        """What a reader must know before trusting the numbers."""
        # A stored summary may be older than the caveat.
        return list(dict.fromkeys(filter(None, [*self.summary["notes"], self.analysis.caveat])))

    @cached_property
    def overspent(self) -> str | None:
        """A sentence on how the run exceeds `--max-errors`, or None if it does not.

        It quotes no error message, since one may hold a sample's text.
        """
        summary, budget = self.summary, self.manifest.settings["max_errors"]
        # A share holds for each group, or one method could lose half its rows unnoticed.
        for counts in [summary, *summary["groups"], *summary.get("tasks", [])]:
            failed, rows = counts["failed"], counts["rows"]
            if failed > (budget if budget >= 1 else budget * rows) or 0 < failed == rows:
                named = self.entry.presentation.where(counts["group"]) if "group" in counts else []
                where = plain(named) + (f" in '{counts['task']}'" if "task" in counts else "")
                return (
                    f"{failed:,} of {rows:,} samples{where} failed, more than --max-errors allows."
                )
        return None

    @cached_property
    def gates(self) -> list[GateResult]:
        """The result of each `--fail-if` of the run's latest command, checked afresh."""
        return check_gates(parse_gates(self.manifest.settings["fail_if"]), [self])

    @property
    def failures(self) -> list[str]:
        """Why the run's command failed: too many failed rows, or else each gate that failed."""
        if self.overspent:
            return [self.overspent]
        return [result.failure() for result in self.gates if not result.passed]

    def warn_of_failures(self) -> None:
        """Log a warning for each of a finished run's `failures`."""
        for failure in self.failures if self.finished else ():
            logger.warning("%s: %s", self.path, failure)

    def check_budget(self) -> None:
        """Raise EvalrayError, with the most common cause, if too many rows failed."""
        if self.overspent:
            cause = self.samples(["error"])["error"].dropna().mode()[0]
            raise EvalrayError(
                f"{self.overspent} The most common cause: {cause}\n"
                "Add --retry-failed if the cause has passed, or --overwrite if you change a "
                "setting or a method to mend it. To accept the failures, add --retry-failed and "
                "raise --max-errors."
            )

    def enforce(self) -> None:
        """Raise as the run's command did.

        Raises:
            EvalrayError: More rows failed than `--max-errors` allows.
            GateError: A `--fail-if` gate failed.
        """
        self.check_budget()
        enforce((), [self])

    @cached_property
    def entry(self) -> RunEntry:
        """The run's groups and its finding, as reports show them."""
        return RunEntry(self.analysis)

    def samples(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Read the saved samples into memory.

        Args:
            columns: The columns to read; by default all.

        Returns:
            A frame with a row for each sample, in the input's order.
        """
        return self.analysis.join(self.folder.shards(columns))

    def _repr_html_(self) -> str:
        metrics = [m for m in metrics_of([self.entry]).values() if m.name in self.analysis.headline]
        return render("summary.html.j2", run=self, metrics=metrics, counts=COUNTS)

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.manifest.suite}, {self.manifest.status}>"


def refuse_run_data(path: AnyPath, runs: Sequence[Run]) -> None:
    """Keep `-o` from replacing the input of `runs`, or the results of any run at all."""
    for folder in _runs_that_need(path.resolve(), runs):
        raise InputError(
            f"-o {path} is where the run in '{folder}' keeps its data. Give another file."
        )


def _runs_that_need(target: AnyPath, runs: Sequence[Run]) -> Iterator[AnyPath]:
    """Names are compared first, so that no store is asked about anything but `target`."""
    for run in runs:
        # The setting may as well be another store's URL, or a glob that is too long for a path.
        with suppress(InputError, OSError, RuntimeError):
            data = as_place(run.manifest.settings.get("data") or "")
            if data.resolve() == target and target.is_file():
                yield run.path
    above = (target, *target.parents)
    for folder in (*(run.folder for run in runs), *map(RunFolder, above[1:])):
        kept = [folder.manifest_path, folder.summary_path, folder.samples_path]
        kept += [folder.path / name for name in (lock.NAME, FINDINGS_FILE)]
        is_kept = any(one.resolve() in above for one in kept)
        if is_kept and folder.manifest_path.is_file() and folder.samples_path.is_dir():
            yield folder.path


def shortest_ends(paths: Sequence[PurePath]) -> list[str]:
    """The shortest ends of the paths that are as distinct as the paths are."""
    length = 1
    while len({path.parts[-length:] for path in paths}) < len(set(paths)):
        length += 1
    return [PurePath(*path.parts[-length:]).as_posix() for path in paths]
