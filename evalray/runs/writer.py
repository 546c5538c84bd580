"""Writing a run folder: one writer at a time, each file whole or not at all."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from evalray.errors import EvalrayError, InputError
from evalray.files import replacing
from evalray.runs.folder import RunFolder
from evalray.runs.manifest import Manifest, now

# Rows that were computed with other values of these must not be mixed.
_BINDING_FACTS = ("backend", "dtype")


class RunWriter:
    """Takes the folder for a run, and resumes the same run if the folder holds it."""

    def __init__(self, folder: RunFolder, manifest: Manifest, overwrite: bool = False) -> None:
        self.folder, self.manifest, self._overwrite = folder, manifest, overwrite
        self._lock = FileLock(folder.path / ".lock", blocking=False)
        self._clock = time.monotonic()

    def __enter__(self) -> Self:
        try:
            self.folder.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(
                f"Another run is writing to '{self.folder.path}'. Wait for it, or give another -o."
            ) from None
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
                self._save_manifest()
        finally:
            self._lock.release()

    def begin(self) -> None:
        """There are shards to compute, so what was derived from the old ones must go."""
        self.manifest.status, self.manifest.timings.finished = "running", None
        self._save_manifest()
        self.folder.summary_path.unlink(missing_ok=True)
        self.folder.report_path.unlink(missing_ok=True)

    def record_runtime(self, facts: Mapping[str, str]) -> None:
        recorded = self.manifest.runtime
        for name in _BINDING_FACTS:
            if name in facts and recorded.get(name, facts[name]) != facts[name]:
                raise InputError(
                    f"The run in '{self.folder.path}' began with --{name} {recorded[name]}, and a "
                    f"worker now has {facts[name]}. Resume it as it began, or --overwrite."
                )
        self.manifest.runtime = {**recorded, **facts}
        self._save_manifest()

    def commit(self, shard: int, samples: pa.Table) -> None:
        with self._writing(self.folder.shard_path(shard)) as draft:
            pq.write_table(samples, draft, compression="zstd", write_page_checksum=True)

    def finish(self, summary: Mapping[str, Any]) -> None:
        """The manifest comes last: "finished" vouches for everything else."""
        self._write_json(self.folder.summary_path, summary)
        if self.manifest.status != "finished":
            self.manifest.status, self.manifest.timings.finished = "finished", now()
            self._save_manifest()

    def _take_over(self) -> None:
        folder = self.folder
        if self._overwrite:
            self._clear()
        elif folder.manifest_path.exists():
            self._resume(folder.read_manifest())
        elif folder.saved_shards():
            raise InputError(
                f"'{folder.path}' holds samples but no manifest.json, so nothing says what they "
                "are. Give another -o, or pass --overwrite."
            )
        if not folder.manifest_path.exists():
            self._refuse_strangers()
            self._save_manifest()
        folder.samples_path.mkdir(exist_ok=True)
        for draft in folder.samples_path.glob(".shard-*.tmp"):
            draft.unlink()

    def _resume(self, saved: Manifest) -> None:
        if differences := list(saved.differences(self.manifest)):
            listed = "".join(f"\n  - {difference}" for difference in differences)
            raise InputError(
                f"'{self.folder.path}' holds another run:{listed}\n"
                "Give another -o, or pass --overwrite to replace it."
            )
        if not self.folder.saved_shards():
            saved.runtime = {}
        self.manifest = saved

    def _clear(self) -> None:
        folder = self.folder
        if (
            not (folder.samples_path.is_dir() and self._wrote_manifest())
            and not folder.saved_shards()
        ):
            return self._refuse_strangers()
        # The manifest goes last, or a crash here would leave files that nothing accounts for.
        for path in (folder.summary_path, folder.report_path, *folder.shard_paths()):
            path.unlink(missing_ok=True)
        return folder.manifest_path.unlink(missing_ok=True)

    def _wrote_manifest(self) -> bool:
        path = self.folder.manifest_path
        return path.is_file() and b'"fingerprint"' in path.read_bytes()

    def _refuse_strangers(self) -> None:
        """Files that are not ours are never replaced, nor left among the samples."""
        folder = self.folder
        taken = [folder.manifest_path, folder.summary_path, folder.report_path]
        taken += folder.samples_path.glob("[!._]*") if folder.samples_path.is_dir() else []
        taken += [folder.samples_path] if folder.samples_path.is_file() else []
        if stranger := next((path for path in taken if path.exists()), None):
            raise InputError(f"{stranger} is not from an evalray run. Move it, or give another -o.")

    def _save_manifest(self) -> None:
        elapsed, self._clock = time.monotonic() - self._clock, time.monotonic()
        self.manifest.timings.seconds = round(self.manifest.timings.seconds + elapsed, 2)
        self._write_json(self.folder.manifest_path, self.manifest.model_dump(mode="json"))

    def _write_json(self, path: Path, content: Mapping[str, Any]) -> None:
        with self._writing(path) as draft:
            draft.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", "utf-8")

    @contextmanager
    def _writing(self, path: Path) -> Iterator[Path]:
        try:
            with replacing(path) as draft:
                yield draft
        except OSError as error:
            raise EvalrayError(
                f"Cannot write {path}: {error.strerror or error}. What was saved is safe; "
                "mend the cause and run the same command to go on."
            ) from None


def unwritable(path: Path, cause: str | None) -> InputError:
    return InputError(f"Cannot write the run to '{path}': {cause}. Give another folder with -o.")
