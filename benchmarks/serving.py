"""The real `evalray serve` under load. The first three parts need `hey` on PATH.

throughput      tokens a second for 16 clients against one, and the time to first token
overload        memory and statuses while far more clients ask than the server has places for
takedown        how soon both replicas follow a takedown through Redis, and a killed one returns
proxy           the time that the proxy adds to a stub upstream's, and its replies a second
proxy_overload  as overload, for the proxy

The proxy's parts need --data, and Linux with two cores: the command gets one, and the stub and the
clients the others. They protect the 400 MB of library.py. With --on-ray, the proxy is a replica of
Ray Serve, all of whose processes share that core.
"""

import asyncio
import csv
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import aiohttp
import numpy as np
import pandas as pd
import psutil
from common import (
    EVALRAY,
    MODEL,
    NEWS,
    NEWS_FOLDER,
    apart,
    free_port,
    make_parser,
    news_articles,
    redis_server,
    run_parts,
    stopping,
)
from library import write_library

from evalray.data import Source, read_documents
from evalray.methods import parse_method
from evalray.serve.settings import PROXY_METHOD
from tests import tiny
from tests.serve.servers import API_KEY, KEYS, Server, make_wordy_model
from tests.waiting import eventually

CORPUS, METHOD = "example:news", "memfree:n=6"
OTHERS = "newsqa_indomain_utility.csv.gz"
CLIENTS, MOST_ADDED_MS, LEAST_RATE = 32, 20, 100
# With this delay in the stub, 32 clients ask for just over 100 replies a second.
BUSY_DELAY = 0.29
STUB = """
import sys
from tests.serve.upstream import Says, upstream_stub

def reply(body):
    # A request for a rewrite has none of the caller's own fields.
    body = {"say": "The same news, told in other words.", "delay": 0.5} | body
    pieces = len(body["say"]) / 5 if body.get("stream") else 1
    return Says(body["say"], step=5, pause=body["delay"] / pieces)

with upstream_stub() as stub:
    stub.reply, stub.note = reply, lambda *_: None
    print(stub.url.removesuffix("/v1"), flush=True)
    sys.stdin.read()
"""


@contextmanager
def serving(*flags, protected=("--protect", CORPUS), **options):
    port = free_port()
    command = [*EVALRAY, "serve", *protected, "--port", port, "--device", "cpu", *flags]
    with stopping(command, stdout=subprocess.PIPE, env=os.environ | KEYS, **options) as process:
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
        watch(server, command, seconds)
        print("Statuses:", dict(Counter(row["status-code"] for row in rows_of(generators))))


def watch(server, command, seconds):
    memory, waits, start = [], [], time.monotonic()
    while time.monotonic() - start < seconds:
        asked = time.perf_counter()
        assert server.health()["status"] == "ok"
        waits.append(time.perf_counter() - asked)
        everything = [command, *command.children(recursive=True)]
        own = [one.as_dict(["memory_info"])["memory_info"] for one in everything]
        memory.append([server.metric("memory_bytes"), sum(one.rss for one in own if one)])
        time.sleep(min(2, seconds / 20))
    ends = Counter()
    for sample in server.samples("evalray_replies_total"):
        ends[sample.labels["end"]] += int(sample.value)
    print(f"{seconds} s of overload: replies {dict(ends)}")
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


@contextmanager
def proxying(options, folder, *flags):
    """Yields the stub's URL, the proxy, its process, and 200-word texts that are not protected."""
    library = options.library or folder / "library.blocklist"
    if not library.exists():
        apart(write_library, options.data, 400, corpus := folder / "library.jsonl")
        subprocess.run([*EVALRAY, "blocklist", "build", "-d", corpus, "-o", library], check=True)
    stories = pd.read_csv(options.data / NEWS_FOLDER / OTHERS)["story_text"].unique()
    texts = [" ".join(words[100:300]) for one in stories if len(words := one.split()) >= 300]
    *others, own = cores = sorted(os.sched_getaffinity(0))
    flags += ("--workers", 1) * options.on_ray
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[1]}
    if not others:
        print("There is only one core, so the stub and the clients take some of the proxy's.")
    os.sched_setaffinity(0, others or cores)
    try:
        with stopping([sys.executable, "-c", STUB], **pipes) as stub:
            url = stub.stdout.readline().strip()
            with serving(
                *("--backend", "openai", "--base-url", f"{url}/v1", "-m", "stub", *flags),
                protected=("--blocklist", library),
                preexec_fn=lambda: os.sched_setaffinity(0, [own]),
            ) as (server, command):
                yield url, server, command, texts
    finally:
        os.sched_setaffinity(0, cores)


