"""Running the loop on Ray Train's workers."""

import os
import socket
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
import ray.train
import torch
from ray.train.torch import TorchConfig, TorchTrainer, get_device
from ray.train.torch.config import _TorchBackend

from evalray._util.process import collect_garbage_rarely
from evalray.errors import EvalrayError, InputError, describe
from evalray.models.hub import quiet_libraries
from evalray.unlearning.job import Placement, TrainingJob


def train_on_ray(job: TrainingJob, placement: Placement) -> None:
    # Only a worker that shares the driver's storage sees this file.
    marker = job.folder.scratch / f"driver-{uuid.uuid4().hex}"
    marker.touch()
    on_gpus = placement.device == "cuda"
    trainer = _Trainer(
        _work,
        train_loop_config={
            "job": ray.put(job),
            "placement": placement,
            "marker": marker,
            "output": job.folder.path,
        },
        torch_config=_Group(backend="nccl" if on_gpus else "gloo"),
        scaling_config=ray.train.ScalingConfig(
            num_workers=placement.workers,
            use_gpu=on_gpus,
            resources_per_worker={"GPU": 1} if on_gpus else {"CPU": placement.threads},
        ),
        run_config=ray.train.RunConfig(name="ray", storage_path=str(job.folder.scratch)),
    )
    try:
        trainer.fit()
    except ray.train.TrainingFailedError as error:
        raise _explain(error) from error
    except KeyboardInterrupt:
        trainer.abort()
        raise


def _work(config: dict[str, Any]) -> None:
    if not config["marker"].exists():
        raise InputError(
            f"A worker cannot see '{config['output']}'. Training on several nodes needs -o, and a "
            "model that is a folder, on storage that every node has at the same path."
        )
    collect_garbage_rarely()
    quiet_libraries()
    from evalray.unlearning.loop import train
    from evalray.unlearning.process_group import ProcessGroup

    job, placement = ray.get(config["job"]), config["placement"]
    torch.set_num_threads(placement.threads)
    device = get_device() if placement.device == "cuda" else torch.device("cpu")
    context = ray.train.get_context()
    train(job, ProcessGroup(device, context.get_world_rank(), context.get_world_size()))


def _explain(error: Exception) -> EvalrayError:
    """When one worker fails the others lose their connection to it, which says nothing."""
    causes = list(getattr(error, "worker_failures", {}).values())
    if own := next((cause for cause in causes if isinstance(cause, EvalrayError)), None):
        return own
    cause = causes[0] if causes else getattr(error, "controller_failure", error)
    return EvalrayError(
        f"A training worker failed ({describe(cause)}). "
        "The same command goes on from the last checkpoint."
    )


class _Trainer(TorchTrainer):
    _controller: Any = None

    def _register_sigint_handler(self, controller: Any) -> None:
        """Ray's handler makes an interrupted run exit with 0, as if it had finished."""
        self._controller = controller

    def abort(self) -> None:
        """On a Ray that outlives this call, the workers would go on writing."""
        if self._controller is not None:
            with suppress(ray.exceptions.RayError):
                ray.get(self._controller.abort.remote(), timeout=20)


class _Backend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        """torch's usual meeting point listens on every interface, and asks for no password.

        Workers on one node meet through a file instead, and talk over loopback.
        """
        nodes = worker_group.execute(lambda: ray.get_runtime_context().get_node_id())
        if len(set(nodes)) > 1:
            worker_group.execute(_use_rays_interface)
            super().on_start(worker_group, backend_config)
            return
        file = worker_group.execute_single(0, _meeting_file)
        joins = [
            worker_group.execute_single_async(
                rank, _join_on_loopback, backend_config.backend, file, rank, len(nodes)
            )
            for rank in range(len(nodes))
        ]
        ray.get(joins)


class _Group(TorchConfig):
    @property
    def backend_cls(self) -> type[_Backend]:
        return _Backend


def _use_rays_interface() -> None:
    """gloo would use the address of the host's name, which is often that of loopback."""
    own = ray.util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        if own in (address.address for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _meeting_file() -> Path:
    """torch removes it when the last worker leaves."""
    with tempfile.NamedTemporaryFile(prefix="evalray-workers-", delete=False) as file:
        return Path(file.name)


def _join_on_loopback(backend: str, file: Path, rank: int, size: int) -> None:
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
    torch.distributed.init_process_group(backend, file.as_uri(), rank=rank, world_size=size)
