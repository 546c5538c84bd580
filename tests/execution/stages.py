"""Stages that load no model, so that their workers start in a moment."""

import os
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from evalray.execution.work import Work
from evalray.suites.base import Stage


@dataclass
class Metrics(Stage):
    """Adds the place where it ran as a column. Its process dies on the rows in `deadly`."""

    seconds: float = 0
    deadly: frozenset = frozenset()
    dies_loading: bool = False
    # A folder that gets a file for each row that it has computed.
    record: str = ""

    def load(self, worker):
        if self.dies_loading:
            os.kill(os.getpid(), signal.SIGKILL)
        return {}

    def __call__(self, batch):
        time.sleep(self.seconds)
        if self.deadly & set(batch["id"].to_pylist()):
            os.kill(os.getpid(), signal.SIGKILL)
        for row in batch["id"].to_pylist() if self.record else ():
            Path(self.record, str(row)).touch()
        place = os.environ.get("RAY_NODE_TYPE_NAME") or os.environ.get("NODE_NAME", "")
        return batch.append_column(type(self).__name__, pa.repeat(place, batch.num_rows))


@dataclass
class Model(Metrics):
    runs_model = True


@dataclass
class Meeting(Model):
    """Computes nothing until it has been loaded on so many nodes."""

    folder: str = ""
    nodes: int = 1

    def load(self, worker):
        import ray

        Path(self.folder, ray.get_runtime_context().get_node_id()).touch()
        return {}

    def __call__(self, batch):
        while len(list(Path(self.folder).iterdir())) < self.nodes:
            time.sleep(0.1)
        return super().__call__(batch)


@dataclass
class Ledger:
    """Work of numbered rows, and what became of them."""

    shards: int
    size: int = 1
    saved: dict = field(default_factory=dict)
    loads: int = 0

    def work(self, *stages):
        return Work(
            stages, range(self.shards), self._fetch, self._commit, float, self._loaded, _failed
        )

    @property
    def rows(self):
        return [row for shard in sorted(self.saved) for row in self.saved[shard]]

    @property
    def failed(self):
        return {row["id"]: row["error"] for row in self.rows if row.get("error")}

    def assert_each_row_once(self):
        assert [row["id"] for row in self.rows] == list(range(self.shards * self.size))

    def _fetch(self, shard):
        return pa.table({"id": range(shard * self.size, (shard + 1) * self.size)})

    def _commit(self, shard, samples):
        assert shard not in self.saved
        self.saved[shard] = samples.to_pylist()

    def _loaded(self, facts):
        self.loads += 1


def _failed(rows, error):
    return rows.append_column("error", pa.repeat(error, rows.num_rows))
