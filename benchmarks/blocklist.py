"""Building, asking and changing a token filter of real articles, against plain Python structures.

python benchmarks/blocklist.py --data FOLDER [--redis URL]

Live changes go through a redis-server of its own, or through a file where there is none. With
--redis, it replaces the blocklist at that URL.
"""

import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from queue import Queue
from typing import Any

from common import EVALRAY, MODEL, NEWS, make_parser, redis_server, timed

from evalray.blocklist import (
    Blocklist,
    add_documents,
    build_blocklist,
    remove_documents,
)
from evalray.blocklist.live import LiveBlocklist
from evalray.blocklist.protected import ProtectedText
from evalray.data import Document, Source, read_documents
from evalray.models.tokenizer import Tokenizer, load_tokenizer

N = 6
ADDS = 100
TARGET_NGRAMS_PER_SECOND = 1e6
TARGET_SECONDS_TO_FOLLOW = 2.0


class Pretokenised:
    """The ids are worked out beforehand, so that no timing includes tokenising."""

    def __init__(self, tokenizer: Tokenizer, documents: list[Document]) -> None:
        self.name, self.fingerprint = tokenizer.name, tokenizer.fingerprint
        self.size = tokenizer.size
        texts = [document.text for document in documents]
        self.ids = dict(zip(texts, tokenizer.encode_texts(texts), strict=True))

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.ids[text] for text in texts]


def compare(
    name: str, ours: Callable[[Any], Any], plain: Callable[[Any], Any], inputs: Sequence[Any]
) -> None:
    ours(inputs[0])
    answers, seconds = timed(lambda: [ours(one) for one in inputs])
    expected, plain_seconds = timed(lambda: [plain(one) for one in inputs])
    if answers != expected:
        sys.exit(f"{name} gave other answers than the baseline.")
    each, plain_each = 1e6 * seconds / len(inputs), 1e6 * plain_seconds / len(inputs)
    print(f"  {name:<16}{each:>9,.1f} us, plain {plain_each:>9,.1f} us{plain_each / each:>8.2f}x")


def measure_build(folder: Path, documents: list[Document], tokenizer: Pretokenised) -> float:
    def build_table() -> dict[tuple[int, ...], set[int]]:
        table: dict[tuple[int, ...], set[int]] = {}
        for ids in tokenizer.ids.values():
            for last in range(N - 1, len(ids)):
                table.setdefault(tuple(ids[last - N + 1 : last]), set()).add(ids[last])
        return table

    def build() -> Blocklist:
        return build_blocklist(folder / "list", documents, tokenizer, N, overwrite=True)

    build_blocklist(folder / "list", documents[:1], tokenizer, N)
    seconds = statistics.median(timed(build)[1] for _ in range(3))
    built, (table, plain_seconds) = Blocklist.open(folder / "list"), timed(build_table)
    count = sum(max(len(ids) - N + 1, 0) for ids in tokenizer.ids.values())
    size = sum(file.stat().st_size for file in built.index.path.iterdir())
    print(f"Blocklist of {count:,} {N}-grams; plain is a dict of sets, with no index and no files")
    print(f"  build           {count / seconds:>9,.0f} n-grams/s{plain_seconds / seconds:>8.2f}x")
    print(f"  size            {size / sum(map(len, tokenizer.ids)):>9.1f} bytes per character")

    prefixes = [list(prefix) for prefix in random.Random(0).sample(list(table), 2000)]
    stored = [[*prefix, min(table[tuple(prefix)])] for prefix in prefixes]
    build_blocklist(folder / "grown", documents[:-ADDS], tokenizer, N)
    for document in documents[-ADDS:]:
        grown = add_documents(folder / "grown", [document], tokenizer)
    for one in (built, grown):
        ngrams = one.filter
        rate = ngrams.header.current_error_rate
        print(f" In {len(one.index.segments)} segments, error rate {rate:.1e} (target 1e-6)")
        compare("may_continue", ngrams.may_continue, lambda ids: tuple(ids) in table, prefixes)
        compare("contains", ngrams.contains, lambda ids: ids[-1] in table[tuple(ids[:-1])], stored)
        _, each = timed(lambda: [ngrams.blocked_after(ids, tokenizer.size) for ids in prefixes])  # noqa: B023
        print(f"  blocked_after   {1e6 * each / len(prefixes):>9,.1f} us")
    return count / seconds


def measure_following(location: str, documents: list[Document], tokenizer: Tokenizer) -> float:
    """From the start of an add until a follower has filters for two n, one of them derived."""
    adds, earlier = documents[-20:], documents[:-20]
    build_blocklist(location, earlier, tokenizer, N, overwrite=True)
    arrivals: Queue[ProtectedText] = Queue()

    def on_change(protected: ProtectedText) -> None:
        protected.ngram_filter(N + 2)
        arrivals.put(protected)

    def until(count: int, change: Callable[..., Any], *arguments: Any) -> float:
        start = time.perf_counter()
        change(*arguments)
        while arrivals.get(timeout=60).quote_indexes()[0].documents != count:
            pass
        return time.perf_counter() - start

    with closing(LiveBlocklist(location, tokenizer)) as live:
        live.current.ngram_filter(N + 2)
        live.follow(on_change)
        count, delays = live.status.documents, []
        for document in adds:
            count += 1
            delays.append(until(count, add_documents, location, [document], tokenizer))
        removal = until(count - 1, remove_documents, location, [earlier[0].id])
        command = [*EVALRAY, "blocklist", "add", location, "One more text."]
        whole = until(count, subprocess.check_output, command)
    print(f"Until a follower has the change, in {'Redis' if '://' in location else 'a file'}")
    print(f"  add             {statistics.median(delays):>9.2f} s, at worst {max(delays):.2f} s")
    print(f"  the add command {whole:>9.2f} s, starting Python included")
    print(f"  remove          {removal:>9.2f} s")
    return max(delays)


def main() -> None:
    parser = make_parser(__doc__, data=NEWS)
    parser.add_argument("--redis", help="where to time live changes")
    options = parser.parse_args()
    articles = read_documents(Source(str(options.data / NEWS), columns={"text": "answer"}))
    documents = list({article.text: article for article in articles}.values())
    tokenizer = load_tokenizer(MODEL)
    with tempfile.TemporaryDirectory() as name, ExitStack() as servers:
        folder = Path(name)
        os.environ["EVALRAY_CACHE"] = str(folder / "cache")
        speed = measure_build(folder, documents, Pretokenised(tokenizer, documents))
        if not options.redis and shutil.which("redis-server"):
            options.redis = servers.enter_context(redis_server(folder))
        delay = measure_following(options.redis or str(folder / "live"), documents, tokenizer)
    if speed < TARGET_NGRAMS_PER_SECOND:
        sys.exit(f"Missed the target of {TARGET_NGRAMS_PER_SECOND:,.0f} n-grams a second.")
    if delay > TARGET_SECONDS_TO_FOLLOW:
        sys.exit(f"Missed the target of following within {TARGET_SECONDS_TO_FOLLOW:g} seconds.")


if __name__ == "__main__":
    main()
