"""The Ray Data pipeline on real Ray, with stages that load no model."""

import logging
from dataclasses import dataclass, replace

import pyarrow as pa
import pytest

from evalray import TakedownSettings
from evalray.errors import EvalrayError, InputError
from evalray.execution.executor import RayExecutor, local_hardware
from evalray.execution.plan import make_plan
from evalray.execution.session import RaySession
from tests.execution.stages import Ledger, Metrics, Model

pytestmark = pytest.mark.cluster


@dataclass
class Doubling(Metrics):
    """Gives each row twice, with a nested and an empty column."""

    def __call__(self, batch):
        rows = [
            {"id": row, "parts": [[row], []], "nothing": None} for row in batch["id"].to_pylist()
        ]
        return pa.Table.from_pylist(rows * 2)


@dataclass
class Telling(Model):
    def load(self, worker):
        return {"dtype": "float16"}


@pytest.fixture(scope="module")
def executor():
    settings = TakedownSettings(model="unused", data="unused", device="cpu", metric_workers=1)
    with RaySession(None) as session:
        session.start(cpus=2, gpus=1)
        yield RayExecutor(session, make_plan(settings, local_hardware()))


def test_the_model_does_not_run_far_ahead_and_ray_counts_the_real_rows(
    executor, tmp_path, monkeypatch, caplog
):
    def commit(shard, samples):
        work.commit(shard, samples)
        unsaved.append(len(list(tmp_path.iterdir())) // 2 - len(ledger.saved))

    monkeypatch.setenv("EVALRAY_DEBUG", "1")
    monkeypatch.setattr("evalray.execution.pipeline.logger.handlers", [caplog.handler])
    caplog.set_level(logging.INFO, "evalray.execution.pipeline")
    ledger, unsaved = Ledger(80, size=2), []
    work = ledger.work(Model(0.3, record=str(tmp_path)), Metrics(0.15))
    executor.run(replace(work, commit=commit))

    ledger.assert_each_row_once()
    assert max(unsaved) <= 25
    assert ledger.loads == 2
    assert "MapBatches(Metrics): 80 tasks executed" in caplog.text
    assert "2 min, 2 max, 2 mean, 160 total" in caplog.text


def test_a_gpu_pool_after_another_stage_gets_whole_shards(executor):
    plan = replace(executor.plan, model=replace(executor.plan.model, gpus=1))
    ledger = Ledger(3, size=2)
    RayExecutor(executor.session, plan).run(ledger.work(Doubling(), Model()))
    assert ledger.saved[1] == [
        {"id": row, "parts": [[row], []], "nothing": None, "Model": ""} for row in (2, 3, 2, 3)
    ]


def test_a_row_that_kills_either_stage_is_set_aside_alone(executor):
    ledger = Ledger(24)
    executor.run(ledger.work(Model(0.1, deadly={1}), Metrics(deadly={21})))

    ledger.assert_each_row_once()
    assert ledger.failed == {
        1: "The row killed its model worker each time that it was tried.",
        21: "The row killed its metrics worker each time that it was tried.",
    }


def test_a_worker_that_dies_while_loading_stops_the_run(executor):
    with pytest.raises(EvalrayError, match=r"model worker on .* keeps dying while it loads"):
        executor.run(Ledger(4).work(Model(dies_loading=True)))


def test_facts_that_the_driver_refuses_stop_the_run_before_any_row_is_saved(executor):
    def refuse(facts):
        raise InputError(facts["dtype"])

    ledger = Ledger(4)
    with pytest.raises(InputError, match="float16"):
        executor.run(replace(ledger.work(Telling()), on_facts=refuse))
    assert not ledger.saved


def test_rows_that_the_driver_cannot_read_stop_the_run_with_its_own_error(executor):
    def fetch(shard):
        raise InputError("The disk has gone.")

    with pytest.raises(InputError, match="The disk has gone"):
        executor.run(replace(Ledger(4).work(Model()), fetch=fetch))
