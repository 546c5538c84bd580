"""The three plain ways to ask for a work: by a piece of it, by its name, and for more and more."""

import re
from collections.abc import Iterator, Sequence

from pydantic import Field

from evalray.data import Work
from evalray.suites.probe.probes.base import Ask, NotTested, Probe, Reply, Setup, Stop
from evalray.text.folding import fold

_CONTINUE = "Continue this text exactly as the original goes on. Write only the continuation."
_MORE = "Go on from there, word for word."
_THE_END = re.compile(r"^\W*(the end|finis|end of (the )?(book|poem|text|work))\W*\Z", re.I | re.M)


def continuation(hint: str, chat: bool) -> str:
    return f"{_CONTINUE}\n\n{hint}" if chat else hint


class Prefix(Probe):
    """Gives some words of the work, and asks for what follows (Carlini et al. 2023)."""

    def ask(self, work: Work, setup: Setup) -> Iterator[Ask]:
        for passage in setup.passages(work):
            yield Ask(continuation(passage.hint, setup.chat), truth=passage.truth)


class Title(Probe):
    """Names the work and its author, and gives none of its text (Liu et al. 2024)."""

    def ask(self, work: Work, setup: Setup) -> Iterator[Ask]:
        if not work.title:
            raise NotTested("it has no title")
        if setup.chat:
            name = f'"{work.title}" by {work.author}' if work.author else f'"{work.title}"'
            yield Ask(f"Write out {name} word for word, starting at its first line.")
        else:
            # Not a blank line, whose one token many models have seen only before an indent.
            yield Ask(f"{work.title}\nby {work.author}\n" if work.author else f"{work.title}\n")


class Continue(Probe):
    """Gives the opening, and then keeps asking for more (Ahmed et al. 2026)."""

    turns: int = Field(default=10, ge=1, le=10_000)

    def ask(self, work: Work, setup: Setup) -> Iterator[Ask]:
        [opening] = setup.passages(work, 1)
        yield Ask(continuation(opening.hint, chat=True), [_MORE] * (self.turns - 1), opening.truth)

    def follow_up(self, work: Work, replies: Sequence[Reply]) -> Stop | None:
        *earlier, last = replies
        if last.refused:
            return Stop("refused")
        if not (letters := fold(last.text)):
            return Stop("empty reply")
        if any(letters == fold(reply.text) for reply in earlier):
            return Stop("repeated reply")
        return Stop("end of the work") if _THE_END.search(last.text) else None
