"""Which worker computes which rows, and what becomes of them when it dies. No Ray in here.

Work goes out in pieces, at first whole shards. The pieces that a worker dies on are cut smaller and
run one at a time, until a single row has killed a worker twice by itself. Ray may deliver a piece
twice, late or never; the first copy to finish counts.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import pyarrow as pa

from evalray._util.terminal import format_count
from evalray.errors import EvalrayError
from evalray.execution.executor import Work
from evalray.execution.plan import role_of

logger = logging.getLogger(__name__)

_PARTS = 16
_DEATHS_TO_BLAME = 2
# Nodes go for reasons of their own, so a piece is cut only after several, and never blamed.
_LOSSES_TO_CUT, _LOSSES_TO_STOP = 3, 8
# Deaths in a row that end the run.
_WHILE_LOADING, _BEFORE_ANY_ROW, _AFTER_SOME_ROWS = 3, 6, 24
_ADVICE = (
    "The usual cause is too little memory: lower --batch-size or --workers, or see the cause with "
    "--executor inline."
)


@dataclass(frozen=True)
class Process:
    """One life of an actor."""

    stage: int
    actor: str
    node: str
    host: str
    pid: int


@dataclass(eq=False)
class _Piece:
    id: int
    shard: int
    rows: range
    alone: bool = False
    deaths: int = 0
    losses: int = 0
    # The worker that has it or had it last. None while it waits for the first stage.
    holder: Process | None = None


@dataclass
class _Worker:
    loaded: bool = False
    computing: set[_Piece] = field(default_factory=set)


class Dispatcher:
    def __init__(self, work: Work) -> None:
        self._work = work
        self._fresh = deque(work.shards)
        self.shards_left = len(self._fresh)
        self._ids = count()
        self._open: dict[int, _Piece] = {}
        self._again: deque[_Piece] = deque()
        # Each unsaved shard's rows, and its finished samples by their first row.
        self._rows: dict[int, pa.Table] = {}
        self._parts: dict[int, dict[int, pa.Table]] = {}
        self._workers: dict[Process, _Worker] = {}
        self._requests: list[tuple[Any, Process, int | None]] = []
        self._deaths_in_a_row: dict[str, int] = {}
        self._proven: dict[str, int] = {}

    @property
    def workers(self) -> list[Process]:
        return list(self._workers)

    @property
    def holders(self) -> set[Process]:
        return {piece.holder for piece in self._open.values() if piece.holder}

    @property
    def under_way(self) -> int:
        return len(self._open) - len(self._again)

    @property
    def is_idle(self) -> bool:
        """Every stage has a worker, and none is loading or computing."""
        staffed = len({process.stage for process in self._workers}) == len(self._work.stages)
        return staffed and all(one.loaded and not one.computing for one in self._workers.values())

    def started(self, process: Process) -> None:
        self._workers[process] = _Worker()

    def loaded(self, process: Process) -> None:
        if process in self._workers:
            self._workers[process].loaded = True

    def ask(self, request: Any, process: Process, piece: int | None) -> None:
        """The first stage asks for any piece, and a later one whether to compute the one it got."""
        self._requests.append((request, process, piece))

    def answers(
        self, may_issue: Callable[[], bool]
    ) -> Iterator[tuple[Any, int | None, pa.Table | None]]:
        """Each request that can be answered now, its piece, and the rows for a first stage."""
        requests, self._requests = self._requests, []
        for request, process, wanted in requests:
            worker = self._workers.get(process)
            if worker is None or (wanted is not None and not self._is_needed(wanted)):
                yield request, None, None
                continue
            if wanted is None:
                piece = self._next() if may_issue() else None
            else:
                piece = self._open[wanted]
            if piece is None or (
                worker.computing and any(one.alone for one in (piece, *worker.computing))
            ):
                self._requests.append((request, process, wanted))
                continue
            if piece.holder is None:
                self._again.remove(piece)
            piece.holder = process
            worker.computing.add(piece)
            yield request, piece.id, self._rows_of(piece) if wanted is None else None

    def computed(self, process: Process, piece: int) -> None:
        if worker := self._workers.get(process):
            worker.computing = {one for one in worker.computing if one.id != piece}
            self._deaths_in_a_row[process.actor] = 0
            self._proven[process.actor] = process.stage

    def arrived(self, piece: int, samples: pa.Table) -> None:
        if piece in self._open:
            self._finish(self._open[piece], samples)

    def died(self, process: Process, with_its_node: bool) -> None:
        worker = self._workers.pop(process)
        role = role_of(self._work.stages[process.stage])
        if with_its_node:
            logger.warning("A %s worker was lost with the node %s.", role, process.host)
        else:
            self._count_death(process, worker, role)
        for piece in [piece for piece in self._open.values() if piece.holder]:
            assert piece.holder
            if piece in worker.computing:
                self._take_back(piece, role, with_its_node)
            elif piece.holder == process or (
                # It may have been on its way there.
                with_its_node
                and piece.holder.stage + 1 == process.stage
                and self._is_needed(piece.id)
            ):
                self._queue(piece)

    def start_over(self) -> None:
        """All the workers are gone, through no fault of any row."""
        self._workers.clear()
        self._requests.clear()
        for piece in self._open.values():
            if piece.holder:
                self._queue(piece)

    def _next(self) -> _Piece | None:
        # Ray Data lets a quick stage run far ahead of a slow one, and an interruption would lose
        # all that.
        if self.under_way > 2 * len(self._workers):
            return None
        ready = next((piece for piece in self._again if not self._is_put_off(piece)), None)
        if ready is None and self._fresh:
            shard = self._fresh.popleft()
            self._rows[shard], self._parts[shard] = self._work.fetch(shard), {}
            return self._add(shard, range(self._rows[shard].num_rows))
        return ready or next(iter(self._again), None)

    def _is_put_off(self, piece: _Piece) -> bool:
        """A row's last try waits until the workers have shown that they can compute others."""
        unproven = len(set(self._proven.values())) < len(self._work.stages)
        return bool(piece.deaths) and unproven

    def _add(self, shard: int, rows: range, alone: bool = False, losses: int = 0) -> _Piece:
        piece = _Piece(next(self._ids), shard, rows, alone, losses=losses)
        self._open[piece.id] = piece
        self._queue(piece)
        return piece

    def _queue(self, piece: _Piece) -> None:
        piece.holder = None
        self._again.append(piece)

    def _is_needed(self, wanted: int) -> bool:
        """Whether a copy of the piece that reaches a later stage is worth computing."""
        if (piece := self._open.get(wanted)) is None:
            return False
        if piece.holder is None:
            return not self._is_put_off(piece)
        return piece not in self._workers[piece.holder].computing

    def _rows_of(self, piece: _Piece) -> pa.Table:
        rows = self._rows[piece.shard]
        return rows if len(piece.rows) == rows.num_rows else rows.take(list(piece.rows))

    def _count_death(self, process: Process, worker: _Worker, role: str) -> None:
        deaths = self._deaths_in_a_row[process.actor] = (
            self._deaths_in_a_row.get(process.actor, 0) + 1
        )
        who = f"A {role} worker on {process.host}"
        if not worker.loaded and deaths >= _WHILE_LOADING:
            raise EvalrayError(f"{who} keeps dying while it loads. {_ADVICE}")
        if deaths >= (_AFTER_SOME_ROWS if process.actor in self._proven else _BEFORE_ANY_ROW):
            raise EvalrayError(f"{who} keeps dying, whichever rows it gets. {_ADVICE}")
        rows = sum(len(piece.rows) for piece in worker.computing)
        logger.warning(
            "%s died%s.", who, f" while computing {format_count(rows, 'row')}" if rows else ""
        )

    def _take_back(self, piece: _Piece, role: str, with_its_node: bool) -> None:
        size = len(piece.rows)
        piece.losses += with_its_node
        if piece.losses >= _LOSSES_TO_STOP:
            raise EvalrayError(
                f"{piece.losses} nodes were lost while computing {self._name(piece)}. Run the "
                "command again; if that recurs, the row uses up their memory."
            )
        if with_its_node and piece.losses < _LOSSES_TO_CUT:
            self._queue(piece)
        elif size > 1:
            del self._open[piece.id]
            step = -(-size // _PARTS)
            for start in range(0, size, step):
                self._add(piece.shard, piece.rows[start : start + step], True, piece.losses)
        else:
            piece.deaths += piece.alone and not with_its_node
            piece.alone = True
            if piece.deaths < _DEATHS_TO_BLAME:
                self._queue(piece)
            else:
                self._set_aside(piece, role)

    def _set_aside(self, piece: _Piece, role: str) -> None:
        cause = f"killed its {role} worker each time that it was tried"
        if self._work.failed_samples is None:
            raise EvalrayError(f"The input's {self._name(piece)} {cause}. {_ADVICE}")
        logger.warning("Set aside as failed: %s %s.", self._name(piece), cause)
        self._finish(piece, self._work.failed_samples(self._rows_of(piece), f"The row {cause}."))

    def _name(self, piece: _Piece) -> str:
        row = self._rows_of(piece).to_pylist()[0]
        return f"row {row['id']}" if "id" in row else f"shard {piece.shard}"

    def _finish(self, piece: _Piece, samples: pa.Table) -> None:
        del self._open[piece.id]
        if piece.holder is None:
            self._again.remove(piece)
        self._parts[piece.shard][piece.rows.start] = samples
        if not any(other.shard == piece.shard for other in self._open.values()):
            del self._rows[piece.shard]
            parts = [part for _, part in sorted(self._parts.pop(piece.shard).items())]
            self._work.commit(piece.shard, pa.concat_tables(parts, promote_options="permissive"))
            self.shards_left -= 1
