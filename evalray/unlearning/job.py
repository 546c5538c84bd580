"""All that a worker needs to train, and where the workers go."""

import logging
from dataclasses import dataclass

from evalray.errors import InputError
from evalray.execution.plan import Hardware
from evalray.models.checkpoint import Checkpoint
from evalray.models.settings import Device
from evalray.unlearning.folder import TrainingFolder
from evalray.unlearning.schedule import Schedule
from evalray.unlearning.settings import UnlearnSettings

logger = logging.getLogger(__name__)

# For a cluster that is scaled to zero, and so says nothing of its nodes.
_DEFAULT_THREADS = 4


@dataclass(frozen=True)
class Job:
    source: Checkpoint
    schedule: Schedule
    folder: TrainingFolder
    # The cross-entropy of a model that finds every token equally likely.
    blind_guess: float


@dataclass(frozen=True)
class Placement:
    workers: int
    device: Device
    threads: int


def place(settings: UnlearnSettings, hardware: Hardware) -> Placement:
    """Checked first, since Ray Train would wait for ever."""
    owner = "the cluster" if hardware.is_cluster else "this machine"
    on_gpus = settings.device != "cpu" and hardware.most_gpus > 0
    if settings.device == "cuda" and not on_gpus:
        raise InputError(f"--device cuda: {owner} has no GPU that torch can use. Use --device cpu.")
    if settings.device == "auto" and hardware.is_cluster and not on_gpus:
        logger.warning("The cluster shows no GPU, so the model trains on CPUs (--device cpu).")
    spread = on_gpus and settings.executor != "inline"
    workers = settings.workers or (max(1, sum(hardware.node_gpus)) if spread else 1)
    if on_gpus and workers > hardware.most_gpus:
        raise InputError(
            f"--workers {workers} needs a GPU each, and {owner} has {hardware.most_gpus}. Lower it."
        )
    if not on_gpus and hardware.is_cluster and 0 < hardware.cpus < workers:
        raise InputError(
            f"--workers {workers} needs a CPU each, and {owner} has {hardware.cpus}. Lower it."
        )
    if settings.shard and workers == 1:
        raise InputError("--shard divides a model among several workers. Add --workers N.")
    if hardware.is_cluster and workers > (sum(hardware.node_gpus) if on_gpus else hardware.cpus):
        logger.info(f"The training starts once the cluster has grown to hold {workers} workers.")
    if not hardware.cpus:
        return Placement(workers, "cuda" if on_gpus else "cpu", _DEFAULT_THREADS)
    fitting = [
        threads
        for threads in range(1, max(hardware.node_cpus) + 1)
        if sum(cpus // threads for cpus in hardware.node_cpus) >= workers
    ]
    return Placement(workers, "cuda" if on_gpus else "cpu", max(fitting, default=1))
