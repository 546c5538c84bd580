"""What becomes of the rows that a worker dies on. Nothing here knows of Ray.

Ray restarts a dead worker and gives it the same blocks again, without end. So a worker skips the
blocks that one has died on, and a further pass computes those, one at a time. A block that kills
its worker even then is cut into parts for the next pass, until a single row has done so twice.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from evalray.errors import EvalrayError
from evalray.execution.attempts import ADVICE
from evalray.execution.plan import role_of
from evalray.execution.work import Work

logger = logging.getLogger(__name__)

_PARTS = 16
_DEATHS_TO_BLAME = 2


@dataclass(frozen=True)
class Pass:
    """One run of the pipeline. A block is known by its place among the `count`."""

    count: int
    rows: Callable[[int], pa.Table]
    deliver: Callable[[int, pa.Table], None]
    # Each worker computes one block at a time, so that a death shows which was its cause.
    one_at_a_time: bool
    # Whether an earlier pass has shown that the stages can compute some rows.
    is_proven: bool


@dataclass(frozen=True)
class _Block:
    shard: int
    # None for the whole shard.
    rows: range | None = None
    # The times that it killed a worker by itself.
    deaths: int = 0


class Recovery:
    """Runs passes until every shard is committed. `run_pass` returns its `Attempts.suspects`."""

    def __init__(self, work: Work, run_pass: Callable[[Pass], Mapping[int, int]]) -> None:
        self._work, self._run_pass = work, run_pass
        # For a shard that was cut, the samples of each of its parts that has ended.
        self._parts: defaultdict[int, dict[range, pa.Table]] = defaultdict(dict)
        self._is_proven = work.is_resumed

    def run(self) -> None:
        blocks = self._compute([_Block(shard) for shard in self._work.shards], one_at_a_time=False)
        while blocks:
            blocks = self._compute(blocks, one_at_a_time=True)

    def _compute(self, blocks: Sequence[_Block], one_at_a_time: bool) -> list[_Block]:
        """Returns the blocks for the next pass."""
        missing = dict(enumerate(blocks))

        def rows(at: int) -> pa.Table:
            return self._rows(blocks[at])

        def deliver(at: int, samples: pa.Table) -> None:
            if at in missing:
                self._is_proven = True
                self._finish(missing.pop(at), samples)

        suspects = self._run_pass(Pass(len(blocks), rows, deliver, one_at_a_time, self._is_proven))
        if lost := sorted(missing.keys() - suspects.keys()):
            raise EvalrayError(
                f"Shard {blocks[lost[0]].shard} came back without rows. Run the command again."
            )
        if not one_at_a_time:
            return list(missing.values())
        return [part for at, block in missing.items() for part in self._cut(block, suspects[at])]

    def _cut(self, block: _Block, stage: int) -> list[_Block]:
        table = self._rows(block)
        rows = block.rows or range(table.num_rows)
        if len(rows) > 1:
            step = -(-len(rows) // _PARTS)
            return [_Block(block.shard, rows[at : at + step]) for at in range(0, len(rows), step)]
        if block.deaths + 1 < _DEATHS_TO_BLAME:
            return [replace(block, deaths=block.deaths + 1)]
        name = f"row {table['id'][0]}" if "id" in table.column_names else f"shard {block.shard}"
        role = role_of(self._work.stages[stage])
        cause = f"killed its {role} worker each time that it was tried"
        if self._work.failed_samples is None:
            raise EvalrayError(f"The input's {name} {cause}. {ADVICE}")
        logger.warning("Set aside as failed: %s %s.", name, cause)
        self._finish(block, self._work.failed_samples(table, f"The row {cause}."))
        return []

    def _rows(self, block: _Block) -> pa.Table:
        rows = self._work.fetch(block.shard)
        return rows if block.rows is None else rows.take(list(block.rows))

    def _finish(self, block: _Block, samples: pa.Table) -> None:
        if block.rows is not None:
            parts = self._parts[block.shard]
            parts[block.rows] = samples
            if sum(map(len, parts)) < self._work.fetch(block.shard).num_rows:
                return
            in_order = [parts.pop(rows) for rows in sorted(parts, key=min)]
            samples = pa.concat_tables(in_order, promote_options="permissive")
        self._work.commit(block.shard, samples)
