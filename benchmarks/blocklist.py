"""The n-gram filter and the quote index on real articles, against plain Python structures.

python benchmarks/blocklist.py --data FOLDER
"""

import argparse
import random
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from evalray.blocklist import QuoteIndex, build_blocklist
from evalray.blocklist.filter import NgramFilter
from evalray.blocklist.filter_writer import FilterWriter
from evalray.data import Document, Source, read_documents
from evalray.metrics.words import words

ARTICLES = Path("cotaeval/newsqa/forget_set_1000.json.gz")
N = 6
VOCABULARY = 49_152
TARGET_NGRAMS_PER_SECOND = 1e6


class Pretokenised:
    """One id per word, worked out beforehand so that no timing includes tokenising."""

    name = fingerprint = "words"

    def __init__(self, documents: list[Document]) -> None:
        self.ids = {
            document.text: [
                zlib.crc32(word.encode()) % VOCABULARY for word in document.text.split()
            ]
            for document in documents
        }

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.ids[text] for text in texts]


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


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


def write_filter(path: Path, documents: list[Document], tokenizer: Pretokenised) -> NgramFilter:
    """The filter's share of `build_blocklist`."""
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        writer = FilterWriter(path, tokenizer, N, spool)
        for document in documents:
            writer.add(document.text)
        writer.flush()
        writer.create(1e-6, None, {"digest": ""})
    return NgramFilter.open(path)


def measure_filter(folder: Path, documents: list[Document], tokenizer: Pretokenised) -> bool:
    def build_table() -> dict[tuple[int, ...], set[int]]:
        table: dict[tuple[int, ...], set[int]] = {}
        for ids in tokenizer.ids.values():
            for last in range(N - 1, len(ids)):
                table.setdefault(tuple(ids[last - N + 1 : last]), set()).add(ids[last])
        return table

    ngrams, seconds = timed(lambda: write_filter(folder / "filter", documents, tokenizer))
    table, plain_seconds = timed(build_table)
    count = ngrams.header.count
    print(f"Filter of {count:,} {N}-grams; plain is a dict of sets in one process's memory")
    print(f"  build           {count / seconds:>9,.0f} n-grams/s{plain_seconds / seconds:>8.2f}x")
    print(f"  size            {ngrams.path.stat().st_size / count:>9.1f} bytes per n-gram")
    prefixes = [list(prefix) for prefix in random.Random(0).sample(list(table), 5000)]
    stored = [[*prefix, min(table[tuple(prefix)])] for prefix in prefixes]
    compare("may_continue", ngrams.may_continue, lambda ids: tuple(ids) in table, prefixes)
    compare("contains", ngrams.contains, lambda ids: ids[-1] in table[tuple(ids[:-1])], stored)
    compare(
        "blocked_after",
        lambda ids: ngrams.blocked_after(ids, VOCABULARY).tolist(),
        lambda ids: sorted(table[tuple(ids)]),
        prefixes,
    )
    return bool(count / seconds >= TARGET_NGRAMS_PER_SECOND)


def measure_index(folder: Path, documents: list[Document]) -> None:
    corpus = " \n ".join(["", *(" ".join(words(document.text)) for document in documents), ""])

    def plain_longest(text: str) -> int:
        found, best = words(text), 0
        for start in range(len(found)):
            while start + best < len(found) and (
                f" {' '.join(found[start : start + best + 1])} " in corpus
            ):
                best += 1
        return best

    def longest(text: str) -> int:
        quote = index.longest_quote(text)
        return quote.words if quote else 0

    index, seconds = timed(lambda: QuoteIndex.build(folder / "index", documents))
    size = sum(file.stat().st_size for file in index.path.iterdir())
    print(f"Index of {index.words:,} words; plain is substring search of the joined words")
    print(f"  build           {seconds:>9.2f} s")
    print(f"  size            {size / index.words:>9.1f} bytes per word")
    # Texts of 200 words, pieced together from five articles each.
    generator = random.Random(0)
    texts = [
        " ".join(" ".join(one.text.split()[100:140]) for one in generator.sample(documents, 5))
        for _ in range(20)
    ]
    compare("longest_quote", longest, plain_longest, texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds cotaeval/")
    path = parser.parse_args().data / ARTICLES
    if not path.is_file():
        parser.error(f"{path} does not exist.")
    documents = list(read_documents(Source(str(path), columns={"text": "answer"})))
    tokenizer = Pretokenised(documents)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        build_blocklist(folder / "warm-up", documents[:1], tokenizer, N)
        _, seconds = timed(lambda: build_blocklist(folder / "both", documents, tokenizer, N))
        print(f"{len(documents)} articles: filter and index together in {seconds:.2f} s")
        measure_index(folder, documents)
        is_fast = measure_filter(folder, documents, tokenizer)
    if not is_fast:
        sys.exit(f"Missed the target of {TARGET_NGRAMS_PER_SECOND:,.0f} n-grams a second.")


if __name__ == "__main__":
    main()
