import pickle

import cloudpickle
import pyarrow as pa
import pytest

from evalray.execution.exchange import Exchange
from evalray.execution.plan import Pool
from evalray.execution.session import RaySession
from evalray.suites.base import Stage


@pytest.mark.cluster
def test_a_program_can_drive_the_released_actor_through_an_exchange():
    class Reversing(Stage):
        def load(self, worker):
            return {"device": worker.device}

        def __call__(self, batch):
            return batch[::-1]

    with RaySession(None) as session:
        session.start(cpus=1, gpus=0)
        import ray

        from evalray.execution.actors import SHARD, StageActor

        exchange, stage = ray.remote(Exchange).remote(), cloudpickle.dumps(Reversing())
        actor = ray.remote(StageActor).remote(stage, Pool(1, 1), exchange, True)
        result, heard = actor.__call__.remote(pa.table({SHARD: [7]})), {}
        while "wanted" not in heard:
            heard.update(ray.get(exchange.listen.remote(), timeout=300))
        exchange.deliver.remote(heard["wanted"], pickle.dumps(pa.table({"id": ["a", "b"]})))

        assert heard["loaded"] == {"device": "cpu"}
        assert ray.get(result, timeout=300).to_pydict() == {"id": ["b", "a"], SHARD: [7, 7]}
