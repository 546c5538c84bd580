"""A run, as Python sees it."""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from evalray.data.s3 import StoreError
from evalray.errors import EvalrayError, InputError
from evalray.report.gates import GateResult, check_gates, enforce, parse_gates
from evalray.runs import RunFolder
from evalray.runs.location import find_run
from evalray.runs.places import AnyPath
from evalray.suites import find_suite

if TYPE_CHECKING:
    from evalray.report.html.entries import RunEntry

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
        from evalray.report.html.entries import RunEntry

        return RunEntry(self)

    def samples(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Every saved sample once, in input order."""
        return self.analysis.join(self.folder.shards(columns))

    def _repr_html_(self) -> str:
        from evalray.report.html import summary_html

        return summary_html(self)

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.manifest.suite}, {self.manifest.status}>"
