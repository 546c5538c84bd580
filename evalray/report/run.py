"""A run, as Python sees it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import pandas as pd

from evalray.data.filesystem import AnyPath, StoreError, as_place
from evalray.errors import EvalrayError, InputError
from evalray.report.gates import GateResult, check_gates, enforce, parse_gates
from evalray.runs import RunFolder, writer
from evalray.runs.location import find_run
from evalray.suites import find_suite

if TYPE_CHECKING:
    from evalray.report.entries import RunEntry

logger = logging.getLogger(__name__)


class Run:
    def __init__(self, path: str | AnyPath) -> None:
        try:
            self.path = find_run(path)
            self.folder = RunFolder(self.path)
            self.manifest = self.folder.read_manifest()
        except StoreError as error:
            raise InputError(str(error)) from None
        self.analysis = find_suite(self.manifest.suite).analysis(self.folder)

    @property
    def finished(self) -> bool:
        return self.manifest.status == "finished"

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json; for an unfinished run, of the rows saved so far."""
        return self.analysis.summary

    @property
    def notes(self) -> list[str]:
        """A stored summary may be older than what there is to say of it."""
        return list(dict.fromkeys(filter(None, [*self.summary["notes"], self.analysis.caveat])))

    @property
    def saved_samples(self) -> int:
        """Of those that the manifest plans. A suite may have added others."""
        return int(self.summary.get("planned", self.summary["rows"]))

    @cached_property
    def overspent(self) -> str | None:
        """How it exceeds its error budget, if it does. Quotes no error, as that may hold text."""
        summary, budget = self.summary, self.manifest.settings["max_errors"]
        # A share holds for each group, or one method could lose half its rows unnoticed.
        for counts in [summary, *summary["groups"], *summary.get("tasks", [])]:
            failed, rows = counts["failed"], counts["rows"]
            if failed > (budget if budget >= 1 else budget * rows) or 0 < failed == rows:
                where = f" of {counts['group']}" if "group" in counts else ""
                where += f" in {counts['task']}" if "task" in counts else ""
                return (
                    f"{failed:,} of {rows:,} samples{where} failed, more than --max-errors allows."
                )
        return None

    @cached_property
    def gates(self) -> list[GateResult]:
        """Those of its latest command, checked afresh."""
        return check_gates(parse_gates(self.manifest.settings["fail_if"]), [self])

    @property
    def failures(self) -> list[str]:
        """Why its own command failed: too many failed rows, which fails every gate, or gates."""
        if self.overspent:
            return [self.overspent]
        return [result.failure() for result in self.gates if not result.passed]

    def warn_of_failures(self) -> None:
        for failure in self.failures if self.finished else ():
            logger.warning("%s: %s", self.path, failure)

    def check_budget(self) -> None:
        if self.overspent:
            cause = self.samples(["error"])["error"].dropna().mode()[0]
            raise EvalrayError(
                f"{self.overspent} The most common cause: {cause}\n"
                "Add --retry-failed if the cause has passed, or --overwrite if you change a "
                "setting or a method to mend it. To accept the failures, add --retry-failed and "
                "raise --max-errors."
            )

    def enforce(self) -> None:
        """Raise as its own command did: EvalrayError for failed rows, or else GateError."""
        self.check_budget()
        enforce((), [self])

    @cached_property
    def entry(self) -> "RunEntry":
        """Its groups and its finding, as reports show them."""
        from evalray.report.entries import RunEntry

        return RunEntry(self)

    def samples(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Every saved sample once, in input order."""
        return self.analysis.join(self.folder.shards(columns))

    def _repr_html_(self) -> str:
        from evalray.report.html import summary_html

        return summary_html(self)

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.manifest.suite}, {self.manifest.status}>"


# Keeping a report or an export from replacing what a run needs.


def refuse_run_data(path: AnyPath, runs: Sequence[Run]) -> None:
    """Refuses the input of `runs`, and the results of any run, whether or not it is among them."""
    for folder in _keepers(path.resolve(), runs):
        raise InputError(
            f"-o {path} is where the run in '{folder}' keeps its data. Give another file."
        )


def _keepers(target: AnyPath, runs: Sequence[Run]) -> Iterator[AnyPath]:
    """Names are compared first, so that no store is asked about anything but `target`."""
    for run in runs:
        # The setting may as well be another store's URL, or a glob that is too long for a path.
        with suppress(InputError, OSError, RuntimeError):
            data = as_place(run.manifest.settings.get("data") or "")
            if data.resolve() == target and target.is_file():
                yield run.path
    above = (target, *target.parents)
    for folder in (*(run.folder for run in runs), *map(RunFolder, above[1:])):
        kept = (
            folder.manifest_path,
            folder.summary_path,
            folder.samples_path,
            folder.passages_path,
        )
        is_kept = any(one.resolve() in above for one in (*kept, folder.path / writer.NAME))
        if is_kept and folder.manifest_path.is_file() and folder.samples_path.is_dir():
            yield folder.path


# Short names that tell runs, or models, apart.


def label_runs(runs: Sequence[Run]) -> list[str]:
    """One run needs no label."""
    paths = [PurePath(*run.path.resolve().parts) for run in runs]
    for run, path in zip(runs, paths, strict=True):
        if paths.count(path) > 1:
            raise InputError(f"The run '{run.path}' is given twice. Give each once.")
    return shortest_ends(paths) if len(runs) > 1 else [""]


def shortest_ends(paths: Sequence[PurePath]) -> list[str]:
    """The shortest ends of the paths that are as distinct as the paths are."""
    length = 1
    while len({path.parts[-length:] for path in paths}) < len(set(paths)):
        length += 1
    return [PurePath(*path.parts[-length:]).as_posix() for path in paths]
