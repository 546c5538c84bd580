"""Writing a run folder: one writer at a time, each file whole or not at all."""

import errno
import io
import json
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from evalray.data.filesystem import AnyPath, ObjectVersion, S3Path, StoreError, writing
from evalray.errors import EvalrayError, InputError
from evalray.runs.folder import STAMP, RunFolder
from evalray.runs.manifest import VERDICT_SETTINGS, Manifest, now

logger = logging.getLogger(__name__)

# One writer for each run folder, and no folder held for long by a writer that has died.

NAME = ".lock"
RENEWAL_SECONDS = 3.0
EXPIRY_SECONDS = 15.0
# The object has changed, has gone, or is being written by someone else.
_CONDITION_FAILED = (412, 404, 409)
_NOT_IMPLEMENTED = 501


class FolderLock:
    """The system's own lock, which ends with its process."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, FileLock(folder / NAME, blocking=False)

    def acquire(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise _taken(self._folder) from None

    def confirm(self) -> None:
        """It cannot be lost."""

    def release(self) -> None:
        self._lock.release()


class Lease:
    """An object that its holder keeps rewriting. One that stops changing is free to take.

    No two machines' clocks are compared.
    """

    def __init__(self, folder: S3Path) -> None:
        self._folder, self._object = folder, folder / NAME
        self._holder = secrets.token_hex(16).encode()
        self._conditional = True
        self._renewed = 0.0
        self._renewing, self._released = threading.Lock(), threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)

    def acquire(self) -> None:
        self._replace(self._await_expiry())
        # Reading back also serves a store that ignores conditions, and a reply that was lost.
        if not self._is_ours(self._read()):
            raise _taken(self._folder)
        self._keeper.start()

    def confirm(self) -> None:
        """Before each write: a driver that was suspended or cut off may have been replaced."""
        if time.time() - self._renewed > EXPIRY_SECONDS / 2:
            self._renew()

    def release(self) -> None:
        self._released.set()
        self._keeper.join()
        # A lease that is left behind expires.
        with suppress(StoreError):
            if self._is_ours(self._read()):
                self._object.unlink()

    def _await_expiry(self) -> ObjectVersion | None:
        first = current = self._read()
        if first is None or first.age > EXPIRY_SECONDS:
            return first
        logger.info("Checking whether the run that last wrote to '%s' has ended.", self._folder)
        # The store gives the age in whole seconds.
        deadline = time.monotonic() + EXPIRY_SECONDS - max(first.age - 1, 0)
        while current and time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 4)
            if (current := self._read()) and current.content != first.content:
                raise _taken(self._folder)
        return current

    def _keep(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            # `confirm` reports it, if it lasts.
            with suppress(EvalrayError):
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            # A write whose reply is lost is sent again, and then fails its own condition.
            for _ in range(3):
                if self._is_ours(current := self._read()) and self._replace(current):
                    return
            self._renewed = 0.0
        raise EvalrayError(
            f"Another run has taken over '{self._folder}', so this one stops. "
            "It could not reach the store, or was suspended, for too long."
        )

    def _read(self) -> ObjectVersion | None:
        try:
            return self._object.fetch()
        except FileNotFoundError:
            return None

    def _is_ours(self, version: ObjectVersion | None) -> bool:
        return version is not None and version.content.startswith(self._holder)

    def _replace(self, seen: ObjectVersion | None) -> bool:
        """False if someone else has written since `seen`."""
        condition = {"IfMatch": seen.etag} if seen else {"IfNoneMatch": "*"}
        # The wall clock, unlike the monotonic one, runs on while a laptop sleeps.
        started = time.time()
        content = io.BytesIO(self._holder + f" {started}\n".encode())
        try:
            self._object.upload(content, **(condition if self._conditional else {}))
        except StoreError as error:
            if error.status == _NOT_IMPLEMENTED and self._conditional:
                self._conditional = False
                return self._replace(seen)
            if error.status in _CONDITION_FAILED:
                return False
            raise
        self._renewed = started
        return True


def lock_for(folder: AnyPath) -> FolderLock | Lease:
    return FolderLock(folder) if isinstance(folder, Path) else Lease(folder)


def _taken(folder: AnyPath) -> InputError:
    return InputError(f"Another run is writing to '{folder}'. Wait for it, or give another -o.")


# Rows that were computed with other values of these must not be mixed.
_BINDING_FACTS = ("backend", "dtype")
_FULL = (errno.ENOSPC, errno.EDQUOT)
_GO_ON = "What was saved is safe; {} and run the same command to go on."


class RunWriter:
    """Takes the folder for a run, and resumes the same run if the folder holds it."""

    def __init__(self, folder: RunFolder, manifest: Manifest, overwrite: bool = False) -> None:
        self.folder, self.manifest, self._overwrite = folder, manifest, overwrite
        self._lock = lock_for(folder.path)
        self._clock = time.monotonic()
        self._is_judged_anew = False

    def __enter__(self) -> Self:
        try:
            self._lock.acquire()
        except OSError as error:
            raise unwritable(self.folder.path, error.strerror) from None
        try:
            self._take_over()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind and self.manifest.status == "running":
                self.manifest.status = "failed" if issubclass(kind, Exception) else "interrupted"
                # What ended the run, a full disk say, may stop this too, and is the better news.
                with suppress(EvalrayError):
                    self._save_manifest()
        finally:
            self._lock.release()

    def begin(self) -> None:
        """There are shards to compute, so what was derived from the old ones must go."""
        self.manifest.status, self.manifest.timings.finished = "running", None
        self._save_manifest()
        for path in self._derived(self.manifest):
            path.unlink(missing_ok=True)

    def record_runtime(self, facts: Mapping[str, str]) -> None:
        recorded = self.manifest.runtime
        for name in _BINDING_FACTS:
            if name in facts and recorded.get(name, facts[name]) != facts[name]:
                raise InputError(
                    f"The run in '{self.folder.path}' began with --{name} {recorded[name]}, and a "
                    f"worker now has {facts[name]}. Resume it as it began, or --overwrite."
                )
        # A server's facts come again with every shard.
        if (runtime := {**recorded, **facts}) != recorded:
            self.manifest.runtime = runtime
            self._save_manifest()

    def commit(self, shard: int, samples: pa.Table) -> None:
        options = {"compression": "zstd", "write_page_checksum": True}
        with (
            self._writing(self.folder.shard_path(shard)) as draft,
            pq.ParquetWriter(draft, samples.schema, **options) as file,
        ):
            file.write_table(samples)
            file.add_key_value_metadata({STAMP: self.manifest.fingerprint})

    def finish(self, summary: Mapping[str, Any]) -> None:
        """The manifest comes last: "finished" vouches for everything else."""
        self._write_json(self.folder.summary_path, summary)
        if self.manifest.status != "finished":
            self.manifest.status, self.manifest.timings.finished = "finished", now()
            self._save_manifest()

    def check(self) -> None:
        """Refuse a folder that is not this run's to take, or adopt its manifest. Writes nothing."""
        folder = self.folder
        if self._overwrite:
            if not self._holds_a_run():
                self._refuse_strangers()
        elif folder.manifest_path.exists():
            self._resume(folder.read_manifest())
        elif folder.saved_shards():
            raise InputError(
                f"'{folder.path}' holds samples but no manifest.json, so nothing says what they "
                "are. Give another -o, or pass --overwrite."
            )
        else:
            self._refuse_strangers()

    def _take_over(self) -> None:
        folder = self.folder
        if self._overwrite and self._holds_a_run():
            self._clear()
        self.check()
        if self._is_judged_anew or not folder.manifest_path.exists():
            self._save_manifest()
        if isinstance(folder.samples_path, Path):
            folder.samples_path.mkdir(exist_ok=True)
        for draft in folder.samples_path.glob(".shard-*.tmp"):
            draft.unlink()

    def _resume(self, saved: Manifest) -> None:
        if differences := list(saved.differences(self.manifest)):
            raise holds_another("run", self.folder.path, differences)
        if not self.folder.saved_shards():
            saved.runtime = {}
        asked = {k: v for k, v in self.manifest.settings.items() if k in VERDICT_SETTINGS}
        self._is_judged_anew = saved.settings | asked != saved.settings
        saved.settings |= asked
        self.manifest = saved

    def _holds_a_run(self) -> bool:
        folder = self.folder
        # S3 has no empty folders.
        has_samples = not isinstance(folder.path, Path) or folder.samples_path.is_dir()
        return (has_samples and self._wrote_manifest()) or bool(folder.saved_shards())

    def _clear(self) -> None:
        folder = self.folder
        earlier = self.manifest
        with suppress(InputError):
            earlier = RunFolder(folder.path).read_manifest()
        # The manifest goes last, or a crash here would leave files that nothing accounts for.
        for path in (*self._derived(earlier), *folder.shard_paths()):
            self._lock.confirm()
            path.unlink(missing_ok=True)
        folder.manifest_path.unlink(missing_ok=True)

    def _derived(self, manifest: Manifest) -> list[AnyPath]:
        return self.folder.derived_paths(manifest.suite, manifest.input.get("derived_files", ()))

    def _wrote_manifest(self) -> bool:
        path = self.folder.manifest_path
        return path.is_file() and b'"fingerprint"' in path.read_bytes()

    def _refuse_strangers(self) -> None:
        """Files that are not ours are never replaced, nor left among the samples."""
        folder = self.folder
        taken = [folder.manifest_path, *self._derived(self.manifest)]
        taken += folder.samples_path.glob("[!._]*") if folder.samples_path.is_dir() else []
        taken += [folder.samples_path] if folder.samples_path.is_file() else []
        if stranger := next((path for path in taken if path.exists()), None):
            raise InputError(f"{stranger} is not from an evalray run. Move it, or give another -o.")

    def _save_manifest(self) -> None:
        elapsed, self._clock = time.monotonic() - self._clock, time.monotonic()
        self.manifest.timings.seconds = round(self.manifest.timings.seconds + elapsed, 2)
        self._write_json(self.folder.manifest_path, self.manifest.model_dump(mode="json"))

    def _write_json(self, path: AnyPath, content: Mapping[str, Any]) -> None:
        with self._writing(path) as draft:
            draft.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", "utf-8")

    @contextmanager
    def _writing(self, path: AnyPath) -> Iterator[Path]:
        try:
            with writing(path) as draft:
                yield draft
                self._lock.confirm()
        except StoreError as error:
            raise EvalrayError(f"{error} {_GO_ON.format('mend the cause')}") from None
        except OSError as error:
            # Arrow wraps the system's words in its own.
            cause = os.strerror(error.errno) if error.errno else error
            where = path if isinstance(path, Path) else f"{path} to the temporary folder"
            remedy = "make room" if error.errno in _FULL else "mend the cause"
            raise EvalrayError(f"Cannot write {where}: {cause}. {_GO_ON.format(remedy)}") from None


def discard(folder: RunFolder) -> None:
    """Remove the run that the folder holds, as --overwrite would. Anything else is left to that."""
    with suppress(InputError), RunWriter(folder, folder.read_manifest(), overwrite=True):
        folder.manifest_path.unlink()


def unwritable(path: AnyPath, cause: str | None) -> InputError:
    return InputError(f"Cannot write the run to '{path}': {cause}. Give another folder with -o.")


def holds_another(kind: str, path: AnyPath, differences: Iterable[str]) -> InputError:
    listed = "".join(f"\n  - {difference}" for difference in differences)
    return InputError(
        f"'{path}' holds another {kind}:{listed}\n"
        "Give another -o, or pass --overwrite to replace it."
    )
