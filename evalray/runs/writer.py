"""Writing a run folder: one writer at a time, each file whole or not at all."""

import errno
import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from evalray.data.filesystem import AnyPath, StoreError, writing
from evalray.errors import EvalrayError, InputError
from evalray.runs.folder import REQUESTS_AT_ONCE, STAMP, RunFolder
from evalray.runs.lock import Lease, locked
from evalray.runs.manifest import VERDICT_SETTINGS, Manifest, now

# Rows that were computed with other values of these must not be mixed.
_BINDING_FACTS = ("backend", "dtype")
_FULL = (errno.ENOSPC, errno.EDQUOT)
_GO_ON = "What was saved is safe; {} and run the same command to go on."


class FolderWriter(ABC):
    """Holds the folder of a manifest in a `with` block, and records there how the work ended.

    Runs and trainings share this. Each decides in `_take_over` what it keeps of earlier work.
    """

    def __init__(self, manifest_path: AnyPath, manifest: Manifest, overwrite: bool) -> None:
        self.manifest, self._manifest_path, self._overwrite = manifest, manifest_path, overwrite
        self._lease: Lease | None = None
        self._clock = time.monotonic()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._lease = stack.enter_context(locked(self._manifest_path.parent))
            self._take_over()
            self._held = stack.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._held:
            if kind and self.manifest.status == "running":
                self.manifest.status = "failed" if issubclass(kind, Exception) else "interrupted"
                # What ended the run, a full disk say, may stop this too, and is the better news.
                with suppress(EvalrayError):
                    self._save_manifest()

    @abstractmethod
    def _take_over(self) -> None:
        """With the lock held: resume what the folder holds, replace it, or raise InputError."""

    def _refuse_another(self, kind: str, path: AnyPath, saved: Manifest) -> None:
        if listed := "".join(f"\n  - {one}" for one in saved.differences(self.manifest)):
            reuse = " With another -o, --reuse takes the samples that still hold." * (kind == "run")
            raise InputError(
                f"'{path}' holds another {kind}:{listed}\n"
                f"Give another -o, or pass --overwrite to replace it.{reuse}"
            )

    def _mark_running(self) -> None:
        self.manifest.status, self.manifest.timings.finished = "running", None
        self._save_manifest()

    def _mark_finished(self) -> None:
        if self.manifest.status != "finished":
            self.manifest.status, self.manifest.timings.finished = "finished", now()
            self._save_manifest()

    def _save_manifest(self) -> None:
        elapsed, self._clock = time.monotonic() - self._clock, time.monotonic()
        self.manifest.timings.seconds = round(self.manifest.timings.seconds + elapsed, 2)
        self._write_json(self._manifest_path, self.manifest.model_dump(mode="json"))

    def _write_json(self, path: AnyPath, content: Mapping[str, Any]) -> None:
        with self._writing(path) as draft:
            draft.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", "utf-8")

    def _delete(self, path: AnyPath) -> None:
        if self._lease:
            self._lease.confirm()
        path.unlink(missing_ok=True)

    @contextmanager
    def _writing(self, path: AnyPath) -> Iterator[Path]:
        try:
            with writing(path) as draft:
                yield draft
                if self._lease:
                    self._lease.confirm()
        except StoreError as error:
            raise EvalrayError(f"{error} {_GO_ON.format('mend the cause')}") from None
        except OSError as error:
            # Arrow wraps the system's words in its own.
            cause = os.strerror(error.errno) if error.errno else error
            where = path if isinstance(path, Path) else f"{path} to the temporary folder"
            remedy = "make room" if error.errno in _FULL else "mend the cause"
            raise EvalrayError(f"Cannot write {where}: {cause}. {_GO_ON.format(remedy)}") from None


