"""What is installed, which devices and cluster are in sight, and what to do about a gap."""

import os
import platform
import shutil
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from evalray import __version__
from evalray.errors import EvalrayError, describe
from evalray.extras import install_command
from evalray.files import cache_folder

_EXTRAS = {
    "validate": "evalray validate",
    "selfcheck": "evalray selfcheck",
    "conflicts": "evalray conflicts --fetch-pages",
    "robustness": "evalray robustness",
    "unlearn": "evalray unlearn",
    "vllm": "--backend vllm",
}
_SHOWN = ("torch", "transformers", "ray")
# Enough for the demo's models.
_LEAST_FREE = 2**30


@dataclass(frozen=True)
class Check:
    topic: str
    # "absent" is something optional; "problem" would stop a run, or waste a GPU.
    state: Literal["ok", "absent", "problem"]
    found: str
    advice: str = ""


def examine(address: str | None = None) -> Iterator[Check]:
    """Contacts no host but the cluster that `address` or RAY_ADDRESS names."""
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield Check("evalray", "ok", f"{__version__} in {Path(__file__).parent}; {system}")
    yield from _packages()
    for topic, check in (("devices", _devices), ("cluster", lambda: _cluster(address))):
        try:
            yield check()
        except EvalrayError as error:
            yield Check(topic, "problem", str(error))
        except Exception as error:
            yield Check(topic, "problem", describe(error), install_command())
    yield _folder("cache", cache_folder(), "EVALRAY_CACHE")
    yield from _models()


def _requirements() -> dict[str, list[Requirement]]:
    """By extra; the core's are under "". A Ray job runs from a folder, with nothing installed."""
    project = Path(__file__).parent.parent / "pyproject.toml"
    table = tomllib.loads(project.read_text())["project"] if project.exists() else {}
    if table.get("name") == "evalray":
        lines = {"": table["dependencies"], **table["optional-dependencies"]}
        return {extra: list(map(Requirement, own)) for extra, own in lines.items()}
    every = list(map(Requirement, metadata.requires("evalray") or ()))
    return {"": [one for one in every if not one.marker]} | {
        extra: [one for one in every if one.marker and one.marker.evaluate({"extra": extra})]
        for extra in _EXTRAS
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _gaps(requirements: list[Requirement]) -> tuple[list[str], list[str]]:
    """The packages that are missing, and those whose version is wrong."""
    found = [(one, _version(one.name)) for one in requirements]
    return [one.name for one, version in found if not version], [
        f"{one.name} is {version}, not {one.specifier}"
        for one, version in found
        if version and not one.specifier.contains(version, prereleases=True)
    ]


def _packages() -> Iterator[Check]:
    requirements = _requirements()
    missing, wrong = _gaps(requirements[""])
    if gaps := [*(f"{name} is missing" for name in missing), *wrong]:
        yield Check("packages", "problem", "; ".join(gaps), install_command())
    else:
        yield Check("packages", "ok", ", ".join(f"{name} {_version(name)}" for name in _SHOWN))
    for extra, use in _EXTRAS.items():
        missing, wrong = _gaps(requirements[extra])
        topic, advice = f"extra {extra}", install_command(extra)
        if missing:
            yield Check(topic, "absent", f"`{use}` needs {', '.join(missing)}", advice)
        elif wrong:
            yield Check(topic, "problem", "; ".join(wrong), advice)
        else:
            names = (f"{one.name} {_version(one.name)}" for one in requirements[extra])
            yield Check(topic, "ok", ", ".join(names))


def _devices() -> Check:
    import psutil
    import torch

    from evalray.execution.executor import local_hardware
    from evalray.execution.hardware import counted
    from evalray.models.backends import has_gpu_driver
    from evalray.models.precision import has_bfloat16

    hardware = local_hardware()
    half = "with" if has_bfloat16("cpu") else "without"
    memory = _size(psutil.virtual_memory().total)
    cores = f"{counted(hardware.cpus, 'usable core')} {half} bfloat16, {memory}"
    cards = map(torch.cuda.get_device_properties, range(hardware.most_gpus))
    if gpus := [f"{card.name} ({_size(card.total_memory)})" for card in cards]:
        return Check("devices", "ok", f"{cores}; {', '.join(gpus)}")
    if not has_gpu_driver() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return Check("devices", "ok", f"{cores}; no GPU")
    advice = (
        f"torch is built for CUDA {torch.version.cuda}. Check with `nvidia-smi` that the driver "
        "supports that, and that CUDA_VISIBLE_DEVICES names a GPU."
        if torch.version.cuda
        else "This torch is built for CPUs alone. Install a CUDA build of it."
    )
    return Check("devices", "problem", f"{cores}; a GPU driver, but torch sees no GPU", advice)


def _cluster(address: str | None) -> Check:
    from evalray.execution.session import RaySession

    with RaySession(address) as session:
        hardware = session.hardware()
    if hardware is None:
        found = "none named, so each run starts a private Ray on this machine"
        return Check("cluster", "absent", found, "To use one, give --address or set RAY_ADDRESS.")
    if hardware.possible or hardware.open_ended:
        return Check("cluster", "ok", str(hardware))
    return Check("cluster", "problem", str(hardware), "Add a worker node; see `ray status`.")


def _models() -> Iterator[Check]:
    if not _version("huggingface-hub"):
        return
    from huggingface_hub import constants

    yield _folder("models", Path(constants.HF_HUB_CACHE), "HF_HOME")
    if constants.HF_HUB_OFFLINE:
        yield Check("hub", "absent", "offline: only cached models load", "Unset HF_HUB_OFFLINE.")
    elif os.environ.get("HF_TOKEN") or Path(constants.HF_TOKEN_PATH).is_file():
        yield Check("hub", "ok", "a token is set (not tried)")
    else:
        advice = "Run `hf auth login`, or set HF_TOKEN."
        yield Check("hub", "absent", "no token, so gated and private models do not load", advice)


def _folder(topic: str, path: Path, variable: str) -> Check:
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    advice = f"Point {variable} at a folder with room."
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return Check(topic, "problem", f"{path} cannot be written", advice)
    free = shutil.disk_usage(nearest).free
    found = f"{path}, {_size(free)} free"
    return (
        Check(topic, "ok", found) if free >= _LEAST_FREE else Check(topic, "problem", found, advice)
    )


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"