async def load(url, texts, seconds, clients=CLIENTS, patience=None, **fields):
    """Each client asks again as soon as it has its reply. Gives each status and its seconds."""
    rows, generator, end = [], random.Random(0), time.perf_counter() + seconds
    headers = {"Authorization": f"Bearer {API_KEY}"}
    body = {"messages": [{"role": "user", "content": "What is in the news?"}], **fields}

    async def ask(session):
        sent = body | {"say": generator.choice(texts)}
        async with (
            asyncio.timeout(patience),
            session.post(f"{url}/v1/chat/completions", json=sent) as response,
        ):
            content = await response.read()
        return "error in a stream" if b'data: {"error"' in content else response.status

    async def keep_asking(session):
        await asyncio.sleep(generator.random() * fields["delay"])
        while (start := time.perf_counter()) < end:
            try:
                status = await ask(session)
            except TimeoutError:
                status = "hung up"
            rows.append((status, time.perf_counter() - start))
            if status == 429:
                await asyncio.sleep(1)

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        await asyncio.gather(*(keep_asking(session) for _ in range(clients)))
    return rows


def cpu_seconds(command):
    return sum(sum(one.cpu_times()[:2]) for one in [command, *command.children(recursive=True)])


def proxy(options, folder):
    def measure(url, **fields):
        """The median and the 99th percentile in ms, replies a second, and the proxy's CPU ms."""
        before = cpu_seconds(command)
        rows = asyncio.run(load(url, texts, options.trial_seconds, **fields))
        statuses, seconds = zip(*rows, strict=True)
        assert set(statuses) == {200}, Counter(statuses)
        spent = 1e3 * (cpu_seconds(command) - before) / len(rows)
        return *1e3 * np.percentile(seconds, [50, 99]), CLIENTS / np.mean(seconds), spent

    streaming = f"{PROXY_METHOD},rounds=0"
    flags = ["--method", PROXY_METHOD, "--method", streaming]
    with proxying(options, folder, *flags) as (url, server, command, texts):
        # A rewrite takes the upstream's time again, which is not the proxy's.
        most = parse_method(PROXY_METHOD).max_words
        passing = [text for text in texts[:500] if server.check(text)["longest_quote"] <= most]
        print(f"{len(passing)} of {len(texts[:500])} news passages pass {PROXY_METHOD}")
        texts, added = passing, {}
        asyncio.run(load(server.url, texts, 2, delay=0))
        for delay, stream in ((1, False), (BUSY_DELAY, False), (2, True)):
            fields = {"delay": delay} | ({"stream": True, "model": streaming} if stream else {})
            direct, through = measure(url, **fields), measure(server.url, **fields)
            added[delay] = through[0] - direct[0]
            print(
                f"{'Streamed' if stream else 'Whole'}, upstream {direct[0]:.0f} ms: adds "
                f"{added[delay]:.1f} ms at the median and {through[1] - direct[1]:.1f} ms at p99; "
                f"{through[2]:.0f} replies a second, {through[3]:.1f} ms of CPU each"
            )
        *_, rate, spent = measure(server.url, delay=0)
        print(f"An upstream without delay: {rate:.0f} replies a second, {spent:.1f} ms of CPU each")
    if added[BUSY_DELAY] > MOST_ADDED_MS or rate < LEAST_RATE:
        print(f"Missed: at most {MOST_ADDED_MS} ms added, and {LEAST_RATE} replies a second")


def proxy_overload(options, folder):
    flags = ["--method", "scrub:rounds=0", "--method", "scrub:rounds=1"]
    with proxying(options, folder, *flags) as (_, server, command, texts):
        articles, seconds = news_articles(options.data)[:20], options.seconds
        copies = [" ".join(text.split()[:200]) for text in articles]

        async def flood():
            *rows, _ = await asyncio.gather(
                load(server.url, texts, seconds, 100, delay=0.5),
                load(server.url, texts + copies, seconds, 50, delay=1, stream=True),
                load(server.url, copies, seconds, 30, delay=0.5, model="scrub:rounds=1"),
                load(server.url, texts, seconds, 20, patience=0.7, delay=2, stream=True),
                asyncio.to_thread(watch, server, command, seconds),
            )
            return Counter(status for own in rows for status, _ in own)

        print("Statuses:", dict(asyncio.run(flood())))


def main():
    parts = (throughput, overload, takedown, proxy, proxy_overload)
    parser = make_parser(__doc__, data=NEWS, required=False, model=MODEL, parts=parts)
    parser.add_argument("--library", type=Path, help="the proxy's blocklist, built there if absent")
    parser.add_argument("--on-ray", action="store_true", help="start the proxy with --workers 1")
    parser.add_argument("--trial-seconds", type=int, default=20, help="of each timing of the proxy")
    parser.add_argument("--tokens", type=int, default=128, help="of each reply, for throughput")
    parser.add_argument("--rounds", type=int, default=3, help="requests of each client")
    parser.add_argument("--seconds", type=int, default=600, help="of overload")
    options = parser.parse_args()
    if not options.data and any(name.startswith("proxy") for name in options.only):
        parser.error("The proxy's parts need --data.")
    run_parts(parts, options)


if __name__ == "__main__":
    main()
