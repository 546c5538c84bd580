"""`evalray doctor`: the packages, devices and cluster that are available, and what is missing."""

import os
import platform
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Literal

import click
from packaging.requirements import Requirement

from evalray import __version__
from evalray._util.extras import extra_command, install_command, requirements
from evalray._util.files import cache_contents, cache_folder
from evalray._util.terminal import format_count, printable
from evalray.cli.options import json_option, print_json
from evalray.errors import EvalrayError, describe

_EXTRAS = {
    "validate": "evalray validate",
    "selfcheck": "evalray selfcheck",
    "conflicts": "evalray conflicts --fetch-pages",
    "robustness": "evalray robustness",
    "unlearn": "evalray unlearn",
    "mlflow": "evalray export --format mlflow",
    "vllm": "--backend vllm",
}
_START_AFRESH = "Install evalray again, into an empty environment."
_SHOWN = ("torch", "transformers", "ray")
# Enough for the demo's models.
_LEAST_FREE = 2**30
_COLOURS = {"ok": "green", "absent": "yellow", "problem": "red"}


@dataclass(frozen=True)
class Check:
    topic: str
    # "absent" is something optional; "problem" would stop a run, or waste a GPU.
    state: Literal["ok", "absent", "problem"]
    found: str
    advice: str = ""


def _examine(address: str | None = None) -> Iterator[Check]:
    """Contacts no host but the cluster that `address` or RAY_ADDRESS names."""
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield Check("evalray", "ok", f"{__version__} in {Path(__file__).parents[1]}; {system}")
    yield from _packages()
    for topic, check in (("devices", _devices), ("cluster", lambda: _cluster(address))):
        try:
            yield check()
        except EvalrayError as error:
            yield Check(topic, "problem", str(error))
        except Exception as error:
            yield Check(topic, "problem", describe(error), _START_AFRESH)
    yield _cache()
    yield from _models()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _gaps(lines: list[str]) -> dict[str, str]:
    """What is wrong, by the requirement that is not met."""
    gaps = {}
    for line in lines:
        one = Requirement(line)
        if not (version := _version(one.name)):
            gaps[line] = f"{one.name} is missing"
        elif not one.specifier.contains(version, prereleases=True):
            gaps[line] = f"{one.name} is {version}, not {one.specifier}"
    return gaps


def _versions(names: Iterable[str]) -> str:
    return ", ".join(f"{name} {_version(name)}" for name in names)


def _packages() -> Iterator[Check]:
    if gaps := _gaps(requirements()):
        advice = f"Run {install_command(gaps)}."
        yield Check("packages", "problem", "; ".join(gaps.values()), advice)
    else:
        yield Check("packages", "ok", _versions(_SHOWN))
    for extra, use in _EXTRAS.items():
        lines = requirements(extra)
        names = [Requirement(line).name for line in lines]
        topic, advice = f"extra {extra}", f"Run {extra_command(extra)}."
        if missing := [name for name in names if not _version(name)]:
            yield Check(topic, "absent", f"`{use}` needs {', '.join(missing)}", advice)
        elif gaps := _gaps(lines):
            yield Check(topic, "problem", "; ".join(gaps.values()), advice)
        else:
            yield Check(topic, "ok", _versions(names))


def _devices() -> Check:
    import psutil
    import torch

    from evalray.execution.executor import local_hardware
    from evalray.models.backends import has_gpu_driver
    from evalray.models.pretrained import has_bfloat16

    hardware = local_hardware()
    half = "with" if has_bfloat16("cpu") else "without"
    memory = _size(psutil.virtual_memory().total)
    cores = f"{format_count(hardware.cpus, 'usable core')} {half} bfloat16, {memory}"
    cards = map(torch.cuda.get_device_properties, range(hardware.max_gpus))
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
    if hardware.possible or hardware.node_types_unknown:
        return Check("cluster", "ok", str(hardware))
    return Check("cluster", "problem", str(hardware), "Add a worker node; see `ray status`.")


def _cache() -> Check:
    check = _folder("cache", cache_folder(), "EVALRAY_CACHE")
    if not os.access(cache_folder(), os.R_OK):
        return check
    folders = cache_contents()
    statuses = [path.lstat() for folder in folders for path in folder.rglob("*") if path.is_file()]
    # A file may lie there under several names.
    size = sum({status.st_ino: status.st_size for status in statuses}.values())
    clearing = (
        "It may hold protected text. To clear it while no run or server uses it: "
        f"rm -r {shlex.join(map(str, folders))}"
    )
    advice = " ".join(filter(None, [check.advice, clearing if size else ""]))
    return replace(check, found=f"{check.found}; it holds {size / 2**20:,.1f} MiB", advice=advice)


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


@click.command()
@click.option(
    "--address", metavar="HOST:PORT", help="A Ray cluster to look at, if not RAY_ADDRESS."
)
@json_option("the checks as JSON")
def doctor(address: str | None, as_json: bool) -> None:
    """Check the installation, the devices and the cluster, and say how to fix any problem.

    Exits with 1 if something would stop a run. Whatever is marked "absent" is optional.
    """
    checks = list(_examine(address))
    if as_json:
        print_json(list(map(asdict, checks)))
    else:
        width = max(len(check.topic) for check in checks)
        for check in checks:
            state = click.style(f"{check.state:7}", fg=_COLOURS[check.state])
            click.echo(f"{state}  {check.topic:{width}}  {printable(check.found)}")
            if check.advice:
                click.echo(f"{'':{width + 11}}{check.advice}")
    if any(check.state == "problem" for check in checks):
        sys.exit(1)
