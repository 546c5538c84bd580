"""The executor on real Ray, with stages that load no model."""

import pytest

from evalray import TakedownSettings
from evalray.errors import EvalrayError
from evalray.execution.executor import local_hardware
from evalray.execution.plan import make_plan
from evalray.execution.pools import RayExecutor
from evalray.execution.session import RaySession
from tests.execution.stages import Ledger, Metrics, Model

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def executor():
    settings = TakedownSettings(model="unused", data="unused", device="cpu", metric_workers=1)
    with RaySession(None) as session:
        session.start(cpus=2, gpus=0)
        yield RayExecutor(session, make_plan(settings, local_hardware()))


def test_a_quick_stage_does_not_run_far_ahead_over_several_pipelines(executor, monkeypatch):
    for name, value in {"PIECES_PER_ROUND": 15, "PIECES_PER_WORKER": 1, "SPARE_PIECES": 0}.items():
        monkeypatch.setattr(f"evalray.execution.rounds._{name}", value)
    ledger = Ledger(30)
    executor.run(ledger.work(Model(), Metrics(0.05)))

    ledger.assert_each_row_once()
    assert ledger.most_unsaved <= 5
    assert ledger.loads == 4


def test_a_row_that_kills_either_stage_is_set_aside_alone(executor):
    ledger = Ledger(4, size=3)
    executor.run(ledger.work(Model(0.1, deadly={1}), Metrics(deadly={9})))

    ledger.assert_each_row_once()
    assert ledger.failed == {
        1: "The row killed its model worker each time that it was tried.",
        9: "The row killed its metrics worker each time that it was tried.",
    }
    assert ledger.loads <= 2 + 2 * 3


def test_a_worker_that_dies_while_loading_stops_the_run(executor):
    with pytest.raises(EvalrayError, match=r"model worker on .* keeps dying while it loads"):
        executor.run(Ledger(4).work(Model(dies_loading=True)))


def test_a_worker_that_dies_on_every_row_stops_the_run_and_blames_none(executor):
    ledger = Ledger(4, size=2)
    with pytest.raises(EvalrayError, match="keeps dying, whichever rows it gets"):
        executor.run(ledger.work(Model(deadly=set(range(8)))))
    assert not ledger.saved
