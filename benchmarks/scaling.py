"""How far one driver scales. The stages only sleep, so that the machine's cores do not limit it.

All else is a real takedown run: reading, Ray, the id check, Parquet, the summary and the report.
"""

import json
import random
import string
import sys
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import cloudpickle
import numpy as np
import pyarrow as pa
from common import apart, make_parser, peak_mib

from evalray import api
from evalray.execution.shards import SHARDS_A_MINUTE, Shards
from evalray.suites.base import Stage
from evalray.suites.takedown.schema import SAMPLE
from evalray.suites.takedown.suite import TakedownSuite
from tests import tiny
from tests.commands import invoke, write_corpus

METHODS = ["none", *(f"top-k:std={std}" for std in range(1, 5))]
# As in a takedown run on GPUs.
SAMPLES_PER_SHARD = 128


@dataclass
class Sleep(Stage):
    """Begins once all the workers have started, and sleeps for one shard at a time."""

    seconds: float
    started: Path
    workers: int
    # As the model, it makes a sample for each of these.
    groups: list[str] | None = None

    @property
    def runs_model(self):
        return self.groups is not None

    def load(self, worker):
        self.turn = threading.Lock()
        (self.started / uuid.uuid4().hex).touch()
        return {}

    def __call__(self, batch):
        while len(list(self.started.iterdir())) < self.workers:
            time.sleep(0.05)
        with self.turn:
            time.sleep(self.seconds)
        return samples_of(batch, self.groups) if self.groups else batch


def samples_of(rows, groups):
    own = rows.take(np.repeat(np.arange(rows.num_rows), len(groups)))
    count, generator = own.num_rows, np.random.default_rng(0)
    columns = {name: own[name] for name in own.column_names} | {
        "group": groups * rows.num_rows,
        "prompt": own["hint"],
        "output": own["truth"].take(generator.permutation(count)),
        "finish_reason": ["length"] * count,
    }
    for field in SAMPLE:
        if field.name not in columns and pa.types.is_floating(field.type):
            columns[field.name] = generator.random(count)
        elif field.name not in columns and pa.types.is_integer(field.type):
            columns[field.name] = generator.integers(0, 200, count)
    return pa.table(
        [columns.get(field.name, pa.nulls(count, field.type)) for field in SAMPLE], schema=SAMPLE
    )


def write_passages(path, rows, words):
    """Words drawn from a large vocabulary, so that they compress no better than real text."""
    generator = random.Random(0)
    vocabulary = ["".join(generator.choices(string.ascii_lowercase, k=5)) for _ in range(20_000)]
    with path.open("w") as file:
        for _ in range(rows):
            hint, truth = (" ".join(generator.choices(vocabulary, k=words)) for _ in range(2))
            file.write(json.dumps({"hint": hint, "truth": truth}) + "\n")


def run(base, *, shards, size, words, methods, workers=1, seconds=0.0):
    """Seconds until all workers had started, and from then until each shard was saved."""
    with tempfile.TemporaryDirectory() as name:
        folder, begun = Path(name), time.time()
        (started := folder / "started").mkdir()
        write_passages(folder / "data.jsonl", shards * size, words)
        stages = [Sleep(seconds, started, workers + 1, methods), Sleep(0, started, workers + 1)]
        settings = {"data": folder / "data.jsonl", "output": folder / "run", "method": methods}
        settings |= {"workers": workers, "metric_workers": 1, "shard_size": size}
        with patch.object(TakedownSuite, "stages", lambda _: stages):
            finished = api.run(base | settings, progress=False)
        assert finished.summary["rows"] == shards * size * len(methods)
        ready = sorted(path.stat().st_mtime for path in started.iterdir())[workers]
        saved = sorted(path.stat().st_mtime for path in finished.folder.shard_paths())
        return ready - begun, np.array(saved) - ready


def scaling(base, options):
    shape = {"size": 32, "words": 20, "methods": METHODS[:1], "seconds": options.seconds}
    times = {}
    for workers in (1, options.workers):
        start, saved = run(base, shards=options.shards * workers, workers=workers, **shape)
        times[workers] = start, saved[-1]
        print(f"{workers} at once: {saved[-1]:.2f} s of work, after {start:.0f} s to start")
        rounds = np.diff(saved[workers - 1 :: workers], prepend=0)
        print("  Seconds for each round of one shard a worker:", *(f"{s:.1f}" for s in rounds))
    one, many = times.values()
    print(
        f"Efficiency: {one[1] / many[1]:.1%} (target 90%); with start-up {sum(one) / sum(many):.0%}"
    )


def commits(base, options):
    shards, size = 400, SAMPLES_PER_SHARD // len(METHODS)
    _, saved = run(base, shards=shards, size=size, words=200, methods=METHODS, workers=2)
    rate = shards / saved[-1]
    print(f"The driver commits {rate:.1f} shards a second, each {size * len(METHODS):,} samples.")
    gpus = 60 * rate / SHARDS_A_MINUTE
    print(f"At {SHARDS_A_MINUTE} a minute from each, that feeds {gpus:,.0f} GPUs.")


def peaks(base, rows):
    """This process's peak when the last shard is saved, and after the report."""
    # In a spawned process this script is not __main__, so Sleep would travel by name alone.
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    found = []
    with patch.object(Shards, "check_complete", lambda _: found.append(peak_mib())):
        shape = {"shards": -(-rows // SAMPLES_PER_SHARD), "size": SAMPLES_PER_SHARD, "words": 8}
        run(base, methods=METHODS[:1], **shape)
    return *found, peak_mib()


def memory(base, options):
    found = [apart(peaks, base, rows) for rows in options.sizes]
    for rows, (running, whole) in zip(options.sizes, found, strict=True):
        print(f"{rows:,} rows: {running:.0f} MiB running, {whole:.0f} with summary and report")
    running, whole = (last / first for first, last in zip(found[0], found[-1], strict=True))
    print(f"The driver's peak grew {running:.2f}x running, {whole:.2f}x in all (target: flat)")


def main():
    parts = (scaling, commits, memory)
    parser = make_parser(__doc__, parts=parts)
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--shards", type=int, default=12, help="for each worker")
    parser.add_argument("--seconds", type=float, default=5, help="that a shard takes")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, encoder = tiny.make_model(folder / "model"), tiny.make_encoder(folder / "encoder")
        corpus, blocklist = write_corpus(folder / "corpus.jsonl", 4), folder / "blocklist"
        assert not invoke(
            "blocklist", "build", "-d", corpus, "-m", model, "-o", blocklist
        ).exit_code
        base = {"model": model, "encoder": encoder, "blocklist": blocklist, "device": "cpu"}
        base |= {"no_context": True, "context_len": 8, "prompt_style": "plain"}
        for part in parts:
            if part.__name__ in options.only:
                part(base, options)


if __name__ == "__main__":
    main()
