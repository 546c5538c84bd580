"""A run, as Python sees it."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from evalray.data.s3 import StoreError
from evalray.errors import InputError
from evalray.runs import RunFolder
from evalray.runs.location import find_run
from evalray.runs.places import Place
from evalray.suites import find_suite

if TYPE_CHECKING:
    from evalray.report.html.entries import Entry


class Run:
    def __init__(self, path: str | Place) -> None:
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
    def entry(self) -> "Entry":
        """Its groups and its finding, as reports show them."""
        from evalray.report.html.entries import Entry

        return Entry(self)

    def samples(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Every saved sample once, in input order."""
        return self.analysis.join(self.folder.shards(columns))

    def _repr_html_(self) -> str:
        from evalray.report.html import summary_html

        return summary_html(self)

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.manifest.suite}, {self.manifest.status}>"
