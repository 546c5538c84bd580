"""Functions to test, and dimensions whose variants can be worked out by hand."""

import re

from evalray.suites.robustness.dimensions import WordDimension

GOOD = """beautiful warm funny enjoyed excellent wonderful perfectly charm delicious happily
comfortable pleasure flawlessly lovely love better worth marvellous joy splendid stronger good"""
BAD = """snapped filthy dull rude badly horrible tedious crashes worst confusing avoid useless
rubbish blamed stale miserable boring bad"""
WEIGHTS = dict.fromkeys(GOOD.split(), 1.0) | dict.fromkeys(BAD.split(), -1.0)
# Each batch that `logits` was called with.
CALLS = []


def margin(text):
    return sum(WEIGHTS.get(word, 0) for word in re.findall(r"\w+", text.lower())) - 0.5


def count_words(texts):
    return ["positive" if margin(text) > 0 else "negative" for text in texts]


def logits(texts):
    CALLS.append(texts)
    return [{"negative": -margin(text), "positive": margin(text)} for text in texts]


def upside_down(texts):
    return ["negative" if margin(text) > 0 else "positive" for text in texts]


def always_negative(texts):
    return ["negative"] * len(texts)


def never_negative(texts):
    return [int("awful" in text or "great" in text) for text in texts]


def chokes(texts):
    if any("zzz" in text for text in texts):
        raise ValueError("cannot read zzz")
    return logits(texts)


class Erase(WordDimension):
    def candidates(self, word):
        return ["zzz"]


class Brittle(WordDimension):
    def candidates(self, word):
        if word == "boom":
            raise KeyError(word)
        return [word + "s"]
