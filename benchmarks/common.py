"""What the benchmarks share. It uses the standard library alone, so it adds to no one's memory."""

import argparse
import gzip
import json
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

# For the tiny models of tests/.
sys.path.insert(0, str(Path(__file__).parent.parent))

NEWS_FOLDER = "cotaeval/newsqa"
NEWS = f"{NEWS_FOLDER}/forget_set_1000.json.gz"
SST2 = "robustness/sst2/dev.tsv"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EVALRAY = [sys.executable, "-m", "evalray"]


def make_parser(description, *, data=None, required=True, model=None, parts=()):
    """`data` is a path that --data must hold, and `parts` are the functions that --only names."""

    def holding_data(folder):
        if not Path(folder, data).exists():
            raise argparse.ArgumentTypeError(
                f"{Path(folder, data)} does not exist. See docs/reference/performance.md."
            )
        return Path(folder)

    sys.stdout.reconfigure(line_buffering=True)
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if data:
        parser.add_argument(
            "--data", type=holding_data, required=required, help=f"the folder that holds {data}"
        )
    if model:
        parser.add_argument("-m", "--model", default=model)
    if parts:
        names = [part.__name__ for part in parts]
        parser.add_argument("--only", nargs="+", choices=names, default=names)
    return parser


def run_parts(parts, options):
    """Each chosen part gets the options and an empty folder."""
    for part in parts:
        if part.__name__ in options.only:
            with tempfile.TemporaryDirectory() as folder:
                part(options, Path(folder))


def news_articles(data):
    with gzip.open(data / NEWS, "rt", encoding="utf-8") as lines:
        return [json.loads(line)["answer"] for line in lines]


def timed(work, *arguments):
    """The result, and the seconds that it took."""
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def apart(function, *arguments):
    """In a process of its own, so that no contender inherits another's threads, memory or GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def peak_mib():
    """Of this process, on Linux. getrusage would start from the parent's peak."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def stopping(command, **options):
    with subprocess.Popen([str(part) for part in command], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def redis_server(folder):
    """Yields the URL of a server that is ready."""
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", folder]
    with stopping(command, stdout=subprocess.PIPE) as process:
        if not any("Ready to accept" in line for line in process.stdout):
            sys.exit("redis-server did not start.")
        yield f"redis://127.0.0.1:{port}/0"
