import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalray import TakedownSettings
from evalray.errors import InputError
from evalray.execution.plan import Hardware, make_plan


def plan(hardware, **settings):
    return make_plan(TakedownSettings(model="m", data="d", **settings), hardware)


def test_a_laptop_reserves_nothing_and_gives_the_model_every_core():
    made = plan(Hardware((2,), (0,), 0))
    assert (made.model.cpus, made.metrics.cpus, made.model.threads, made.model.most) == (0, 0, 2, 1)


def test_gpus_are_filled_and_each_is_reserved_once():
    made = plan(Hardware((32, 32), (4, 4), 8, is_cluster=True), tp_size=2)
    assert (made.model.device, made.model.least, made.model.gpus) == ("cuda", 4, 2)
    assert (made.metrics.device, made.metrics.gpus) == ("cpu", 0)


def test_a_worker_does_not_span_nodes():
    assert plan(Hardware((32, 32), (3, 3), 6, is_cluster=True), tp_size=2).model.most == 2


def test_a_cluster_scaled_to_zero_still_gets_its_gpus():
    made = plan(Hardware((0,), (0,), 16, is_cluster=True), workers="1:4")
    assert (made.model.device, made.model.most, made.model.gpus, made.metrics.cpus) == (
        "cuda",
        4,
        1,
        1,
    )


def test_a_cluster_without_gpus_is_told_so(caplog, monkeypatch):
    monkeypatch.setattr("evalray.execution.plan.logger.handlers", [caplog.handler])
    assert plan(Hardware((8,), (0,), 0, is_cluster=True)).model.device == "cpu"
    assert "shows no GPU" in caplog.text


@pytest.mark.parametrize(
    ("settings", "told"), [({"workers": 9}, "the 8 that fit"), ({"tp_size": 8}, "the 0 that fit")]
)
def test_an_impossible_plan_fails_at_once(settings, told):
    with pytest.raises(InputError, match=told):
        plan(Hardware((32, 32), (4, 4), 8, is_cluster=True), **settings)


@given(
    st.integers(1, 4), st.integers(1, 64), st.integers(0, 8), st.integers(1, 9), st.integers(1, 9)
)
def test_no_plan_reserves_more_cpus_than_a_fixed_cluster_has(nodes, cores, gpus, workers, scorers):
    hardware = Hardware((cores,) * nodes, (gpus,) * nodes, nodes * gpus, is_cluster=True)
    made = plan(hardware, workers=min(workers, nodes * gpus or workers), metric_workers=scorers)
    assert sum(pool.cpus * pool.least for pool in (made.model, made.metrics)) <= hardware.cpus
    assert made.model.least <= nodes * (cores // made.model.cpus)
