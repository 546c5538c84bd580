import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalray import TakedownSettings
from evalray.errors import InputError
from evalray.execution.hardware import Hardware, Node
from evalray.execution.plan import make_plan
from evalray.models.backends import ModelSpec
from evalray.models.settings import ModelSettings
from tests.execution.stages import Metrics, Model


def plan(hardware, **settings):
    return make_plan(TakedownSettings(model="m", data="d", **settings), hardware)


def test_a_laptop_reserves_nothing_and_gives_the_model_every_core():
    made = plan(Hardware.of_machine(2, 0))
    assert (made.model.cpus, made.metrics.cpus, made.model.threads, made.model.max_size) == (
        0,
        0,
        2,
        1,
    )


def test_gpus_are_filled_and_each_is_reserved_once():
    made = plan(Hardware([Node("n0", 32, 4), Node("n1", 32, 4)]), tp_size=2)
    assert (made.model.device, made.model.min_size, made.model.gpus) == ("cuda", 4, 2)
    assert (made.metrics.device, made.metrics.gpus) == ("cpu", 0)


def test_a_worker_does_not_span_nodes():
    assert plan(Hardware([Node("n0", 32, 3), Node("n1", 32, 3)]), tp_size=2).model.max_size == 2


def test_a_cluster_scaled_to_zero_still_gets_its_gpus():
    made = plan(Hardware([Node("n0", 0, 0)], [Node("gpu", 0, 16)]), workers="1:4")
    assert (made.model.device, made.model.max_size, made.model.gpus, made.metrics.cpus) == (
        "cuda",
        4,
        1,
        1,
    )


def test_a_cluster_without_gpus_is_told_so(caplog, monkeypatch):
    monkeypatch.setattr("evalray.execution.plan.logger.handlers", [caplog.handler])
    assert plan(Hardware([Node("n0", 8, 0)])).model.device == "cpu"
    assert "shows no GPU" in caplog.text


@pytest.mark.parametrize(
    ("settings", "told"), [({"workers": 9}, "the 8 that fit"), ({"tp_size": 8}, "the 0 that fit")]
)
def test_an_impossible_plan_fails_at_once(settings, told):
    with pytest.raises(InputError, match=told):
        plan(Hardware([Node("n0", 32, 4), Node("n1", 32, 4)]), **settings)


