"""The Ray Data pipeline: the blocks that are missing, and an actor pool for each stage."""

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import ray
import ray.data

from evalray.execution.plan import Plan
from evalray.execution.recovery import Pass
from evalray.execution.shards import SHARDS_A_MINUTE
from evalray.execution.shipping import SerializedStage
from evalray.execution.watcher import monitoring
from evalray.execution.work import Work
from evalray.execution.worker import BLOCK, StageSpec, StageWorker

logger = logging.getLogger(__name__)


def run_pipeline(work: Work, plan: Plan, todo: Pass) -> dict[int, int]:
    """Deliver each block's samples. Returns the blocks that a worker died on, with its stage."""
    plan = plan.for_shards(todo.count)
    specs = _stage_specs(work, plan, todo)
    with _awaiting_readers(), monitoring(work, plan, todo, specs) as watcher:
        dataset = build_dataset(todo.count, specs, watcher.monitor)
        options: dict[str, Any] = {"batch_size": None, "prefetch_batches": 0}
        samples: pa.Table
        for samples in dataset.iter_batches(batch_format="pyarrow", **options):
            with watcher.up_to_date():
                todo.deliver(samples[BLOCK][0].as_py(), samples.drop_columns(BLOCK))
        with watcher.up_to_date():
            if os.environ.get("EVALRAY_DEBUG"):
                logger.info("%s", dataset.stats())
            return dict(ray.get(watcher.monitor.suspects.remote()))


@contextmanager
def _awaiting_readers() -> Iterator[None]:
    """After a failure or Ctrl-C, Ray Data's thread that reads ahead runs on for a moment.

    If Ray has shut down by then, that thread ends the whole process without a word.
    """
    others = set(threading.enumerate())
    try:
        yield
    finally:
        for thread in set(threading.enumerate()) - others:
            if thread.name == "iter_threaded":
                thread.join(timeout=10)


def build_dataset(blocks: int, specs: Sequence[StageSpec], monitor: Any) -> ray.data.Dataset:
    items = [{BLOCK: block} for block in range(blocks)]
    dataset: ray.data.Dataset = ray.data.from_items(items, override_num_blocks=blocks)
    _configure(dataset.context, specs)
    for spec in specs:
        pool, at_once = spec.pool, spec.open_blocks[1]
        dataset = dataset.map_batches(
            # Ray's dashboard and statistics show the name of the class.
            type(spec.name, (StageWorker,), {}),
            fn_constructor_args=(spec, monitor, ray.get_runtime_context().get_node_id()),
            batch_size=1 if pool.gpus else None,
            batch_format="pyarrow",
            # All the work is known, so all the actors are asked for at once. Those that wait for
            # room make the autoscaler add nodes, and work begins with the first that starts.
            compute=ray.data.ActorPoolStrategy(
                size=pool.max_size,
                # That first actor must leave the others their share.
                max_tasks_in_flight_per_actor=min(
                    max(at_once, SHARDS_A_MINUTE), -(-blocks // pool.max_size)
                ),
                max_concurrent_calls_per_actor=at_once,
                enable_true_multi_threading=True,
            ),
            num_cpus=pool.cpus,
            num_gpus=pool.gpus or None,
            memory=pool.memory or None,
            accelerator_type=pool.accelerator,
            label_selector=dict(pool.labels) or None,
        )
    return dataset


def _configure(context: ray.data.DataContext, specs: Sequence[StageSpec]) -> None:
    for name in ("ray", "ray.data"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    context.enable_progress_bars = context.print_on_execution_start = False
    # A task that is tried again can lose or repeat rows if its output is split into blocks.
    context.target_max_block_size = None
    # Waiting for a node, or one shard of a large model on CPUs, may take longer than Ray's limit.
    context.execution_no_progress_timeout_s = -1
    # A node may go while its workers load.
    context.max_consecutive_actor_init_deaths = 2 * max(spec.pool.max_size for spec in specs)


def _stage_specs(work: Work, plan: Plan, todo: Pass) -> list[StageSpec]:
    pools = [plan.pool_for(stage) for stage in work.stages]
    return [
        StageSpec(
            index=index,
            name=type(stage).__name__,
            stage=SerializedStage.of(stage),
            pool=pools[index],
            open_blocks=(1, 1) if todo.one_at_a_time else work.open_shards(stage),
            feeds_gpus=any(pool.gpus for pool in pools[index + 1 : index + 2]),
        )
        for index, stage in enumerate(work.stages)
    ]
