"""The class that a language model's reply names."""

import re
from collections.abc import Sequence
from itertools import chain

from evalray.metrics.replies import ENGLISH_WORD, conclusions, own_items
from evalray.suites.robustness.labels import by_name, plain

_EDGES = " \t*_\"'“”‘’`"
# A name is no part of a longer word or value: 1 is not in -1 or 1.5, nor C in C++.
_BEFORE = r"(?<![^\W_])(?<!(?<![^\W_])-)(?<!\d[.,/])"
_AFTER = r"(?![^\W_]|[+#]|-(?![^\W_])|(?<=\d)[.,/]\d)"
_DENIAL = re.compile(
    r"(?:(?:\bnot|n['’]t|\bnon|\bfar from|\bhardly|\banything but)[\W_]*(?:an? )?|\bno )$"
)
_NOUNS = "label|class|classification|category|sentiment"
_FIRST_CLAUSE = re.compile(r"[.:]\s| [-–(]|\n")
# After its class, a model that continues a text opens the next example, as in "Review: ...".
_NEXT_FIELD = re.compile(r"\n(?!answer|label)\w+:", re.IGNORECASE)
# A conclusion or a denial stands within this many characters of its class.
_NEAR = 80


def read_class(reply: str, classes: Sequence[str]) -> str | None:
    """The class that the reply concludes or opens with, has on a line alone, or names at all."""
    for item in own_items(reply.replace("−", "-")):
        opening = _alone(_FIRST_CLAUSE.split(item)[0], classes)
        own = _NEXT_FIELD.split(item)[0] if opening else item
        concluded = (own[at : at + _NEAR].partition("\n")[0] for at in conclusions(own, _NOUNS))
        alone = {name for line in own.split("\n") if (name := _alone(line, classes))}
        readings = [{opening} if opening else alone, _named(own, classes)]
        for named in chain((_named(text, classes) for text in concluded), readings):
            if named:
                return named.pop() if len(named) == 1 else None
    return None


def _alone(line: str, classes: Sequence[str]) -> str | None:
    return by_name(line.strip(), classes) or by_name(line.rstrip(".").strip(_EDGES), classes)


def _named(text: str, classes: Sequence[str]) -> set[str]:
    """Those that it does not deny. Among words, a class such as - could be punctuation."""
    if name := _alone(text, classes):
        return {name}
    ordered = sorted((one for one in classes if re.search(r"[^\W_]", one)), key=len, reverse=True)
    names = (r"[\s_-]+".join(map(re.escape, plain(one).split())) for one in ordered)
    mention = rf"{_BEFORE}(?:{'|'.join(f'({name})' for name in names)}){_AFTER}"
    return {
        ordered[found.lastindex - 1]
        for found in re.finditer(mention, text.casefold())
        if found.lastindex
        and not ENGLISH_WORD.match(found.string, found.start())
        and not _DENIAL.search(found.string, found.start() - _NEAR, found.start())
    }
