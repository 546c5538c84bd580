"""A suite turns rows into scored samples through stages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import pyarrow as pa

from evalray.models.settings import Device
from evalray.runs import RunFolder
from evalray.settings import RunSettings

SettingsT = TypeVar("SettingsT", bound=RunSettings)
InputRow = Mapping[str, Any]


@dataclass(frozen=True)
class Worker:
    """What a stage gets from the place where it runs."""

    device: Device
    threads: int
    # Report work in samples, or parts of one, ahead of the shard's end.
    progress: Callable[[float], None]


class Stage(ABC):
    """Made in the driver, where it must stay small, then sent to workers and loaded there."""

    # The stage that runs the model under test gets the accelerators. It is called from several
    # threads at once, one shard each, so that the model never waits between shards.
    runs_model: ClassVar[bool] = False

    @abstractmethod
    def load(self, worker: Worker) -> dict[str, str]:
        """Load once per worker. Returns facts for the manifest."""

    @abstractmethod
    def __call__(self, batch: pa.Table) -> pa.Table:
        """A row that fails keeps its place and gets an `error`. An exception stops the run."""

    def close(self) -> None:  # noqa: B027
        """Free what `load` took."""


class Suite(ABC, Generic[SettingsT]):
    """Used in this order: `rows`, `prepare`, then the rest. No weights load in any of them."""

    input_schema: pa.Schema
    # Includes `id`, `group` and `error`.
    schema: pa.Schema

    def __init__(self, settings: SettingsT) -> None:
        self.settings = settings
        # What was counted and decided while reading; kept in the manifest.
        self.input: dict[str, Any] = {}
        self.groups: list[str] = []
        self.samples_per_row = 1
        # Whether the stages add samples beyond `sample_keys`, depending on what they find.
        self.adds_samples = False
        self.model_revision: str | None = None
        # Those of another run, whose outputs this one measures; kept in the manifest.
        self.inherited_settings: dict[str, Any] = {}

    @abstractmethod
    def rows(self) -> Iterator[InputRow]:
        """The input, read once."""

    @abstractmethod
    def prepare(self) -> dict[str, Any]:
        """Finish checks and set-up. Returns the identity of whatever the settings only name."""

    @abstractmethod
    def stages(self) -> list[Stage]: ...

    def sample_keys(self, row: InputRow) -> list[tuple[str, str]]:
        """The (id, group) of each sample that the row must yield."""
        return [(row["id"], group) for group in self.groups]

    def planned(self, samples: pa.Table) -> pa.Table:
        """The samples that `sample_keys` names, without those that were added."""
        return samples

    def count_samples(self, rows: int) -> int:
        """How many samples all the rows yield."""
        return rows * self.samples_per_row

    def count_tokens(self, row: InputRow) -> tuple[int, int] | None:
        """The row's prompt tokens, and the most that it may generate, over all its samples."""
        return None

    def input_notes(self) -> list[str]:
        """What a dry run should say of the input, such as the rows that are left out."""
        return []

    def known_columns(self, row: InputRow, sample_id: str) -> InputRow:
        """What a sample holds even if its row never gets through a stage."""
        return row

    def metric_names(self) -> list[str] | None:
        """What a gate may name, where the run decides that and not the suite."""
        return None

    def conclude(self, folder: RunFolder) -> None:
        """Every shard is saved. Add to the folder what a reader of it could not work out."""

    @abstractmethod
    def rows_per_shard(self, accelerated: bool) -> int:
        """At most about a minute's work."""
