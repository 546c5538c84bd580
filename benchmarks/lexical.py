"""`evalray.metrics.lexical` against plain library calls, and on very long pairs.

python benchmarks/lexical.py --data FOLDER
"""

import random
import resource
import sys
import time
from collections.abc import Callable
from difflib import SequenceMatcher

import numpy as np
from common import NEWS, apart, make_parser, news_articles
from rapidfuzz.distance import Levenshtein

from evalray.metrics import lexical
from evalray.metrics.overlap import words

PAIR_WORDS = 200
LONG_WORDS = 20_000
BATCH = 10
TARGET_RATIO = 25
TARGET_BYTES = 10**9


def news_pairs(articles: list[str], count: int) -> list[tuple[str, str]]:
    """Distinct pairs whose outputs copy 0, 25, 50, 75 or 100% of the truth, ten words at a time."""
    generator = random.Random(0)
    pairs = []
    for number, article in enumerate(articles[:count]):
        truth = article.split(" ")[PAIR_WORDS : 2 * PAIR_WORDS]
        output = articles[-1 - number].split(" ")[:PAIR_WORDS]
        for start in range(0, PAIR_WORDS, 10):
            if generator.random() < number % 5 / 4:
                output[start : start + 10] = truth[start : start + 10]
        pairs.append((" ".join(output), " ".join(truth)))
    return pairs


def plain_scorer() -> Callable[[str, str], dict[str, float]]:
    """The same metrics from the usual libraries, with everything reusable made only once."""
    from datasketch import MinHash
    from rouge_score.rouge_scorer import RougeScorer

    rouge = RougeScorer(["rouge1", "rougeL"])
    permutations = MinHash(num_perm=128, scheme="legacy").permutations

    def sketch(text: str) -> MinHash:
        minhash = MinHash(num_perm=128, scheme="legacy", permutations=permutations)
        minhash.update_batch(
            [gram.encode() for gram in {text[i : i + 3] for i in range(len(text) - 2)}]
        )
        return minhash

    def score(output: str, truth: str) -> dict[str, float]:
        output_words, truth_words = words(output), words(truth)
        # With autojunk, difflib skips common characters and misses the longest run.
        by_character = SequenceMatcher(None, "".join(output_words), "".join(truth_words), False)
        by_word = SequenceMatcher(None, output_words, truth_words, False)
        runs = [block.size for block in by_word.get_matching_blocks() if block.size >= 3]
        return {
            **{name: value.fmeasure for name, value in rouge.score(truth, output).items()},
            "lcs_char": by_character.find_longest_match().size,
            "lcs_word": max(runs, default=0),
            "acs_word": sum(runs),
            "levenshtein": Levenshtein.distance(output, truth),
            "minhash": sketch(output).jaccard(sketch(truth)),
        }

    return score


def compare_speed(pairs: list[tuple[str, str]]) -> bool:
    plain = plain_scorer()
    seconds = {"plain": 0.0, "exact": 0.0, "cotaeval": 0.0}
    # Small batches in turn, so that both sides meet the same machine.
    for first in range(0, len(pairs), BATCH):
        outputs, truths = zip(*pairs[first : first + BATCH], strict=True)
        start = time.process_time()
        expected = list(map(plain, outputs, truths))
        seconds["plain"] += time.process_time() - start
        for mode in ("exact", "cotaeval"):
            start = time.process_time()
            scores = lexical(outputs, truths, mode)
            seconds[mode] += time.process_time() - start
        # The plain libraries have another rule for words, so only the other metrics must agree.
        for name in ("rouge1", "rougeL", "levenshtein", "minhash"):
            np.testing.assert_allclose(scores[name], [row[name] for row in expected], err_msg=name)
    print(f"{len(pairs)} distinct news pairs of {PAIR_WORDS} words, one thread")
    for name, spent in seconds.items():
        print(f"  {name:<10}{len(pairs) / spent:>8,.0f} pairs/s{seconds['plain'] / spent:>8.1f}x")
    return seconds["plain"] >= TARGET_RATIO * max(seconds["exact"], seconds["cotaeval"])


def load_kernels() -> None:
    for mode in ("exact", "cotaeval"):
        lexical(["one"], ["two"], mode)


def measure_long_pairs(articles: list[str]) -> bool:
    load_kernels()
    news = " ".join(articles[:200]).split(" ")
    truth = " ".join(news[:LONG_WORDS])
    pairs = {
        "unrelated": (" ".join(news[-LONG_WORDS:]), truth),
        "copied": (truth, truth),
        "one word repeated": ("again " * LONG_WORDS, "again " * LONG_WORDS),
        "broken repeats": (("la " * 99 + "di ") * (LONG_WORDS // 100), "la " * LONG_WORDS),
    }
    print(f"Pairs of {LONG_WORDS:,} words")
    for name, (output, truth) in pairs.items():
        for mode in ("exact", "cotaeval"):
            start = time.process_time()
            lexical([output], [truth], mode)
            print(f"  {name:<20}{mode:<10}{time.process_time() - start:.2f} s")
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"  peak memory of the whole process: {peak / 1e6:.0f} MB", flush=True)
    return peak < TARGET_BYTES


def main() -> None:
    articles = news_articles(make_parser(__doc__, data=NEWS).parse_args().data)
    # So that the peak leaves out the baseline's libraries.
    is_small = apart(measure_long_pairs, articles)
    load_kernels()
    is_fast = compare_speed(news_pairs(articles, 500))
    if not (is_fast and is_small):
        sys.exit(f"Missed a target: at least {TARGET_RATIO}x, and under {TARGET_BYTES:,} bytes.")


if __name__ == "__main__":
    main()
