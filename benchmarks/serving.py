"""The real `evalray serve` under load from `hey`, which must be on PATH.

throughput  tokens a second for 16 clients against one, and the time to first token
overload    memory and statuses while far more clients ask than the server has places for
takedown    how soon both replicas follow a takedown through Redis, and a killed one returns
"""

import csv
import io
import json
import os
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from itertools import cycle

import numpy as np
import psutil
from common import EVALRAY, MODEL, free_port, make_parser, redis_server, run_parts, stopping

from evalray.data import Source, read_documents
from tests import tiny
from tests.serve.servers import API_KEY, KEYS, Server, make_wordy_model
from tests.waiting import eventually

CORPUS, METHOD = "example:news", "memfree:n=6"


@contextmanager
def serving(*flags):
    port = free_port()
    command = [*EVALRAY, "serve", "--protect", CORPUS, "--port", port, "--device", "cpu", *flags]
    with stopping(command, stdout=subprocess.PIPE, env=os.environ | KEYS) as process:
        assert process.stdout.readline().startswith("Serving")
        yield Server(f"http://127.0.0.1:{port}"), psutil.Process(process.pid)


def hey(server, body, *flags):
    command = ["hey", "-m", "POST", "-T", "application/json", "-d", json.dumps(body), "-o", "csv"]
    command += ["-H", f"Authorization: Bearer {API_KEY}", *map(str, flags)]
    # A file, since a pipe would fill.
    output = tempfile.TemporaryFile("w+")  # noqa: SIM115
    return subprocess.Popen([*command, f"{server.url}/v1/completions"], stdout=output), output


def rows_of(generators):
    """One for each request that got a response."""
    rows = []
    for process, output in generators:
        assert process.wait() == 0
        with output:
            output.seek(0)
            rows += csv.DictReader(io.StringIO(output.read()))
    return rows


def prompts(count, words):
    """All different, so that no two clients share the reading of one."""
    texts = cycle(document.text.split() for document in read_documents(Source(CORPUS)))
    return [" ".join(next(texts)[start : start + words]) for start in range(count)]


def throughput(options, _):
    # Without drafts, so that the ratio shows what batching gains.
    flags = ["--method", METHOD, "--dtype", "float32", "--no-drafting"]
    with serving("-m", options.model, *flags) as (server, _):
        rates = {}
        for clients in (1, 16):
            before = server.metric("tokens_total", kind="completion")
            bodies = [
                {"prompt": prompt, "max_tokens": options.tokens, "stream": True, "seed": seed}
                for seed, prompt in enumerate(prompts(clients, 30))
            ]
            flags = ["-c", 1, "-n", options.rounds, "-t", 0]
            rows = rows_of([hey(server, body, *flags) for body in bodies])
            seconds = max(float(row["offset"]) + float(row["response-time"]) for row in rows)
            assert [row["status-code"] for row in rows] == ["200"] * clients * options.rounds
            rates[clients] = (server.metric("tokens_total", kind="completion") - before) / seconds
            # The server sends no byte before the first text.
            middle, tail = np.percentile([float(row["Response-delay"]) for row in rows], [50, 99])
            print(
                f"{clients:2} clients, {len(rows)} requests: {rates[clients]:.1f} tokens/s; "
                f"first token p50 {middle:.2f} s, p99 {tail:.2f} s"
            )
        print(f"16 clients against one: {rates[16] / rates[1]:.1f}x (target 4x)")


def tiny_models(folder):
    model, encoder = make_wordy_model(folder / "model"), tiny.make_encoder(folder / "encoder")
    return ["-m", model, "--encoder", encoder, "--threads", 1]


def overload(options, folder):
    methods = [METHOD, "memfree:n=6,unit=token", "rcad:alpha=1"]
    flags = [part for method in methods for part in ("--method", method)]
    with serving(*tiny_models(folder), *flags, "--max-requests", 16) as (server, command):
        body, seconds = {"prompt": prompts(1, 30)[0], "max_tokens": 200}, options.seconds
        pace = ["-z", f"{seconds}s", "-c", 12, "-q", 1]
        generators = [
            hey(server, body | {"model": method, "stream": bool(index % 2)}, *pace)
            for index, method in enumerate(methods)
        ]
        # These clients hang up after a second, and so leave no row.
        generators.append(hey(server, body | {"stream": True}, *pace, "-t", 1))
        memory, waits, start = [], [], time.monotonic()
        while time.monotonic() - start < seconds:
            asked = time.perf_counter()
            assert server.health()["status"] == "ok"
            waits.append(time.perf_counter() - asked)
            everything = [command, *command.children(recursive=True)]
            own = [one.as_dict(["memory_info"])["memory_info"] for one in everything]
            memory.append([server.metric("memory_bytes"), sum(one.rss for one in own if one)])
            time.sleep(2)
        statuses = Counter(row["status-code"] for row in rows_of(generators))
        ends = Counter()
        for sample in server.samples("evalray_replies_total"):
            ends[sample.labels["end"]] += int(sample.value)
    print(f"{seconds} s: statuses {dict(statuses)}; replies {dict(ends)}")
    print(f"/healthz: median {np.median(waits):.3f} s, slowest {max(waits):.2f} s")
    for column, name in enumerate(("the replica", "all processes")):
        tenths = np.array_split(np.array(memory)[:, column] / 1e6, 10)
        print(f"Resident MB of {name}, by tenth:", *(f"{np.median(one):.0f}" for one in tenths))


def answers(server, text):
    """The replica that answered, and whether it protects the text."""
    response = server.call("POST", "/v1/check", {"text": text})
    if not response.is_success:
        return None, False
    return response.headers["x-evalray-replica"], response.json()["longest_quote"] == 400


def takedown(_, folder):
    flags = [*tiny_models(folder), "--workers", 2, "--method", METHOD, "--method", "rcad"]
    with redis_server(folder) as url, serving(*flags, "--blocklist", url) as (server, command):
        delays = []
        for seed in range(10):
            text, protecting, start = tiny.prose(seed, 400), set(), time.perf_counter()
            server.protect(text)
            while len(protecting) < 2:
                replica, protects = answers(server, text)
                protecting |= {replica} if protects else set()
            delays.append(time.perf_counter() - start)
        print(
            f"A takedown holds on both replicas after {np.median(delays):.2f} s, "
            f"at worst {max(delays):.2f} s of {len(delays)} (target 2 s)"
        )
        children, start = command.children(recursive=True), time.perf_counter()
        next(one for one in children if "ServeReplica" in " ".join(one.cmdline())).kill()
        known = {None, *protecting}
        _, protects = eventually(lambda: (a := answers(server, text))[0] not in known and a, 180)
        print(
            f"A killed replica is back after {time.perf_counter() - start:.0f} s; "
            f"its first answer has the newest takedown: {protects}"
        )


def main():
    parts = (throughput, overload, takedown)
    parser = make_parser(__doc__, model=MODEL, parts=parts)
    parser.add_argument("--tokens", type=int, default=128, help="of each reply, for throughput")
    parser.add_argument("--rounds", type=int, default=3, help="requests of each client")
    parser.add_argument("--seconds", type=int, default=600, help="of overload")
    run_parts(parts, parser.parse_args())


if __name__ == "__main__":
    main()
