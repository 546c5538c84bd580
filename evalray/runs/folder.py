"""Reading a run folder: its manifest, its shards of samples and its summary."""

import json
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError

from evalray.data.filesystem import AnyPath, as_place
from evalray.errors import InputError
from evalray.runs.manifest import FORMAT, Manifest

# The key, in a shard's footer, of its run's fingerprint.
STAMP = "evalray.fingerprint"
# A request to a store is mostly waiting.
REQUESTS_AT_ONCE = 8
_SUMMARY_KEYS = {"suite", "rows", "failed", "input", "groups", "metrics", "definitions", "notes"}
_REPAIR = "Run its command again to compute what is missing."


class RunFolder:
    """Reads the files of a run. A file that is missing or damaged raises InputError.

    Args:
        path: A folder, or `s3://BUCKET/PATH`. It need not exist yet.
    """

    def __init__(self, path: str | AnyPath) -> None:
        self.path = as_place(path)
        self.manifest_path = self.path / "manifest.json"
        self.summary_path = self.path / "summary.json"
        self.report_path = self.path / "report.html"
        self.samples_path = self.path / "samples"
        self._fingerprint: str | None = None

    def derived_paths(self, manifest: Manifest) -> list[AnyPath]:
        """List the files that the run makes from its samples."""
        own = (self.path / name for name in manifest.derived_files)
        return [self.summary_path, self.report_path, *own]

    def shard_path(self, shard: int) -> AnyPath:
        return self.samples_path / f"shard-{shard:07d}.parquet"

    def saved_shards(self) -> list[int]:
        """List the numbers of the shards that are saved, in order."""
        names = (path.name.removesuffix(".parquet") for path in self.shard_paths())
        return sorted(int(name.removeprefix("shard-")) for name in names)

    def shard_paths(self) -> Iterator[AnyPath]:
        return self.samples_path.glob("shard-" + "[0-9]" * 7 + ".parquet")

    def read_manifest(self) -> Manifest:
        if not self.manifest_path.is_file():
            problem = "has no manifest.json" if self.path.exists() else "does not exist"
            raise InputError(f"'{self.path}' {problem}. Give the folder that a run wrote with -o.")
        content = self._read_json(self.manifest_path)
        try:
            manifest = Manifest.model_validate(content)
        except ValidationError:
            raise self._damaged(self.manifest_path) from None
        self._fingerprint = manifest.fingerprint
        return manifest

    def read_summary(self) -> dict[str, Any]:
        summary = self._read_json(self.summary_path)
        if not summary.keys() >= _SUMMARY_KEYS:
            raise self._damaged(self.summary_path)
        return summary

    def read_shard(self, shard: int, columns: Sequence[str] | None = None) -> pa.Table:
        """Read one shard. InputError means that it is of no use, StoreError that S3 failed."""
        path = self.shard_path(shard)
        try:
            source = path if isinstance(path, Path) else pa.BufferReader(path.read_bytes())
            with pq.ParquetFile(source, page_checksum_verification=True) as file:
                # Such as an upload that was still under way when --overwrite replaced its run.
                stamp = (file.metadata.metadata or {}).get(STAMP.encode())
                if stamp and self._fingerprint and stamp != self._fingerprint.encode():
                    raise InputError(f"{path} is from another run. {_REPAIR}")
                return file.read(columns, use_threads=False)
        except (OSError, pa.ArrowException):
            raise InputError(f"{path} is damaged. {_REPAIR}") from None

    def shards(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Read the saved shards in input order. A finished run must have all of them."""
        manifest, saved = self.read_manifest(), self.saved_shards()
        if manifest.status == "finished" and saved != list(range(manifest.shards)):
            raise InputError(
                f"{self.samples_path} holds {len(saved)} shards, but the run wrote "
                f"{manifest.shards}. {_REPAIR}"
            )
        if not saved:
            raise InputError(f"The run in '{self.path}' has saved no rows yet. {_REPAIR}")
        if isinstance(self.path, Path):
            return (self.read_shard(shard, columns) for shard in saved)
        return self._download(saved, columns)

    def is_complete(self, retry_failed: bool = False) -> bool:
        """Whether it holds a finished run that leaves its command nothing to compute."""
        try:
            return self.read_manifest().status == "finished" and not any(
                retry_failed and shard["error"].null_count < shard.num_rows
                for shard in self.shards()
            )
        except InputError:
            return False

    def _download(self, shards: list[int], columns: Sequence[str] | None) -> Iterator[pa.Table]:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            started: deque[Future[pa.Table]] = deque()
            for shard in shards:
                started.append(pool.submit(self.read_shard, shard, columns))
                if len(started) == REQUESTS_AT_ONCE:
                    yield started.popleft().result()
            yield from (download.result() for download in started)

    def _read_json(self, path: AnyPath) -> dict[str, Any]:
        try:
            content = json.loads(path.read_bytes().decode("utf-8-sig"))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except ValueError:
            raise self._damaged(path) from None
        if not isinstance(content, dict) or not isinstance(content.get("format"), int):
            raise self._damaged(path)
        if content["format"] > FORMAT:
            raise InputError(
                f"{path} has format {content['format']}, and this evalray reads up to {FORMAT}. "
                "Upgrade evalray."
            )
        return content

    def _damaged(self, path: AnyPath) -> InputError:
        if path == self.summary_path:
            return InputError(f"{path} is damaged. Delete it: it is made again from the samples.")
        return InputError(
            f"{path} is damaged, or evalray did not write it. "
            "Restore it, or run the command again with --overwrite or another -o."
        )
