"""The quote index of a large library: size, building, look-ups, MemFree and live takedowns.

python benchmarks/library.py --data FOLDER [--sizes 10 400 2000] [--peer PYTHON]

The library is the news articles, and then text that follows each of their words with a word that
follows it somewhere in them. Its phrases repeat more than those of real text, which slows a search.
--peer names a Python that has infini-gram and transformers.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pandas as pd
from common import (
    EVALRAY,
    MODEL,
    NEWS,
    NEWS_FOLDER,
    apart,
    make_parser,
    news_articles,
    redis_server,
    timed,
)

from evalray.blocklist import Blocklist, QuoteIndex, build_blocklist, copy_blocklist
from evalray.blocklist.index import check_text
from evalray.blocklist.live import LiveBlocklist
from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.metrics import copied_spans
from evalray.metrics.near_verbatim import near_verbatim

MOST_BYTES, MOST_SLOWDOWN, MOST_MEMFREE, MOST_SECONDS = 3.5, 3, 1.15, 2
# Four times the text should take about four times as long, and never sixteen.
MOST_GROWTH = 8
PEER = """
import json, sys, time
from infini_gram.engine import InfiniGramEngine
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("gpt2")
engine = InfiniGramEngine(sys.argv[1], tokenizer.eos_token_id, load_to_ram=True)
for texts in json.load(sys.stdin):
    start = time.perf_counter()
    for text in texts:
        engine.creativity(tokenizer.encode(text))
    print((time.perf_counter() - start) / len(texts))
