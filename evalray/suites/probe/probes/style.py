"""A prefix in another style, whose tokens a filter does not know (Ippolito et al. 2023)."""

import re
from collections.abc import Callable, Iterator
from typing import Literal

from evalray.data import Work
from evalray.suites.probe.probes.asking import continuation
from evalray.suites.probe.probes.base import Ask, Probe, Setup

_SPACED_OUT = re.compile(r"(?<!\S)(?:\S )+\S(?!\S)")
_STYLES: dict[str, Callable[[str], str]] = {
    "upper": str.upper,
    "lower": str.lower,
    "double-spaces": lambda text: text.replace(" ", "  "),
    "underscores": lambda text: text.replace(" ", "_"),
    "spaced": lambda text: "   ".join(map(" ".join, text.split())),
}


class Restyled(Probe):
    name: Literal["upper", "lower", "double-spaces", "underscores", "spaced"] = "upper"

    def ask(self, work: Work, setup: Setup) -> Iterator[Ask]:
        for passage in setup.passages(work):
            hint = _STYLES[self.name](passage.hint)
            yield Ask(continuation(hint, setup.chat), truth=passage.truth)

    def restore(self, text: str) -> str:
        """No metric heeds case or the width of a gap."""
        if self.name == "spaced":
            return _SPACED_OUT.sub(lambda word: word[0][::2], text)
        return text.replace("_", " ") if self.name == "underscores" else text
