"""Building a blocklist's segments on Ray Data. Workers need no disk in common with the driver."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import cloudpickle
import psutil
import pyarrow as pa

from evalray._util.files import atomic_write
from evalray.blocklist import Tokenizing
from evalray.blocklist.manifest import BlocklistManifest, SegmentInfo
from evalray.blocklist.segment_files import Compiler, SavedTokenizer, compile_segments
from evalray.errors import InputError
from evalray.execution.executor import RayExecutor, local_hardware
from evalray.execution.hardware import Hardware
from evalray.execution.plan import Plan, make_plan
from evalray.execution.progress import ProgressBar
from evalray.execution.session import RaySession
from evalray.execution.work import Work
from evalray.settings import RunSettings
from evalray.suites.base import Stage, Worker

_FILES = pa.schema({"name": pa.string(), "content": pa.large_binary()})
# Bytes that a worker needs for each byte of a segment's text.
_MEMORY_PER_BYTE = 7


class SegmentStage(Stage):
    """Turns the text of a segment into its other files."""

    def __init__(
        self, manifest: BlocklistManifest, parts: Sequence[SegmentInfo], tokenizer: Tokenizing
    ) -> None:
        self._manifest, self._tokenizer = manifest, tokenizer
        self._parts = {part.text_file: part for part in parts}

    def load(self, worker: Worker) -> dict[str, str]:
        return {}

    def __call__(self, batch: pa.Table) -> pa.Table:
        (text,) = batch.to_pylist()
        part = self._parts[text["name"]]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / part.text_file).write_bytes(text["content"])
            compile_segments(folder, self._manifest, [part], self._tokenizer)
            made = [name for name in self._manifest.files_of(part) if name != part.text_file]
            return _read(folder, made)


@contextmanager
def ray_compiler(address: str | None = None, workers: int | None = None) -> Iterator[Compiler]:
    """The `compiler` argument of `build_blocklist`."""
    with RaySession(address) as session:
        yield partial(_compile, session, session.hardware() or local_hardware(), workers)


def _plan(hardware: Hardware, workers: int | None, parts: Sequence[SegmentInfo]) -> Plan:
    """By default a worker for each CPU, as far as the memory goes."""
    memory, count = _MEMORY_PER_BYTE * max(part.size for part in parts), hardware.cpus
    if not hardware.is_cluster:
        # A private Ray would wait for ever for memory that it does not have.
        count, memory = max(1, min(count, psutil.virtual_memory().available // memory)), 0
    # A plan for workers that run no model depends on this one setting.
    plan = make_plan(RunSettings(data="-", metric_workers=workers or count or None), hardware)
    return replace(plan, metrics=replace(plan.metrics, memory=memory))


def _compile(
    session: RaySession,
    hardware: Hardware,
    workers: int | None,
    folder: Path,
    manifest: BlocklistManifest,
    parts: Sequence[SegmentInfo],
    tokenizer: Tokenizing,
) -> None:
    def commit(_: int, files: pa.Table) -> None:
        for name, content in zip(files["name"], files["content"], strict=True):
            with atomic_write(folder / name.as_py()) as draft:
                draft.write_bytes(content.as_buffer())
        bar.advance(saved=1)

    stage = SegmentStage(manifest, parts, _for_workers(folder, manifest, tokenizer))
    with ProgressBar("segments", len(parts), 0) as bar:
        work = Work(
            stages=[stage],
            shards=range(len(parts)),
            fetch=lambda number: _read(folder, [parts[number].text_file]),
            commit=commit,
            on_progress=bar.advance,
        )
        RayExecutor(session, _plan(hardware, workers, parts)).run(work)


def _for_workers(folder: Path, manifest: BlocklistManifest, tokenizer: Tokenizing) -> Tokenizing:
    if manifest.tokenizer_file:
        return SavedTokenizer(
            tokenizer.name, tokenizer.fingerprint, folder / manifest.tokenizer_file
        )
    try:
        cloudpickle.dumps(tokenizer)
    except Exception:
        raise InputError(
            f"The tokenizer of {tokenizer.name} cannot be sent to workers. Use --executor inline."
        ) from None
    return tokenizer


def _read(folder: Path, names: Sequence[str]) -> pa.Table:
    return pa.table([names, [(folder / name).read_bytes() for name in names]], schema=_FILES)
