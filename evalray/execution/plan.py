"""The resource plan: how many actors, on what. Checked first, since Ray would wait for ever."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from evalray._util.terminal import format_count
from evalray.errors import InputError
from evalray.execution.hardware import Hardware, Node
from evalray.models.backends import require_vllm
from evalray.models.settings import Device, ModelSettings
from evalray.settings import RunSettings
from evalray.suites.base import Stage

logger = logging.getLogger(__name__)

NODE_GROUP = "ray.io/node-group"
# Above zero, which keeps an actor off a head node that offers no CPUs.
_TOKEN_CPU = 0.001
_MOST_THREADS = 16
_METRIC_WORKERS_PER_GPU = 4


@dataclass(frozen=True)
class Pool:
    min_size: int
    max_size: int
    device: Device = "cpu"
    threads: int = 1
    # What each actor reserves.
    cpus: float = 0
    gpus: float = 0
    memory: int = 0
    # It shares its cores with the model, which goes first.
    low_priority: bool = False
    accelerator: str | None = None
    # A Ray label selector that keeps the actors off the GPU nodes.
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def needs(self) -> str:
        if self.gpus:
            kind = f" {self.accelerator}" if self.accelerator else ""
            return format_count(self.gpus, "GPU", kind)
        where = " on a node without GPUs" if self.labels else ""
        memory = f" and {self.memory / 1e9:.1f} GB of memory" if self.memory else ""
        return format_count(self.threads, "CPU") + memory + where

    def at_most(self, count: int) -> "Pool":
        return replace(self, min_size=min(self.min_size, count), max_size=min(self.max_size, count))

    def describe(self, role: str) -> str:
        least = f"{self.min_size} to " if self.min_size < self.max_size else ""
        each = ", each" if self.max_size > 1 else ""
        idle = ", computing on the CPU" if self.gpus and self.device == "cpu" else ""
        return (
            f"{least}{format_count(self.max_size, role + ' worker')}{each} with {self.needs}{idle}"
        )


@dataclass(frozen=True)
class Plan:
    model: Pool | None
    metrics: Pool
    hardware: Hardware | None = None

    def pool_for(self, stage: Stage) -> Pool:
        return self.model if stage.runs_model and self.model else self.metrics

    @property
    def accelerated(self) -> bool:
        return self.model is not None and self.model.device == "cuda"

    @property
    def on_cluster(self) -> bool:
        return self.hardware is not None and self.hardware.is_cluster

    def for_shards(self, shards: int) -> "Plan":
        """Without the workers that would find no shard."""
        model = self.model and self.model.at_most(shards)
        if self.model and model and self.hardware and not (self.on_cluster or model.gpus):
            # Their cores go to the others.
            cores = min(self.model.threads * self.model.max_size, self.hardware.cpus)
            threads = max(model.threads, min(cores // model.max_size, _MOST_THREADS))
            model = replace(model, threads=threads)
        return replace(self, model=model, metrics=self.metrics.at_most(shards))

    def describe(self, stages: Sequence[Stage], shards: int) -> str:
        fitted = self.for_shards(shards)
        pools = (fitted.pool_for(stage).describe(role_of(stage)) for stage in stages)
        capped = self.model and self.model.max_size > shards
        why = " (no more than there are shards to do; see --shard-size)"
        first, *others = pools
        return "; ".join([first + why if capped else first, *others, f"on {self.hardware}"])


def role_of(stage: Stage) -> str:
    return "model" if stage.runs_model else "metrics"


def make_plan(settings: RunSettings, hardware: Hardware) -> Plan:
    if not isinstance(settings, ModelSettings):
        return Plan(None, _metrics_alone(settings, hardware), hardware)
    return plan_model(settings, hardware, settings.metric_workers)


def plan_model(
    settings: ModelSettings, hardware: Hardware, metric_workers: int | None = None
) -> Plan:
    device = _choose_device(settings, hardware)
    if settings.backend == "vllm" and not hardware.is_cluster:
        require_vllm()
    if settings.accelerator_type and not hardware.is_cluster:
        raise InputError("--accelerator-type chooses among the nodes of a cluster. Drop it here.")
    if device == "cuda" or settings.gpus_per_worker:
        model, metrics = _on_gpus(settings, hardware, device, metric_workers)
    else:
        model, metrics = _on_cpus(settings, hardware, metric_workers)
    return Plan(model, metrics, hardware)


def _metrics_alone(settings: RunSettings, hardware: Hardware) -> Pool:
    nodes = _without_gpus(hardware) or hardware.possible
    count = settings.metric_workers or max(1, min(_cpus(nodes) // 2, 8))
    threads = max(1, min(_largest(nodes), _cpus(nodes) // count, 4))
    labels = _off_gpu_nodes(hardware) if count * threads <= _cpus(_without_gpus(hardware)) else {}
    cpus = _reserve(threads, count, hardware)
    return Pool(count, count, "cpu", threads, cpus, labels=labels)


def _on_gpus(
    settings: ModelSettings, hardware: Hardware, device: Device, metric_workers: int | None
) -> tuple[Pool, Pool]:
    gpus, kind = settings.gpus_per_worker or settings.tp_size, settings.accelerator_type
    now, fit = hardware.worker_capacity(gpus, kind)
    least, most = settings.worker_range or (max(1, now),) * 2
    if not hardware.node_types_unknown:
        if fit < least:
            raise _too_few_gpus(settings, hardware, Pool(least, least, gpus=gpus, accelerator=kind))
        most = min(most, fit)
    threads = max(1, int(gpus))
    wanted = max(1, int(_METRIC_WORKERS_PER_GPU * gpus * most))
    spare = _cpus(_without_gpus(hardware))
    # A few CPUs, as on a small head, must not hold back many GPUs.
    apart = spare >= (metric_workers or max(1, gpus * most))
    room = spare if apart else _cpus(hardware.possible) - threads * most
    unknown = hardware.node_types_unknown or not _cpus(hardware.possible)
    scorers = metric_workers or (wanted if unknown else max(1, min(wanted, room)))
    labels = _off_gpu_nodes(hardware) if apart and not unknown else {}
    if not hardware.is_cluster:
        cpus = share = 0.0
    elif labels:
        roomy = all(
            node.cpus * node.count >= threads * node.worker_capacity(gpus)
            for node in hardware.possible
        )
        cpus, share = threads if roomy else 0, 1
    elif hardware.can_grow:
        # The metrics may get to a new node first, and must not take what the model waits for.
        cpus, share = 0, _reserve(1, scorers, hardware)
    else:
        cpus = _TOKEN_CPU if all(node.cpus for node in hardware.possible) else 0
        share = _TOKEN_CPU
    return (
        Pool(least, most, device, threads, cpus, gpus, accelerator=kind),
        Pool(scorers, scorers, cpus=share, low_priority=not labels, labels=labels),
    )


def _on_cpus(
    settings: ModelSettings, hardware: Hardware, metric_workers: int | None
) -> tuple[Pool, Pool]:
    least, most = settings.worker_range or (1, 1)
    # Not a reason to start GPU nodes, where there are others.
    nodes = (hardware.can_grow and _without_gpus(hardware)) or hardware.possible
    cpus, largest = _cpus(nodes), _largest(nodes)
    scorers = metric_workers or max(1, min(cpus // 16, most))
    # On a small machine the metrics, which are idle most of the time, share the model's cores.
    free = cpus - scorers if cpus > 4 else cpus
    if hardware.is_cluster:
        # Wherever the metrics land, one of the largest nodes still has room.
        largest -= scorers // max(1, sum(node.count for node in nodes if node.cpus == largest))
        if not hardware.node_types_unknown:
            most = max(least, min(most, free))
    threads = max(1, min(free // most, largest, _MOST_THREADS))
    threads = threads if settings.computes_locally else 1
    while threads > 1 and sum(node.count * (node.cpus // threads) for node in nodes) < most:
        threads -= 1
    share = _reserve(1, most * threads + scorers, hardware)
    return (
        Pool(least, most, "cpu", threads, threads if share == 1 else share),
        Pool(scorers, scorers, cpus=share, low_priority=not hardware.is_cluster),
    )


def _reserve(each: int, count: int, hardware: Hardware) -> float:
    """Reservations drive placement and autoscaling, but must never add up to a deadlock."""
    if not hardware.is_cluster:
        return 0
    cpus = _cpus(hardware.possible)
    # Without CPUs now, the nodes that come must bring some.
    return each if each * count <= cpus or not cpus else _TOKEN_CPU


def _cpus(nodes: Sequence[Node]) -> int:
    return sum(node.cpus * node.count for node in nodes)


def _largest(nodes: Sequence[Node]) -> int:
    return max((node.cpus for node in nodes), default=0)


def _without_gpus(hardware: Hardware) -> list[Node]:
    return [node for node in hardware.possible if not node.gpus]


def _off_gpu_nodes(hardware: Hardware) -> dict[str, str]:
    kinds = {"ray.io/node-id": hardware.live, NODE_GROUP: hardware.addable}
    names = {key: [node.name for node in nodes if node.gpus] for key, nodes in kinds.items()}
    return {key: f"!in({','.join(found)})" for key, found in names.items() if found}


def _too_few_gpus(settings: ModelSettings, hardware: Hardware, wanted: Pool) -> InputError:
    kind = settings.accelerator_type
    known = sorted({name for node in hardware.possible for name in node.accelerators})
    if kind and kind not in known:
        others = f"Choose from {', '.join(known)}" if known else "No node names its type"
        return InputError(
            f"--accelerator-type {kind}: the cluster has no such GPU, nor a node type that "
            f"declares one. {others}, or drop the flag."
        )
    flag = "--tp-size" if settings.gpus_per_worker is None else "--gpus-per-worker"
    return InputError(
        f"The plan has {format_count(wanted.min_size, 'worker')}, each with {wanted.needs} "
        f"on one node: more than the {hardware.worker_capacity(wanted.gpus, kind)[1]} that fit on "
        f"{hardware}. Lower --workers or {flag}."
    )


def _choose_device(settings: ModelSettings, hardware: Hardware) -> Device:
    if not settings.computes_locally:
        return "cpu"
    asked = settings.gpu_flag
    has_gpus = hardware.max_gpus or (
        hardware.node_types_unknown and (asked or settings.device == "cuda")
    )
    if has_gpus and settings.device != "cpu":
        return "cuda"
    if has_gpus and settings.gpus_per_worker and settings.tp_size == 1:
        return "cpu"
    place = "the cluster has" if hardware.is_cluster else "this machine has"
    if settings.device == "cuda":
        raise InputError(f"--device cuda: {place} no GPU that torch can use. Use --device cpu.")
    if asked:
        raise InputError(f"{asked} needs GPUs, and the run has none. Drop it.")
    if settings.device == "auto" and hardware.is_cluster:
        if not hardware.possible:
            raise InputError(
                "The cluster has no workers yet, and does not say whether they will have GPUs. "
                "Give --device cuda or --device cpu, or set EVALRAY_DEVICE on its head."
            )
        logger.warning("The cluster shows no GPU, so the model runs on CPUs (--device cpu).")
    return "cpu"
