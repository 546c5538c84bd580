"""What evalray depends on, and the command that installs a part that is missing."""

import shlex
import tomllib
from collections.abc import Iterable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from evalray.errors import InputError


def requirements(extra: str | None = None) -> list[str]:
    """An extra's own, or else the core's. A Ray job runs from a folder, with nothing installed."""
    project = Path(__file__).parents[2] / "pyproject.toml"
    table = tomllib.loads(project.read_text("utf-8")).get("project", {}) if project.exists() else {}
    if table.get("name") == "evalray":
        return list(table["optional-dependencies"][extra] if extra else table["dependencies"])
    lines = (line.replace('"', "'").partition(";") for line in metadata.requires("evalray") or ())
    wanted = f"extra == '{extra}'" if extra else ""
    return [name for name, _, marker in lines if marker.strip() == wanted]


def install_command(packages: Iterable[str]) -> str:
    """Names the packages, not `evalray[extra]`: the clone or wheel may be gone, or far away."""
    try:
        installer = metadata.distribution("evalray").read_text("INSTALLER") or ""
    except metadata.PackageNotFoundError:
        installer = ""
    # An environment that uv made has no pip.
    program = "uv pip" if installer.strip() == "uv" else "pip"
    return f"`{program} install {shlex.join(packages)}`"


def extra_command(extra: str) -> str:
    return install_command(requirements(extra))


def require(extra: str, *modules: str) -> None:
    """Raise, with the install command, unless the modules that the extra brings are there."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(
            f"This needs {' and '.join(missing)}, from the extra '{extra}'. "
            f"Run {extra_command(extra)}."
        )
