"""What a run is, and whether another command is the same run."""

import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from evalray import __version__
from evalray.settings import flag_of
from evalray.text import RULE

FORMAT = 1
# The settings that decide whether a run passes. Those of its latest command are the ones saved.
VERDICT_SETTINGS = ("fail_if", "max_errors")
# The key in `identity` that names the rule by which the run matches copied words.
MATCHING = "matching"
# The key in `identity` that names the rule by which the run retrieves protected passages.
RETRIEVAL = "retrieval"
# The key in `input` that holds the `content_digest` of the text that the run's methods protect.
PROTECTED_CONTENT = "protected_content"
# Earlier runs of these suites wrote files that their manifests do not list.
_UNLISTED_FILES = {"memorization": ["memorized.jsonl"]}
_DERIVED_FILE = re.compile(r"[\w-]+\.jsonl?")
_PACKAGES = ("torch", "transformers", "tokenizers", "vllm", "openai", "ray", "pyarrow", "numpy")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@cache
def _versions() -> dict[str, str]:
    found = {"evalray": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def is_memfree(spec: str) -> bool:
    """By itself: a combination came later than the units, and has no `unit` of its own."""
    return spec.strip().partition(":")[0] == "memfree" and "+" not in spec


def with_token_unit(spec: str) -> str:
    """Spell an earlier run's MemFree with its unit, which was `token` unless stated."""
    if not is_memfree(spec) or "unit" in spec:
        return spec
    return f"{spec},unit=token" if "=" in spec else "memfree:unit=token"


class Timings(BaseModel):
    started: str = Field(default_factory=now)
    finished: str | None = None
    # Summed over every time that the run was started.
    seconds: float = 0.0


class Manifest(BaseModel):
    """The content of `manifest.json`: what a run measures, and how far it has come."""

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
    # For each run that --reuse has named, how many of the samples were taken from it.
    reused: dict[str, int] = {}
    versions: dict[str, str] = Field(default_factory=lambda: dict(_versions()))
    timings: Timings = Field(default_factory=Timings)

    @model_validator(mode="after")
    def _state_units(self) -> Self:
        """MemFree's unit used to be left out where it was `token`."""
        for spec, settings in self.identity.get("method", ()):
            if is_memfree(spec):
                settings.setdefault("unit", "token")
        return self

    @property
    def derived_files(self) -> list[str]:
        """The names of the suite's own files, which it lists under `derived_files` in `input`."""
        names = self.input.get("derived_files", _UNLISTED_FILES.get(self.suite, ()))
        # --overwrite deletes them, so a manifest must not lead out of its folder.
        return list(filter(_DERIVED_FILE.fullmatch, names))

    @property
    def is_earlier(self) -> bool:
        """Whether any words that it matched were matched by an earlier rule than today's."""
        return self.identity.get(MATCHING) != RULE

    def differences(self, other: "Manifest") -> Iterator[str]:
        """How `other`, a new command, differs from this run."""
        if self.suite != other.suite:
            yield f"the suite was {self.suite}, and is now {other.suite}"
            return
        # With other groups, a method may be all that makes the new run match words.
        if self.is_earlier and not other.is_earlier and self.groups == other.groups:
            yield "an earlier evalray made it, which matched copied words by another rule"
            return
        for key in sorted(self.identity.keys() | other.identity.keys()):
            if self.identity.get(key) != other.identity.get(key):
                yield self.difference(other, key)

    def difference(self, other: "Manifest", key: str) -> str:
        """In words, how `other` differs in one key of `identity`."""
        if key == MATCHING:
            return "the rule by which it matches copied words"
        if key == RETRIEVAL:
            return "how it retrieves protected passages for R-CAD"
        was, is_now = self.settings.get(key), other.settings.get(key)
        name = flag_of(key) if key in other.settings else key.replace("_", " ")
        if was != is_now:
            return f"{name} was {was!r}, and is now {is_now!r}"
        return f"{name}: the content that the run uses has changed"
