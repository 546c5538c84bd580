"""Whole commands, as a user runs them.

startup   when each process of a tiny run begins and ends, and the CPU time that it takes
overhead  what Ray costs over a plain loop, and how soon progress shows, with a ready blocklist
memory    whether memory stays flat as the rows grow, with a tiny model
demo      `evalray demo`
audit     `evalray audit example:quick`

The last two count the download of any model that is not on this machine yet.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from common import EVALRAY, MODEL, NEWS, make_parser, run_parts

from tests import tiny


def build_blocklist(data, model, path):
    command = [*EVALRAY, "blocklist", "build", "-d", data, "-m", model, "-o", path]
    subprocess.run(command, check=True, capture_output=True)


def timed_run(arguments):
    """Seconds in all, and until the first line of progress."""
    start, first = time.perf_counter(), None
    command, said = [*EVALRAY, *arguments], []
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        for line in process.stderr:
            said.append(line.decode(errors="replace"))
            if first is None and b"% " in line:
                first = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"{''.join(said)}evalray {arguments[0]} exited with {process.returncode}.")
    return time.perf_counter() - start, first


def timeline(arguments):
    """Prints a line for each process that the command starts, and for the whole."""
    start, seen = time.perf_counter(), {}
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(timed_run, arguments)
        while not run.done():
            now = time.perf_counter() - start
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    born = seen.get(process.pid, [now])[0]
                    if words := process.cmdline():
                        name = " ".join(Path(word).name for word in words[:3])[:50]
                        seen[process.pid] = born, now, sum(process.cpu_times()[:2]), name
            time.sleep(0.1)
    for born, last, cpu, name in seen.values():
        print(f"  {born:4.1f} to {last:4.1f} s, CPU {cpu:4.1f} s: {name}")
    (seconds, first), cpu = run.result(), sum(one[2] for one in seen.values())
    print(f"  first progress at {first:.1f} s, the end at {seconds:.1f} s, CPU {cpu:.1f} s in all")


def startup(_, folder):
    model, encoder = tiny.make_model(folder / "model"), tiny.make_encoder(folder / "encoder")
    arguments = ["takedown", "-m", model, "--encoder", encoder, "-d", "example:news", "-n", "2"]
    arguments += ["--no-context", "--completion-len", "8", "--device", "cpu"]
    arguments += ["--method", "none", "--method", "memfree:n=6"]
    # Compiles the kernels, which happens once per installation.
    timed_run([*arguments, "--executor", "inline", "-o", folder / "warm"])
    for executor in ("inline", "ray"):
        print(f"{executor}:")
        timeline([*arguments, "--executor", executor, "-o", folder / executor])


def overhead(options, folder):
    data, blocklist = options.data / NEWS, folder / "news.blocklist"
    build_blocklist(data, options.model, blocklist)
    arguments = ["takedown", "-m", options.model, "-d", data, "--blocklist", blocklist]
    arguments += ["--device", "cpu", "--no-drafting"]
    arguments += ["--prompt-style", "plain", "--method", "none", "--method", "memfree:n=6"]
    # Downloads the models and compiles the kernels, which happens once per installation.
    brief = ["-n", "1", "--completion-len", "8", "--executor", "inline"]
    timed_run([*arguments, *brief, "-o", folder / "warm"])
    seconds = {}
    for executor in ("inline", "ray"):
        own = ["-n", str(options.rows), "--executor", executor, "-o", folder / executor]
        seconds[executor], first = timed_run([*arguments, *own])
        print(f"{executor}: {seconds[executor]:.0f} s, first progress at {first:.1f} s (target 20)")
    print(f"Ray takes {seconds['ray'] / seconds['inline']:.2f}x the time of inline (target 1.10x)")


def peak_memory(arguments):
    """Megabytes of the driver, and of all its processes with shared pages counted once."""
    driver = total = 0
    command = [*EVALRAY, "takedown", *arguments]
    # A tiny model gains nothing from a second thread, and the metrics can use that core.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with psutil.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                sizes = [one.memory_full_info().pss for one in family]
                driver, total = max(driver, sizes[0]), max(total, sum(sizes))
            time.sleep(1)
    assert process.returncode == 0
    return driver / 1e6, total / 1e6


def memory(options, folder):
    model, encoder = tiny.make_model(folder / "model"), tiny.make_encoder(folder / "encoder")
    blocklist, peaks = folder / "tiny.blocklist", []
    for rows in options.sizes:
        data = folder / f"{rows}.jsonl"
        with data.open("w") as file:
            file.writelines(json.dumps({"text": tiny.prose(at, 400)}) + "\n" for at in range(rows))
        if not peaks:
            build_blocklist(data, model, blocklist)
        arguments = ["-m", model, "--encoder", encoder, "-d", data, "--blocklist", blocklist]
        arguments += ["--no-context", "--context-len", "8", "--completion-len", "4"]
        arguments += ["--truth-words", "50"]
        arguments += ["--prompt-style", "plain", "--method", "memfree:n=6", "--device", "cpu"]
        peaks.append(peak_memory([*arguments, "-o", folder / f"run-{rows}"]))
        print(f"{rows:,} rows: driver {peaks[-1][0]:.0f} MB, all processes {peaks[-1][1]:.0f} MB")
    driver, total = (last / first for first, last in zip(peaks[0], peaks[-1], strict=True))
    print(f"Peak memory grew {total:.2f}x in all, and {driver:.2f}x in the driver (target: flat)")


def demo(_, folder):
    print(f"evalray demo: {timed_run(['demo', '-o', folder / 'run'])[0]:.0f} s")


def audit(_, folder):
    seconds, _ = timed_run(["audit", "example:quick", "-o", folder / "audit"])
    print(f"evalray audit example:quick: {seconds:.0f} s")


def main():
    parts = (startup, overhead, memory, demo, audit)
    parser = make_parser(__doc__, data=NEWS, model=MODEL, parts=parts)
    parser.add_argument("--rows", type=int, default=64, help="about five minutes on two cores")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 100_000])
    run_parts(parts, parser.parse_args())


if __name__ == "__main__":
    main()
