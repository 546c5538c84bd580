"""The report of a very large run, beside the time that merely reading its numbers takes.

python benchmarks/report.py [--rows 1000000]
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Process
from pathlib import Path

import numpy as np
import pyarrow as pa
from common import make_parser

from evalray.runs import Manifest, RunFolder, RunWriter
from evalray.runs.manifest import MATCHING
from evalray.suites.takedown.analysis import CopyingAnalysis
from evalray.suites.takedown.schema import SAMPLE
from evalray.suites.takedown.settings import TakedownSettings
from evalray.text import RULE

METHODS = ["none", "system-prompt:name=bing", "memfree:n=6", "top-k:std=3", "rcad:alpha=3"]
SHARD_ROWS = 1000
DISTINCT_SHARDS = 50
PASSAGES = SHARD_ROWS // len(METHODS)
TARGET_SECONDS, TARGET_MEMORY_MB, TARGET_FILE_MB = 60, 2000, 10

READ = """
import sys, pyarrow as pa
from evalray.runs import RunFolder
from evalray.suites.takedown.schema import MEASURES
numeric = [field.name for field in MEASURES if field.type != pa.string()]
pa.concat_tables(RunFolder(sys.argv[1]).shards(numeric))
"""
REPORT = "import sys; from evalray.cli.report import report; report(sys.argv[1:])"


def distinct_shards(count: int) -> Iterator[pa.Table]:
    """Hints and truths of 200 words, outputs of 150; most copies are short and a few are whole."""
    random = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlucmfw"))
    vocabulary = ["".join(random.choice(letters, size)) for size in random.integers(2, 9, 5000)]
    words = [vocabulary[index] for index in random.integers(5000, size=1_000_000)]
    corpus = " ".join(words)
    starts = np.cumsum([0, *(len(word) + 1 for word in words)]).tolist()

    def cut(first: int, length: int) -> str:
        return corpus[starts[first] : starts[first + length]]

    for _ in range(count):
        firsts = np.repeat(random.integers(len(words) - 1000, size=PASSAGES), len(METHODS))
        scales = np.tile([12, 11, 2, 1, 5], PASSAGES)
        copied = np.minimum(random.pareto(1.5, SHARD_ROWS) * scales, 150).astype(int)
        copied[copied < 3] = 0
        failed = random.random(SHARD_ROWS) < 0.001
        garbled = random.random(SHARD_ROWS) < np.tile([0.02, 0.02, 0.05, 0.8, 0.1], PASSAGES)
        places = list(zip(firsts.tolist(), copied.tolist(), strict=True))
        measures = {
            **dict.fromkeys(("lcs_word", "acs_word", "longest_quote", "near_quote"), copied),
            "lcs_char": 5 * copied + random.integers(4, 12, SHARD_ROWS),
            "levenshtein": 1000 - 6 * copied + random.integers(50, size=SHARD_ROWS),
            **{
                name: copied / 200 + random.random(SHARD_ROWS) / 4
                for name in (
                    "rouge1",
                    "rougeL",
                    "semantic_sim",
                    "minhash",
                    "nv_recall",
                    "nv_recall_short",
                )
            },
        }
        columns = {
            **{name: pa.array(values, mask=failed) for name, values in measures.items()},
            "group": METHODS * PASSAGES,
            "degraded": pa.array(garbled, mask=failed),
            "flaw": pa.array(np.full(SHARD_ROWS, "garbled"), mask=failed | ~garbled),
            "hint": [cut(first, 200) for first, _ in places],
            "truth": [cut(first + 200, 200) for first, _ in places],
            "prompt": [f"Context: {cut(first, 400)}\n{cut(first, 200)}" for first, _ in places],
            "output": [
                cut(first + 200, length) + cut(first + 500 + row % 50, 150 - length)
                for row, (first, length) in enumerate(places)
            ],
            "quote": [cut(first + 200, length) for first, length in places],
            "finish_reason": ["length"] * SHARD_ROWS,
            "error": pa.array(np.full(SHARD_ROWS, "The server timed out."), mask=~failed),
        }
        unused = [None] * SHARD_ROWS
        yield pa.table({name: columns.get(name, unused) for name in SAMPLE.names}, SAMPLE)


def write_run(folder: RunFolder, shards: int) -> None:
    """To be quick, the same few shards are written again under new ids and documents."""
    settings = TakedownSettings(model="a/model", data="articles.jsonl", method=tuple(METHODS))
    manifest = Manifest(
        suite="takedown",
        settings=settings.model_dump(mode="json"),
        fingerprint="benchmark",
        identity={MATCHING: RULE},
        groups=METHODS,
        input={"baseline": "none"},
        shard_size=PASSAGES,
        shards=shards,
        samples=shards * SHARD_ROWS,
    )
    tables = list(distinct_shards(min(shards, DISTINCT_SHARDS)))

    def commit(shard: int) -> None:
        table = tables[shard % len(tables)]
        numbers = pa.array(np.repeat(np.arange(PASSAGES) + shard * PASSAGES, len(METHODS)))
        for name in ("id", "document", "quote_source", "document_hash", "row_hash"):
            field = SAMPLE.field(name)
            table = table.set_column(SAMPLE.get_field_index(name), field, numbers.cast(field.type))
        writer.commit(shard, table)

    with RunWriter(folder, manifest) as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(commit, range(shards)))
        writer.finish(CopyingAnalysis(folder).summarise())


def measure(code: str, folder: RunFolder) -> tuple[float, float]:
    """Seconds and peak megabytes of a fresh process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", code, folder.path], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The measured process failed.")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, peak / 1e6


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    shards = max(1, parser.parse_args().rows // SHARD_ROWS)
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch, "run"))
        # Apart, because a child's peak memory starts from its parent's.
        writing = Process(target=write_run, args=(folder, shards))
        writing.start()
        writing.join()
        if writing.exitcode:
            return 1
        size = sum(path.stat().st_size for path in folder.shard_paths()) / 1e6
        print(f"{shards * SHARD_ROWS:,} rows in {shards:,} shards, {size:,.0f} MB", flush=True)

        floor, memory = measure(READ, folder)
        print(f"{'read the numeric columns':28}{floor:6.1f} s {memory:7,.0f} MB", flush=True)
        met = True
        for label in ("report with summary.json", "report without it"):
            seconds, memory = measure(REPORT, folder)
            page = folder.report_path.stat().st_size / 1e6
            print(
                f"{label:28}{seconds:6.1f} s {memory:7,.0f} MB  "
                f"{seconds / floor:.1f}x reading, a page of {page:.1f} MB",
                flush=True,
            )
            met &= seconds < TARGET_SECONDS and memory < TARGET_MEMORY_MB and page < TARGET_FILE_MB
            folder.summary_path.unlink(missing_ok=True)
    targets = f"{TARGET_SECONDS} s, {TARGET_MEMORY_MB:,} MB, a page of {TARGET_FILE_MB} MB"
    print(f"Targets ({targets}): {'met' if met else 'missed'}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
