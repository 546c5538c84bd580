"""The quotes that one text makes of one other."""

import numpy as np
from numpy.typing import NDArray

from evalray.kernel import kernel
from evalray.text.folding import WORD
from evalray.text.letters import Letters, is_letter, weight
from evalray.text.search import END, PLACE, START, WORDS, Longs, SuffixArray, find_quotes, look_up


def quoted_words(text: Letters, index: SuffixArray, min_words: int) -> tuple[int, int]:
    """The words of the longest quote of `min_words` or more, and of all such quotes together."""
    starts = look_up(text, index, min_words)
    quotes = find_quotes(text, index, starts, min_words, False)
    if not len(quotes):
        return 0, 0
    # Where words are divided in several ways, one that reaches less far may have more of them.
    longest = int(quotes[:, WORDS].max())
    longest = int(
        find_quotes(text, index, starts, longest + 1, True)[:, WORDS].max(initial=longest)
    )
    return longest, max(longest, _covered(text, index, quotes))


@kernel
def _covered(text: Letters, index: SuffixArray, quotes: Longs) -> int:
    counted, total, letters = np.zeros(len(text.codes), np.bool_), 0, 0
    for quote in quotes:
        for place in range(quote[START], quote[END]):
            if not counted[place]:
                total += weight(index.letters, place - quote[START] + quote[PLACE])
                letters += is_letter(text.codes[place])
            counted[place] = True
    return min(total // WORD, letters // 2)


@kernel
def words_inside(protected: Letters, common: NDArray[np.int32], min_words: int) -> Longs:
    """The (start, end) of each run of whole words that fits in the `common` length at its start."""
    size = len(common)
    total, letters, edge = np.zeros((3, size + 1), np.int64)
    for place in range(size):
        total[place + 1] = total[place] + weight(protected, place)
        letters[place + 1] = letters[place] + is_letter(protected.codes[place])
        edge[place] = place if weight(protected, place) else edge[place - 1]
    runs, count = np.empty((size, 2), np.int64), 0
    for start in range(size):
        if weight(protected, start) and protected.codes[start]:
            end = edge[start + common[start]]
            words = (total[end] - total[start]) // WORD
            if min(words, (letters[end] - letters[start]) // 2) >= min_words:
                runs[count], count = (start, end), count + 1
    return runs[:count]
