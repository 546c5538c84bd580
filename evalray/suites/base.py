"""A suite turns rows into scored samples through stages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import pyarrow as pa

from evalray.errors import InputError
from evalray.models.settings import Device
from evalray.runs import RunFolder
from evalray.settings import RunSettings
from evalray.suites.reuse import ReuseRule

SettingsT = TypeVar("SettingsT", bound=RunSettings)
InputRow = Mapping[str, Any]


@dataclass(frozen=True)
class Worker:
    """What a stage gets from the process that it runs in.

    Attributes:
        device: Where to put a model, "cpu" or "cuda".
        threads: How many CPU cores the stage may use.
        progress: Call it with the samples, or parts of one, that were just done.
    """

    device: Device
    threads: int
    progress: Callable[[float], None]


class Stage(ABC):
    """One step of a suite, which maps a shard's Arrow table to another.

    A stage is made in the driver and sent to each worker, so it must stay small until it is loaded.

    Attributes:
        runs_model: Whether it runs the model under test. Such a stage gets the GPUs. It is called
            from several threads at once, each with a shard, so that the model's batch stays full.
    """

    runs_model: ClassVar[bool] = False

    @abstractmethod
    def load(self, worker: Worker) -> dict[str, str]:
        """Load models and tables. Called once in each worker.

        Args:
            worker: The device and the cores to use.

        Returns:
            Facts for the run's manifest, such as the precision that was chosen.
        """

    @abstractmethod
    def __call__(self, batch: pa.Table) -> pa.Table:
        """Compute one shard. An exception ends the run.

        Args:
            batch: The suite's input rows, or what the previous stage returned.

        Returns:
            The samples, in order. One that fails keeps its place, and gets an `error`.
        """

    def close(self) -> None:  # noqa: B027
        """Free what `load` took."""


class Suite(ABC, Generic[SettingsT]):
    """Says what to measure: the input rows, and the stages that turn them into scored samples.

    A run calls `rows`, then `prepare`, then the other methods. None of them may load weights.

    Args:
        settings: The run's settings.

    Attributes:
        input_schema: The columns of what `rows` yields, which include `id`.
        schema: The columns of the last stage's samples, which include `id`, `group` and `error`.
        groups: The names of the groups, set by `prepare`. Each row yields a sample in each.
    """

    input_schema: pa.Schema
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
        # The most requests that the run makes, if the suite has counted them.
        self.most_requests: int | None = None
        # The most tokens that the samples' column `tokens` may add up to. See `count_tokens`.
        self.token_budget: int | None = None
        # How many rows stand for all in a dry run's count of tokens.
        self.rows_to_count = 256
        # Those of another run, whose outputs this one measures; kept in the manifest.
        self.inherited_settings: dict[str, Any] = {}

    @abstractmethod
    def rows(self) -> Iterator[InputRow]:
        """Read the input. It is called once, and yields mappings that fit `input_schema`."""

    @abstractmethod
    def prepare(self) -> dict[str, Any]:
        """Finish checking the settings, and set `groups`.

        Returns:
            Whatever else decides the results, such as the model's revision. A run resumes only
            while this, the settings and the rows stay the same.
        """

    @abstractmethod
    def stages(self) -> list[Stage]:
        """List the stages that each shard of rows goes through, in order."""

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

    def reuse_rule(self) -> ReuseRule:
        """What must be the same for `--reuse` to take a sample. By default the flag is refused."""
        raise InputError("this suite does not say what decides its samples")

    def metric_names(self) -> list[str] | None:
        """The metrics that a gate may name, if they depend on the settings or the data."""
        return None

    def conclude(self, folder: RunFolder) -> None:
        """Called once every shard is saved, to add files that a reader could not work out."""

    def rows_per_shard(self, accelerated: bool) -> int:
        """About how many rows a worker computes in a minute. Shards are a fraction of that.

        Args:
            accelerated: Whether the model runs on a GPU.
        """
        return 1024 if accelerated else 96
