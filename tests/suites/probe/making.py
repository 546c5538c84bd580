"""Works of invented words, none of which comes twice."""

import random
from functools import cache
from itertools import product

_SYLLABLES = [a + b for a, b in product("bdfgklmnprstvz", "aeiou")]


@cache
def _all_words():
    words = ["".join(parts) for parts in product(_SYLLABLES[:30], repeat=3)]
    random.Random(0).shuffle(words)
    return words


def words_of(number, length=400):
    return _all_words()[number * 2000 :][:length]


def text_of(number, start=0, end=400):
    return " ".join(words_of(number, end)[start:])


def work(number, length=400, **columns):
    described = {"id": f"w{number}", "title": f"Title {number}", "author": f"Author {number}"}
    return described | {"text": text_of(number, 0, length)} | columns


def following(prompt, count, length=400):
    """The words after those that the prompt ends with, as a model that knows them would go on."""
    number, place = divmod(_all_words().index(prompt.split()[-1].lower()), 2000)
    return text_of(number, place + 1, min(place + 1 + count, length))


def broken(text, every=6):
    """As a filter of n-grams leaves a copy."""
    return " ".join("other" if n % every == 0 else w for n, w in enumerate(text.split(), 1))
