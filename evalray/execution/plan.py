"""The resource plan: how many actors, on what. Checked first, since Ray would wait for ever."""

import logging
from dataclasses import dataclass

from evalray.errors import InputError
from evalray.models.backends import require_vllm
from evalray.models.settings import Device, ModelSettings
from evalray.settings import RunSettings
from evalray.suites.base import Stage

logger = logging.getLogger(__name__)

# Above zero, which keeps an actor off a head node that offers no CPUs.
_TOKEN_CPU = 0.001
_MOST_THREADS = 16
_METRIC_WORKERS_PER_GPU = 4


@dataclass(frozen=True)
class Hardware:
    """What each node has now, and the GPUs that an autoscaler could grow the whole to."""

    node_cpus: tuple[int, ...]
    node_gpus: tuple[int, ...]
    most_gpus: int
    is_cluster: bool = False

    @property
    def cpus(self) -> int:
        return sum(self.node_cpus)

    def seats(self, gpus: int) -> tuple[int, int]:
        """Actors with this many GPUs, all on one node, that fit now and at most."""
        now = sum(node // gpus for node in self.node_gpus)
        return now, now + (self.most_gpus - sum(self.node_gpus)) // gpus


@dataclass(frozen=True)
class Pool:
    least: int
    most: int
    device: Device = "cpu"
    threads: int = 1
    # What each actor reserves.
    cpus: float = 0
    gpus: int = 0
    # It shares its cores with the model, which goes first.
    yields: bool = False


@dataclass(frozen=True)
class Plan:
    model: Pool | None
    metrics: Pool

    def pool_for(self, stage: Stage) -> Pool:
        return self.model if stage.runs_model and self.model else self.metrics

    @property
    def accelerated(self) -> bool:
        return self.model is not None and self.model.device == "cuda"


def make_plan(settings: RunSettings, hardware: Hardware) -> Plan:
    cpus = hardware.cpus
    if not isinstance(settings, ModelSettings):
        count = settings.metric_workers or max(1, min(cpus // 2, 8))
        threads = max(1, min(max(hardware.node_cpus), cpus // count, 4))
        return Plan(None, Pool(count, count, "cpu", threads, _reserve(threads, count, hardware)))

    device = _choose_device(settings, hardware)
    if settings.backend == "vllm" and not hardware.is_cluster:
        require_vllm()
    gpus = settings.tp_size if device == "cuda" else 0
    default = max(1, hardware.seats(gpus)[0]) if gpus else 1
    least, most = settings.worker_range or (default, default)
    if gpus:
        most = min(most, hardware.seats(gpus)[1])
        if most < least:
            raise InputError(
                f"{least} workers, each with {gpus} GPUs on one node, are more than the "
                f"{most} that fit. Lower --workers or --tp-size."
            )
        scorers = max(1, min(_METRIC_WORKERS_PER_GPU * gpus * least, cpus - gpus * least))
        scorers, threads = settings.metric_workers or scorers, gpus
    else:
        scorers = settings.metric_workers or max(1, cpus // 16)
        # On a small machine the metrics, which are idle most of the time, share the model's cores.
        free = cpus - scorers if cpus > 4 else cpus
        threads = max(1, min(free // most, max(hardware.node_cpus), _MOST_THREADS)) if cpus else 4
        threads = 1 if settings.backend == "openai" else threads
    share = _reserve(1, least * threads + scorers, hardware)
    model_cpus = threads if share == 1 else share
    return Plan(
        Pool(least, most, device, threads, model_cpus, gpus),
        Pool(scorers, scorers, cpus=share, yields=not hardware.is_cluster),
    )


def _reserve(each: int, count: int, hardware: Hardware) -> float:
    """Reservations drive placement and autoscaling, but must never add up to a deadlock."""
    if not hardware.is_cluster:
        return 0
    return each if each * count <= hardware.cpus or not hardware.cpus else _TOKEN_CPU


def _choose_device(settings: ModelSettings, hardware: Hardware) -> Device:
    place = "the cluster has" if hardware.is_cluster else "this machine has"
    if settings.backend == "openai":
        return "cpu"
    if settings.device != "cpu" and hardware.most_gpus:
        return "cuda"
    if settings.device == "cuda":
        raise InputError(f"--device cuda: {place} no GPU that torch can use. Use --device cpu.")
    if settings.tp_size > 1:
        raise InputError(f"--tp-size {settings.tp_size} needs GPUs, and the run has none. Drop it.")
    if settings.device == "auto" and hardware.is_cluster:
        logger.warning("The cluster shows no GPU, so the model runs on CPUs (--device cpu).")
    return "cpu"
