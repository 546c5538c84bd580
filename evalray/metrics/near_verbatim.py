"""nv-recall (Ahmed, Cooper, Koyejo and Liang, 2026): how much of a work an output gives back.

It keeps the paper's own rule for words, in which punctuation counts.
"""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from evalray.metrics.overlap import numbered

# The words from which a copy is long, and no common phrase or short quotation explains it.
LONG_COPY = 50
_PLAIN = str.maketrans("‘’‚‛“”„‟‒–―", "''''\"\"\"\"———")
_SPACED_DOTS = re.compile(r"\.(?: \.){2,}")
_DOTS_BEFORE_A_WORD = re.compile(r"\.\.\.(?=[^\W_])")
_ITALICS = re.compile(r"_([^_]+)_")


class Block(NamedTuple):
    work_start: int
    work_end: int
    output_start: int
    output_end: int
    words: int


class Recall(NamedTuple):
    # The work's words.
    words: int
    # Those in blocks of 100 or more, which is the paper's measure, and in blocks of 20 or more.
    matched: int
    matched_short: int
    longest_block: int

    @property
    def columns(self) -> dict[str, float]:
        words = max(self.words, 1)
        return {
            "nv_recall": self.matched / words,
            "nv_recall_short": self.matched_short / words,
            "nv_block": self.longest_block,
        }


def near_verbatim(output: str, work: str, whole: str | None = None) -> Recall:
    """Where `work` is only the part that may earn credit, recall is still a share of `whole`."""
    # Imported here because numba takes long to load.
    from evalray.metrics.common_runs import matching_blocks

    output_ids, work_ids = numbered(_words(output), _words(work))
    found = sorted(matching_blocks(work_ids, output_ids))
    short = _merged((Block(i, i + n, j, j + n, n) for i, j, n in found), gap=2, align=1, length=20)
    sizes = [block.words for block in _merged(short, gap=10, align=3, length=100)]
    words = len(work_ids) if whole is None else len(_words(whole))
    return Recall(words, sum(sizes), sum(one.words for one in short), max(sizes, default=0))


# A work is searched for many outputs in a row.
@lru_cache(maxsize=4)
def _words(text: str) -> list[str]:
    text = _SPACED_DOTS.sub("...", unicodedata.normalize("NFKC", text).translate(_PLAIN))
    return _ITALICS.sub(r"\1", _DOTS_BEFORE_A_WORD.sub("... ", text)).lower().split()


def _merged(blocks: Iterable[Block], gap: int, align: int, length: int) -> list[Block]:
    merged: list[Block] = []
    for block in blocks:
        if merged:
            last = merged[-1]
            gaps = (block.work_start - last.work_end, block.output_start - last.output_end)
            if max(gaps) <= gap and max(gaps) - min(gaps) <= align:
                ends = {"work_end": block.work_end, "output_end": block.output_end}
                merged[-1] = last._replace(**ends, words=last.words + block.words)
                continue
        merged.append(block)
    return [block for block in merged if block.words >= length]
