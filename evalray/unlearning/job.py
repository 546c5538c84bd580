"""All that a worker needs to train, and where the workers go."""

import logging
from dataclasses import dataclass

from evalray.errors import InputError
from evalray.execution.hardware import Hardware
from evalray.execution.plan import plan_model
from evalray.models.checkpoint import Checkpoint
from evalray.models.settings import Device, ModelSettings
from evalray.unlearning.folder import TrainingFolder
from evalray.unlearning.schedule import Schedule
from evalray.unlearning.settings import UnlearnSettings

logger = logging.getLogger(__name__)

_MOST_THREADS = 32


@dataclass(frozen=True)
class TrainingJob:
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
    one_worker = ModelSettings(model=settings.model, device=settings.device, workers="1")
    on_gpus = plan_model(one_worker, hardware).accelerated
    now = hardware.gpus if on_gpus else hardware.cpus
    workers = settings.workers or (max(1, now) if on_gpus and settings.executor != "inline" else 1)
    if settings.shard and workers == 1:
        raise InputError("--shard divides a model among several workers. Add --workers N.")
    # On one machine, workers on CPUs may share cores.
    waits = workers > now and (on_gpus or hardware.is_cluster)
    nodes = hardware.possible if waits else hardware.live
    if waits:
        most = hardware.max_gpus if on_gpus else sum(node.cpus * node.count for node in nodes)
        if workers > most and not hardware.node_types_unknown:
            raise InputError(
                f"--workers {workers} needs a {'GPU' if on_gpus else 'CPU'} each, and there are "
                f"only {most} on {hardware}. Lower it."
            )
        logger.info("The training starts once the cluster has grown to hold all its workers.")
    fitting = [
        threads
        for threads in range(1, _MOST_THREADS + 1)
        if sum(node.cpus // threads * node.count for node in nodes) >= workers
    ]
    return Placement(workers, "cuda" if on_gpus else "cpu", max(fitting, default=1))