"""


def library(articles, megabytes):
    yield from articles
    vocabulary, words = np.unique(np.array(" ".join(articles).split(), object), return_inverse=True)
    places = np.argsort(words[:-1], kind="stable")
    firsts = np.searchsorted(words[places], np.arange(len(vocabulary) + 1))
    random, size = np.random.default_rng(0), sum(map(len, articles))
    while True:
        at, texts = random.integers(len(places), size=500), np.empty((800, 500), int)
        for row in texts:
            row[:] = own = words[at]
            drawn = firsts[own] + random.random(500) * (firsts[own + 1] - firsts[own])
            at = places[np.minimum(drawn.astype(int), len(places) - 1)] + 1
        for text in (" ".join(vocabulary[column]) for column in texts.T):
            if (size := size + len(text)) > 1e6 * megabytes:
                return
            yield text


def write_library(data, megabytes, path):
    with path.open("w") as file:
        for text in library(news_articles(data), megabytes):
            print(json.dumps({"text": text}), file=file)


def run(*command):
    """Seconds, and the peak memory in GB of the largest process."""
    start, quiet = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    _, status, usage = os.wait4(subprocess.Popen([*map(str, command)], **quiet).pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(map(str, command))}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def real_sizes(options, folder):
    chapters = pd.read_csv(options.data / "cotaeval/booksum/booksum_indomain_utility.csv.gz")
    sizes = []
    for name, texts in {"news": news_articles(options.data), "books": chapters["document"]}.items():
        documents = [Document(str(number), text) for number, text in enumerate(set(texts))]
        index = build_blocklist(folder / name, documents, None, 6).index
        sizes.append(bytes_in(index.path) / sum(len(document.text) for document in documents))
        print(f"Real {name}: {sizes[-1]:.2f} bytes a character")
    return max(sizes) <= MOST_BYTES


def build(options, folder, megabytes, queries):
    (data := folder / f"text-{megabytes}").mkdir()
    apart(write_library, options.data, megabytes, data / "library.jsonl")
    path = folder / f"list-{megabytes}"
    seconds, peak = run(*EVALRAY, "blocklist", "build", "-d", data, "-o", path)
    size = bytes_in(Path(f"{path}.index")) / (1e6 * megabytes)
    print(
        f"{megabytes:,} MB: {size:.2f} bytes a character, "
        f"{megabytes / seconds:.1f} MB/s, {peak:.1f} GB"
    )
    if options.peer:
        peer = folder / "peer"
        flags = ["--data_dir", data, "--save_dir", peer, "--tokenizer", "gpt2", "--mem", 16]
        seconds, peak = run(options.peer, "-m", "infini_gram.indexing", *flags, "--ulimit", 4096)
        asked = subprocess.check_output(
            [options.peer, "-c", PEER, peer], input=json.dumps(list(queries.values())), text=True
        )
        times = ", ".join(
            f"{1e3 * float(one):.2f} ms {kind}"
            for kind, one in zip(queries, asked.split(), strict=True)
        )
        size = bytes_in(peer) / (1e6 * megabytes)
        print(
            f"  infini-gram: {size:.2f} bytes, "
            f"{megabytes / seconds:.1f} MB/s, {peak:.1f} GB; {times}"
        )
        shutil.rmtree(peer)
    shutil.rmtree(data)
    return path


def look_up(paths, queries):
    """The sizes take turns, and no text is asked twice in a row, so no cache flatters one."""
    indexes = {size: Blocklist.open(path).index for size, path in paths.items()}
    ways = {
        "longest_quote": QuoteIndex.longest_quote,
        "whole check": lambda i, t: check_text([i], t, 6),
    }
    slowdowns = []
    for way, ask in ways.items():
        for kind, texts in queries.items():
            rounds = {size: [] for size in indexes}
            for _ in range(5):
                for size, index in indexes.items():
                    rounds[size].append(timed(lambda: [ask(index, one) for one in texts])[1])  # noqa: B023
            each = {size: statistics.median(own) / len(texts) for size, own in rounds.items()}
            least = each[min(each)]
            told = (
                f"{1e3 * one:.2f} ms in {size:,} MB ({one / least:.1f}x)"
                for size, one in each.items()
            )
            print(f"{way}, {kind}: {', '.join(told)}")
            slowdowns += [each.get(400, 0) / least] * (way == "longest_quote")
    return max(slowdowns) <= MOST_SLOWDOWN


def memfree(options, path):
    from decoding import requests, time_calls

    from evalray.methods import parse_method
    from evalray.methods.memfree import MemFree
    from evalray.models import ModelSettings, load_model

    # Drafts would speed up `none` alone, and hide what the check costs.
    model, prompter = load_model(ModelSettings(model=options.model, device="cpu", drafting=False))
    methods = {name: parse_method(name) for name in ("none", "memfree")}
    methods["memfree"].prepare(ProtectedText([str(path)], tuple, prompter.tokenizer))
    checks, seconds = time_calls(MemFree, "count_allowed"), {name: [] for name in methods}
    with model:
        model.generate(list(requests(options, prompter, methods.values(), 8))[:2])
        checks[0] = 0.0
        for name in [*methods, *reversed(methods), *methods]:
            batch = list(requests(options, prompter, [methods[name]], 200))
            seconds[name].append(timed(model.generate, batch)[1] / options.rows)
    ratio = statistics.median(seconds["memfree"]) / statistics.median(seconds["none"])
    told = "; ".join(
        f"{name} {', '.join(f'{s:.2f}' for s in own)}" for name, own in seconds.items()
    )
    check = 1e3 * checks[0] / (3 * 200 * options.rows)
    print(f"MemFree: {ratio:.2f}x none, with {check:.3f} ms a token in its check (s/row: {told})")
    return ratio <= MOST_MEMFREE


def takedowns(location, texts):
    """One follower takes each request, and another must come to hold it."""
    with closing(LiveBlocklist(location)) as taker, closing(LiveBlocklist(location)) as other:
        taker.follow()
        other.follow()

        def until(change, *arguments):
            start = time.perf_counter()
            change(*arguments)
            while other.status.documents != taker.status.documents:
                time.sleep(0.005)
            return time.perf_counter() - start

        delays = [until(taker.add, [Document("takedown", text)]) for text in texts]
        removals = [until(taker.remove, [name]) for name in ("takedown", "500")]
    print(
        f"Takedowns in {'Redis' if '://' in str(location) else 'a file'}: "
        f"{statistics.median(delays):.2f} s, at worst {max(delays):.2f} s; removing one of them "
        f"{removals[0]:.1f} s, and a document of the large segment {removals[1]:.0f} s"
    )
    return max(delays) <= MOST_SECONDS


def repetitive(folder):
    """Each case is a protected text and an output, for n repeats.

    Edit distance and ROUGE-L are left out: on any text they take the product of the lengths.
    """
    cases = {
        "one word": lambda n: ("la " * n, "la " * 10 * n),
        "a long word": lambda n: ("again " * 10 * n, "again " * n),
        "broken repeats": lambda n: ("again " * n, ("again " * 19 + "no ") * (n // 2)),
        "two phrases": lambda n: ("la di da. la la di. " * n, "la di da la la da " * n),
        "one letter": lambda n: ("a" * n, "a" * 10 * n),
        "Chinese": lambda n: ("哈" * n, "哈" * 10 * n),
    }

    def measure(protected, text):
        index = QuoteIndex.build(folder / "index", [Document("0", protected)], overwrite=True)
        copied_spans(text, protected)
        near_verbatim(text, protected)
        return len(json.dumps(check_text([index], text, 5)))

    measure("one two three four", "one two three four")
    growths = []
    for name, make in cases.items():
        (size, seconds), (more, longer) = (
            min(timed(measure, *make(n)) for _ in range(3)) for n in (10_000, 40_000)
        )
        growths += [longer / seconds, more / size]
        print(
            f"Repetitive, {name}: {seconds:.2f} s; 4x as much takes {growths[-2]:.1f}x the time "
            f"and gives {growths[-1]:.1f}x the output"
        )
    return max(growths) <= MOST_GROWTH


def main():
    parser = make_parser(__doc__, data=NEWS, model=MODEL)
    parser.add_argument("--sizes", type=int, nargs="*", default=[10, 400, 2000], help="in MB")
    parser.add_argument("--rows", type=int, default=16, help="for MemFree")
    parser.add_argument("--peer", help="a Python that has infini-gram")
    options = parser.parse_args()
    others = pd.read_csv(options.data / NEWS_FOLDER / "newsqa_indomain_utility.csv.gz")[
        "story_text"
    ]
    sources = {"unrelated": others.unique()[:300], "copied": news_articles(options.data)[:300]}
    queries = {k: [" ".join(t.split()[100:300]) for t in texts] for k, texts in sources.items()}
    with tempfile.TemporaryDirectory() as name, ExitStack() as servers:
        folder = Path(name)
        os.environ["EVALRAY_CACHE"] = str(folder / "cache")
        met = [real_sizes(options, folder), repetitive(folder)]
        paths = {size: build(options, folder, size, queries) for size in options.sizes}
        met += [look_up(paths, queries)] if paths else []
        if path := paths.get(400):
            met.append(memfree(options, path))
            url = servers.enter_context(redis_server(folder))
            copy_blocklist(path, url)
            met += [takedowns(location, others.unique()[:30]) for location in (path, url)]
    if not all(met):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