class RunWriter(FolderWriter):
    """Takes a folder for a run, in a `with` block, and resumes the run if the folder holds it.

    Args:
        folder: Where the run is kept.
        manifest: The run that is asked for. On resuming, `self.manifest` becomes the saved one.
        overwrite: Whether to replace the run that the folder holds.
    """

    def __init__(self, folder: RunFolder, manifest: Manifest, overwrite: bool = False) -> None:
        super().__init__(folder.manifest_path, manifest, overwrite)
        self.folder = folder
        self._has_new_gates = False

    def begin(self) -> None:
        """Mark the run as running, and delete the files that were made from its old shards."""
        self._mark_running()
        for path in self.folder.derived_paths(self.manifest):
            self._delete(path)

    def record_runtime(self, facts: Mapping[str, str]) -> None:
        """Save what a worker runs on, or refuse one whose backend or precision differs."""
        recorded = self.manifest.runtime
        for name in _BINDING_FACTS:
            if name in facts and recorded.get(name, facts[name]) != facts[name]:
                advice = "Resume it as it began, or --overwrite."
                if self.manifest.reused:
                    advice = f"Add --overwrite, and give --{name} {recorded[name]} or drop --reuse."
                raise InputError(
                    f"The run in '{self.folder.path}' began with --{name} {recorded[name]}, and a "
                    f"worker now has {facts[name]}. {advice}"
                )
        # A server's facts come again with every shard.
        if (runtime := {**recorded, **facts}) != recorded:
            self.manifest.runtime = runtime
            self._save_manifest()

    def commit(self, shard: int, samples: pa.Table) -> None:
        """Save the samples of one shard, whole or not at all."""
        options = {"compression": "zstd", "write_page_checksum": True}
        with (
            self._writing(self.folder.shard_path(shard)) as draft,
            pq.ParquetWriter(draft, samples.schema, **options) as file,
        ):
            file.write_table(samples)
            file.add_key_value_metadata({STAMP: self.manifest.fingerprint})

    def record_reused(self) -> None:
        """Save the manifest's count of reused samples, which grows with the shards."""
        if self.manifest.reused and self.manifest.status != "finished":
            self._save_manifest()

    def finish(self, summary: Mapping[str, Any]) -> None:
        """Save the summary, and only then mark the run as finished."""
        self._write_json(self.folder.summary_path, summary)
        self._mark_finished()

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
        if self._has_new_gates or not folder.manifest_path.exists():
            self._save_manifest()
        if isinstance(folder.samples_path, Path):
            folder.samples_path.mkdir(exist_ok=True)
        for draft in folder.samples_path.glob(".shard-*.tmp"):
            draft.unlink()

    def _resume(self, saved: Manifest) -> None:
        self._refuse_another("run", self.folder.path, saved)
        if not self.folder.saved_shards():
            saved.runtime = {}
        asked = {k: v for k, v in self.manifest.settings.items() if k in VERDICT_SETTINGS}
        self._has_new_gates = saved.settings | asked != saved.settings
        saved.settings |= asked
        saved.reused = self.manifest.reused | saved.reused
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
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            list(pool.map(self._delete, [*folder.derived_paths(earlier), *folder.shard_paths()]))
        self._delete(folder.manifest_path)

    def _wrote_manifest(self) -> bool:
        path = self.folder.manifest_path
        return path.is_file() and b'"fingerprint"' in path.read_bytes()

    def _refuse_strangers(self) -> None:
        """Files that are not ours are never replaced, nor left among the samples."""
        folder = self.folder
        taken = [folder.manifest_path, *self.folder.derived_paths(self.manifest)]
        taken += folder.samples_path.glob("[!._]*") if folder.samples_path.is_dir() else []
        taken += [folder.samples_path] if folder.samples_path.is_file() else []
        if stranger := next((path for path in taken if path.exists()), None):
            raise InputError(f"{stranger} is not from an evalray run. Move it, or give another -o.")


def discard(folder: RunFolder) -> None:
    """Remove the run that the folder holds, as --overwrite would. Anything else is left to that."""
    with suppress(InputError), RunWriter(folder, folder.read_manifest(), overwrite=True):
        folder.manifest_path.unlink()
