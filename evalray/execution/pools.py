"""Each stage as a Ray Data actor pool, with the driver committing what comes out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from evalray.errors import EvalrayError
from evalray.execution.dispatch import Dispatcher
from evalray.execution.executor import Work
from evalray.execution.hardware import per_gpu
from evalray.execution.plan import Plan
from evalray.execution.session import RaySession
from evalray.execution.shipping import SerializedStage
from evalray.suites.base import Stage

_MOST_FRUITLESS_ROUNDS = 3


@dataclass(frozen=True)
class RayExecutor:
    session: RaySession
    plan: Plan

    def describe(self, stages: Sequence[Stage], shards: int) -> str:
        return self.plan.describe(stages, shards)

    def run(self, work: Work) -> None:
        self.session.start(cpus=len(work.stages), gpus=self._whole_gpus())
        # Only now, since Ray reads the session's variables when it is imported.
        from evalray.execution.rounds import Round

        parcels = [SerializedStage.of(stage) for stage in work.stages]
        dispatcher = Dispatcher(work)
        fruitless = 0
        while before := dispatcher.shards_left:
            if fruitless == _MOST_FRUITLESS_ROUNDS:
                raise EvalrayError(
                    f"The workers were started {fruitless} times and finished no shard. Check the "
                    "nodes with `ray status`, and set EVALRAY_DEBUG=1 to see what Ray says."
                )
            Round(work, self.plan.for_shards(before), parcels, dispatcher).run()
            dispatcher.start_over()
            fruitless = fruitless + 1 if dispatcher.shards_left == before else 0

    def _whole_gpus(self) -> int:
        model = self.plan.model
        if model and 0 < model.gpus < 1:
            return math.ceil(model.most / per_gpu(model.gpus))
        return int(model.most * model.gpus) if model else 0
