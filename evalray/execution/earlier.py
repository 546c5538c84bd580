"""The runs that `--reuse` names: finding them, and telling which of their groups still hold."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import pyarrow as pa

from evalray.data.filesystem import StoreError
from evalray.errors import InputError
from evalray.execution.plan import Plan
from evalray.models.pretrained import choose_dtype
from evalray.runs import Manifest, RunFolder
from evalray.runs.folder import REQUESTS_AT_ONCE
from evalray.runs.location import find_run
from evalray.runs.manifest import MATCHING
from evalray.settings import RunSettings, flag_of
from evalray.suites.reuse import PROTECTED, ReuseRule

logger = logging.getLogger(__name__)

_RUNTIME = ("device", "backend", "dtype")
_HASH = re.compile(r"[0-9a-f]{16}")
_MOST_DIFFERENCES, _MANY_SHARDS = 3, 200
_WORDING = dict.fromkeys(PROTECTED, "the protected text has changed, and they depend on it") | {
    "data": "the rows are not all the same, and it has not saved all that they hold",
    MATCHING: "an earlier evalray made it, which matched copied words by another rule",
}


@dataclass(frozen=True, eq=False)
class EarlierRun:
    # As it was typed.
    name: str
    folder: RunFolder
    manifest: Manifest

    def shards(self) -> Iterator[pa.Table]:
        """Those that are saved and sound, a few at a time."""
        saved = self.folder.saved_shards()
        if len(saved) > _MANY_SHARDS:
            logger.info("Reading the %s shards of '%s'.", f"{len(saved):,}", self.name)
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            for start in range(0, len(saved), REQUESTS_AT_ONCE):
                read = pool.map(self._read, saved[start : start + REQUESTS_AT_ONCE])
                yield from (shard for shard in read if shard is not None)

    def _read(self, shard: int) -> pa.Table | None:
        try:
            return self.folder.read_shard(shard)
        except InputError:
            logger.warning("%s is damaged, and is not reused.", self.folder.shard_path(shard))
            return None


def find_earlier(settings: RunSettings, manifest: Manifest, output: RunFolder) -> list[EarlierRun]:
    """The runs to take from. One that has gone since this run began with it is passed over."""
    begun_with: Mapping[str, int] = {}
    with suppress(InputError):
        saved = output.read_manifest()
        if not settings.overwrite and not any(saved.differences(manifest)):
            begun_with = saved.reused
    found = []
    for name in dict.fromkeys(settings.reuse):
        try:
            folder = RunFolder(find_run(name))
            if folder.path.resolve() == output.path.resolve():
                raise InputError(
                    f"'{name}' is where this run is to be written. Give another -o, or drop "
                    "--reuse to resume it."
                )
            if name in begun_with and not folder.manifest_path.is_file():
                logger.info("'%s' has gone, so nothing more is reused from it.", name)
                continue
            found.append(run := EarlierRun(name, folder, folder.read_manifest()))
        except (InputError, StoreError) as error:
            raise InputError(f"--reuse: {error}") from None
        if run.manifest.suite != manifest.suite:
            raise InputError(
                f"--reuse: '{name}' is a run of {run.manifest.suite}. Give one of {manifest.suite}."
            )
    return found


class Differences:
    """Says why an earlier run's samples of a group cannot stand for this run's."""

    def __init__(
        self, rule: ReuseRule, manifest: Manifest, plan: Plan, runs: Sequence[EarlierRun]
    ) -> None:
        self._rule, self._manifest = rule, manifest
        self._of_runtime: dict[EarlierRun, list[str]] = {}
        runtime = {**manifest.runtime, **_known_runtime(rule, plan)}
        for run in runs:
            self._of_runtime[run] = list(self._in_runtime(run.manifest, runtime))
            if not self._of_runtime[run]:
                # What is still open must come to the same in every run, and later on the workers.
                runtime = run.manifest.runtime | runtime
        self.describe = cache(self._describe)

    def groups_in(self, run: EarlierRun) -> dict[str, list[str]]:
        """For each of the run's groups, those of today that stand for the same."""
        identity = self._rule.group_identity
        return {
            theirs: [
                ours
                for ours in self._manifest.groups
                if identity(self._manifest, ours) == identity(run.manifest, theirs)
            ]
            for theirs in run.manifest.groups
        }

    def _describe(self, run: EarlierRun, group: str, task: str | None) -> str | None:
        rule, then, now = self._rule, run.manifest, self._manifest
        basis = rule.basis(now, group, task)
        if _lacks_source([basis, rule.group_identity(now, group)]):
            return "your code has no source file, so a change to it would go unseen"
        if not any(group in ours for ours in self.groups_in(run).values()):
            same_name = ", but its code, settings or files have changed"
            has = f"has {group}{same_name}" if group in then.groups else f"does not have {group}"
            return f"'{run.name}' {has}"
        earlier = rule.basis(then, group, task)
        keys = [key for key in basis | earlier if earlier.get(key) != basis.get(key)]
        # A setting that was changed is the cause, and the hashes that follow from it are not.
        keys = [key for key in keys if then.settings.get(key) != now.settings.get(key)] or keys
        found = [_WORDING.get(key) or then.difference(now, key) for key in keys]
        listed = list(dict.fromkeys(found or self._of_runtime[run]))[:_MOST_DIFFERENCES]
        return f"'{run.name}' differs: {'; '.join(listed)}" if listed else None

    def _in_runtime(self, then: Manifest, runtime: Mapping[str, str]) -> Iterator[str]:
        # Without a model of its own, a run may record none of them.
        for name in (name for name in _RUNTIME if self._rule.model or name in then.runtime):
            was = then.runtime.get(name)
            if was is None:
                yield f"it does not say what {flag_of(name)} it ran with"
            elif name in runtime and runtime[name] != was:
                yield f"{flag_of(name)} came to {was}, and now comes to {runtime[name]}"
            elif name not in runtime and then.settings[name] != "auto":
                yield f"only a worker can tell what auto comes to, so give {flag_of(name)} {was}"
        for name, is_now in self._manifest.settings.items():
            if "judge_backend" in then.runtime and name == "judge_backend":
                is_same = then.settings[name] == is_now
            else:
                # A share of 0 puts a judge or a scorer on CPUs, where its precision may differ.
                is_share = name.endswith("_gpu_mem") and runtime.get("device") == "cuda"
                is_same = not is_share or bool(then.settings.get(name)) == bool(is_now)
            if not is_same:
                yield then.difference(self._manifest, name)


def _known_runtime(rule: ReuseRule, plan: Plan) -> dict[str, str]:
    """What the workers will run on, as far as the driver can tell."""
    if plan.model is None:
        return {}
    device = plan.model.device
    known: dict[str, str] = {"device": device}
    if rule.model and rule.model.checkpoint:
        settings = rule.model.settings
        if settings.backend != "auto":
            known["backend"] = settings.backend
        elif device == "cpu" or not (plan.on_cluster or find_spec("vllm")):
            known["backend"] = "torch"
        if settings.dtype != "auto" or not plan.on_cluster:
            known["dtype"] = choose_dtype(settings.dtype, rule.model.checkpoint.dtype, device)
    return known


def _lacks_source(identity: Any) -> bool:
    """A class from a notebook has only its name where others have the hash of their code."""
    if isinstance(identity, dict):
        code = identity.get("code")
        code = code[0] if isinstance(code, list) and code else code
        is_named = isinstance(code, str) and not _HASH.fullmatch(code)
        return is_named or _lacks_source([v for k, v in identity.items() if k != "settings"])
    return isinstance(identity, list) and any(map(_lacks_source, identity))