@given(
    st.integers(1, 4), st.integers(1, 64), st.integers(0, 8), st.integers(1, 9), st.integers(1, 9)
)
def test_no_plan_reserves_more_cpus_than_a_fixed_cluster_has(nodes, cores, gpus, workers, scorers):
    hardware = Hardware([Node(str(at), cores, gpus) for at in range(nodes)])
    made = plan(hardware, workers=min(workers, nodes * gpus or workers), metric_workers=scorers)
    assert sum(pool.cpus * pool.min_size for pool in (made.model, made.metrics)) <= hardware.cpus
    assert made.model.min_size <= nodes * (cores // made.model.cpus)


HEAD = Node("head", 0, 0)
L4, CPU = Node("l4", 8, 1, frozenset({"L4"}), count=4), Node("cpu", 8, 0, count=2)
H100 = Node("h100", 64, 8, frozenset({"H100"}))
FROM_ZERO = Hardware([HEAD], [L4, H100, CPU])
UNKNOWN = Hardware([HEAD], node_types_unknown=True)


@pytest.mark.parametrize(
    ("settings", "workers"),
    [
        ({}, 12),
        ({"accelerator_type": "L4"}, 4),
        ({"gpus_per_worker": 2}, 4),
        ({"gpus_per_worker": 0.4, "accelerator_type": "H100"}, 16),
        ({"gpus_per_worker": 0.1, "accelerator_type": "L4"}, 40),
    ],
)
def test_a_range_grows_to_what_the_node_types_hold(settings, workers):
    made = plan(FROM_ZERO, workers="1:99", **settings)
    assert (made.model.device, made.model.min_size, made.model.max_size) == ("cuda", 1, workers)
    assert made.metrics.labels == {"ray.io/node-group": "!in(l4,h100)"}
    assert made.metrics.max_size * made.metrics.cpus <= 16


@pytest.mark.parametrize(
    ("hardware", "settings", "told"),
    [
        (FROM_ZERO, {"accelerator_type": "A100"}, "Choose from H100, L4"),
        (FROM_ZERO, {"accelerator_type": "L4", "gpus_per_worker": 2}, "the 0 that fit"),
        (FROM_ZERO, {"accelerator_type": "L4", "device": "cpu"}, "L4 needs GPUs"),
        (Hardware([HEAD], [CPU]), {"device": "cuda"}, "no GPU"),
        (Hardware.of_machine(8, 0), {"gpus_per_worker": 0.5}, "0.5 needs GPUs"),
        (Hardware.of_machine(8, 1), {"accelerator_type": "L4"}, "nodes of a cluster"),
        (UNKNOWN, {}, "Give --device cuda or --device cpu"),
    ],
)
def test_what_the_hardware_cannot_give_is_refused(hardware, settings, told):
    with pytest.raises(InputError, match=told):
        plan(hardware, **settings)


def test_unknown_nodes_are_asked_for_and_the_metrics_cannot_crowd_the_model_out():
    made = plan(UNKNOWN, device="cuda", workers="2:6")
    assert (made.model.max_size, made.model.gpus, made.model.cpus, made.metrics.cpus) == (
        6,
        1,
        0,
        1,
    )


def test_workers_without_a_shard_are_not_announced_and_leave_their_cores():
    told = plan(Hardware.of_machine(18, 0), workers="1:8").describe([Model(), Metrics()], shards=2)
    assert told.startswith("1 to 2 model workers, each with 8 CPUs (no more than there are shards")


def test_a_refused_value_is_not_shown_if_it_holds_a_password():
    with pytest.raises(InputError, match="--workers cannot be that: "):
        ModelSettings.parse({"model": "m", "workers": ["redis://:hunter2@localhost"]})


def test_a_small_cpu_node_does_not_hold_back_many_gpus():
    made = plan(Hardware([Node("small", 2, 0), H100]))
    assert (made.metrics.max_size, made.metrics.labels) == (32, {})


@given(
    st.lists(st.tuples(st.integers(1, 20), st.integers(0, 4)), min_size=1, max_size=4),
    st.integers(1, 9),
    st.none() | st.integers(1, 9),
    st.randoms(),
)
def test_each_stage_gets_a_worker_whatever_the_order_of_placing(sizes, most, scorers, random):
    nodes = [HEAD, *(Node(f"n{at}", *size) for at, size in enumerate(sizes))]
    made = plan(Hardware(nodes), workers=f"1:{most}", metric_workers=scorers)
    free, placed = {node.name: [node.cpus, node.gpus] for node in nodes}, set()
    actors = [made.model] * made.model.max_size + [made.metrics] * made.metrics.max_size
    for pool in random.sample(actors, len(actors)):
        barred = "".join(pool.labels.values())
        room = [name for name, (c, g) in free.items() if c >= pool.cpus and g >= pool.gpus]
        if room := [name for name in room if name not in barred]:
            name = random.choice(room)
            assert name != "head"
            free[name] = [free[name][0] - pool.cpus, free[name][1] - pool.gpus]
            placed.add(id(pool))
    assert len(placed) == 2


def test_whole_gpus_are_the_tensor_parallel_size_and_a_fraction_shares_the_memory():
    assert ModelSettings.parse({"model": "m", "gpus_per_worker": "4"}).tp_size == 4
    shared = ModelSettings(model="m", gpus_per_worker=0.5, gpu_mem=0.8)
    assert shared.within_gpu_share().gpu_mem == 0.4


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"gpus_per_worker": 0.5, "tp_size": 2}, "disagree"),
        ({"gpus_per_worker": 4, "tp_size": 2}, "disagree"),
        ({"gpus_per_worker": 1.5}, "or a whole number"),
        ({"gpus_per_worker": "inf"}, "finite"),
        ({"gpus_per_worker": 1, "backend": "openai", "base_url": "http://x"}, "server has the"),
    ],
)
def test_gpu_settings_that_contradict_are_refused(settings, told):
    with pytest.raises(InputError, match=told):
        ModelSettings.parse({"model": "m", **settings})


def test_a_gpu_that_torch_cannot_use_is_never_swapped_for_the_cpu(tiny_model, monkeypatch):
    monkeypatch.setattr("evalray.models.backends.local_gpus", lambda: 0)
    with pytest.raises(InputError, match="--device cpu --gpus-per-worker 1"):
        ModelSpec.find(ModelSettings(model=tiny_model)).load("cuda")
