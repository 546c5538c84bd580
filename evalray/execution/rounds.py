"""The driver's loop over the life of one pipeline: it answers workers, and notices their deaths."""

import logging
import pickle
import time
from collections.abc import Sequence

from evalray.execution.dispatch import Dispatcher, Process
from evalray.execution.exchange import Event
from evalray.execution.executor import Work
from evalray.execution.pipeline import Pipeline, Step
from evalray.execution.plan import Plan
from evalray.execution.shipping import SerializedStage
from evalray.execution.survey import is_running, live_nodes
from evalray.execution.waiting import Vigil

logger = logging.getLogger(__name__)

# While one shard's last rows finish, the next shard fills the batch.
_SHARDS_PER_MODEL = 2
# Ray Data keeps records of every block, so a long run is several pipelines, one after another.
# Each loads the model again: after some hours, at a minute a shard.
_PIECES_PER_ROUND, _PIECES_PER_WORKER = 2000, 250
# For the pieces of shards that a worker dies on.
_SPARE_PIECES = 128
_SECONDS_BETWEEN_CHECKS = 1.0
_SECONDS_UNTIL_STUCK = 60


class Round:
    def __init__(
        self, work: Work, plan: Plan, parcels: Sequence[SerializedStage], dispatcher: Dispatcher
    ) -> None:
        self._work, self._dispatcher = work, dispatcher
        self._steps = [
            Step(
                parcel,
                plan.pool_for(stage),
                _SHARDS_PER_MODEL if stage.runs_model else 1,
            )
            for stage, parcel in zip(work.stages, parcels, strict=True)
        ]
        self._pipeline = Pipeline(self._steps)
        self._vigil = Vigil(work.stages, self._steps, plan.on_cluster)
        most = max(_PIECES_PER_ROUND, _PIECES_PER_WORKER * self._steps[0].pool.most)
        self._pieces_left = min(dispatcher.shards_left, most) + _SPARE_PIECES
        self._used_tickets: set[int] = set()
        # No weights load until a worker of each stage has found the model folders that it needs.
        self._unchecked = {at for at, one in enumerate(parcels) if one.models and plan.on_cluster}
        self._ready_to_load: list[int] = []
        self._last_event = self._last_check = time.monotonic()
        self._is_stuck = False

    def run(self) -> None:
        first, dispatcher = self._steps[0], self._dispatcher
        try:
            # Ray Data dismisses the workers when the tickets run out, so they never do.
            self._pipeline.start(self._pieces_left + first.pool.most * first.in_flight + 1)
            while dispatcher.shards_left and (self._pieces_left > 0 or dispatcher.under_way):
                if event := self._pipeline.next_event(_SECONDS_BETWEEN_CHECKS):
                    self._handle(event)
                    self._last_event = time.monotonic()
                if time.monotonic() - self._last_check >= _SECONDS_BETWEEN_CHECKS:
                    self._check()
                if self._is_stuck:
                    logger.warning("Work was lost between workers, so they are started afresh.")
                    return
                self._answer()
        finally:
            self._pipeline.stop()

    def _handle(self, event: Event) -> None:
        dispatcher = self._dispatcher
        match event:
            case "started", process:
                self._bury([one for one in dispatcher.workers if one.actor == process.actor])
                dispatcher.started(process)
            case "checked", (request, stage):
                self._unchecked.discard(stage)
                self._ready_to_load.append(request)
            case "loaded", (process, facts):
                dispatcher.loaded(process)
                self._work.on_loaded(facts)
            case "learnt", facts:
                self._work.on_loaded(facts)
            # Ray repeats a finished task whose block it has lost, and may discard the result.
            case "wanted", (request, (_, ticket)) if ticket in self._used_tickets:
                self._pipeline.answer(request, (None, None))
            case "wanted", (request, (process, _)):
                dispatcher.ask(request, process, None)
            case "got", (request, (process, piece)):
                dispatcher.ask(request, process, piece)
            case "computed", (process, piece, ticket):
                self._used_tickets.add(ticket)
                dispatcher.computed(process, piece)
            case "arrived", (piece, samples) if piece is not None:
                dispatcher.arrived(piece, samples)
            case "warning", text:
                logger.warning("%s", text)
            case "progress", amount:
                self._work.on_progress(amount)
            case "stuck", _:
                self._is_stuck = True
            case "failed", error:
                raise error

    def _answer(self) -> None:
        while self._ready_to_load and not self._unchecked:
            self._pipeline.answer(self._ready_to_load.pop(), None)
        for request, piece, rows in self._dispatcher.answers(lambda: self._pieces_left > 0):
            self._pieces_left -= rows is not None
            self._pipeline.answer(request, (piece, pickle.dumps(rows)))

    def _check(self) -> None:
        """A worker that finds no room to restart in never reports, so Ray is asked."""
        dispatcher, nodes = self._dispatcher, live_nodes()
        gone = {one for one in dispatcher.workers if one.node not in nodes}
        gone |= {one for one in dispatcher.holders if not is_running(one.actor, one.node, one.pid)}
        self._bury(list(gone))
        self._last_check = time.monotonic()
        silence = self._last_check - self._last_event
        self._is_stuck |= dispatcher.is_idle and silence > _SECONDS_UNTIL_STUCK
        self._vigil.look(dispatcher.workers, silence)

    def _bury(self, processes: Sequence[Process]) -> None:
        nodes = live_nodes() if processes else set()
        for process in processes:
            self._dispatcher.died(process, with_its_node=process.node not in nodes)
