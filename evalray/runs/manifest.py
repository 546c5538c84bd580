"""What a run is, and whether another command is the same run."""

import platform
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal

from pydantic import BaseModel, Field

from evalray import __version__
from evalray.settings import flag_of

FORMAT = 1
_PACKAGES = ("torch", "transformers", "tokenizers", "vllm", "openai", "ray", "pyarrow", "numpy")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _versions() -> dict[str, str]:
    found = {"evalray": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


class Timings(BaseModel):
    started: str = Field(default_factory=now)
    finished: str | None = None
    # Summed over every time that the run was started.
    seconds: float = 0.0


class Manifest(BaseModel):
    format: int = FORMAT
    suite: str
    # A run that was killed still says "running".
    status: Literal["running", "interrupted", "failed", "finished"] = "running"
    settings: dict[str, Any]
    # The hash of `identity`: the settings that decide results, and the content of what they name.
    fingerprint: str
    identity: dict[str, Any]
    model_revision: str | None = None
    groups: list[str]
    # What the suite counted and decided while it read the input.
    input: dict[str, Any]
    shard_size: int
    shards: int
    samples: int
    # What `auto` came to on the workers: backend, device, dtype.
    runtime: dict[str, str] = {}
    versions: dict[str, str] = Field(default_factory=_versions)
    timings: Timings = Field(default_factory=Timings)

    def differences(self, other: "Manifest") -> Iterator[str]:
        """How `other`, a new command, differs from this run."""
        if self.suite != other.suite:
            yield f"the suite was {self.suite}, and is now {other.suite}"
            return
        for key in sorted(self.identity.keys() | other.identity.keys()):
            if self.identity.get(key) == other.identity.get(key):
                continue
            was, is_now = self.settings.get(key), other.settings.get(key)
            name = flag_of(key) if key in other.settings else key.replace("_", " ")
            if was != is_now:
                yield f"{name} was {was!r}, and is now {is_now!r}"
            else:
                yield f"{name}: the content that the run uses has changed"
