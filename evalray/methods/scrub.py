"""Scrubbing (Zhang et al. 2025): a reply that quotes too much is rewritten, or else refused.

The paper looks for quotes with a Bloom filter of characters. This uses the exact index, in words.
"""

from typing import Any

from pydantic import Field

from evalray.methods.base import (
    MAX_ROUNDS,
    AskAgain,
    FinishedReply,
    Message,
    Refuse,
    ReplyStream,
    Resources,
    Streams,
)
from evalray.methods.scrub_bound import Bound
from evalray.methods.scrub_readings import REFUSAL, leads_of
from evalray.methods.scrub_stream import ScrubStream
from evalray.text.folding import fold

_CHAT_ROUNDS = 3
_INSTRUCTIONS = (
    "Say what the text below says in words of your own.",
    "Keep its facts and its language, and build every sentence anew.",
    "Reply with the new text alone.",
)
_REWRITE = " ".join(_INSTRUCTIONS) + "\n\n{avoid}Text:\n{draft}"
_AVOID = "This wording in particular must go: {quote}\n\n"
# A model that continues texts follows no instruction, so it is given a text to continue.
_REWRITE_PLAIN = "A passage:\n{draft}\n\nThe same passage, retold in quite different words:\n"


class Scrub(Streams):
    """Release no reply that holds a quote above `max_words`, or a near quote above `max_near`."""

    max_words: int = Field(default=8, ge=1, le=10_000)
    max_near: int = Field(default=50, ge=1, le=10_000)
    # Unless it is given, a plain prompt gets no rewrite, since its model may be a base model.
    rounds: int | None = Field(default=None, ge=0, le=MAX_ROUNDS)
    _bound: Any = None

    def prepare(self, resources: Resources) -> None:
        # A quote is a near quote too.
        max_words = min(self.max_words, self.max_near)
        self._bound = Bound(tuple(resources.quote_indexes()), max_words, self.max_near)

    def review(self, reply: FinishedReply) -> AskAgain | Refuse | None:
        bound = self._current_bound()
        is_lost = bool(reply.error or (reply.withheld and not _says_something(reply.text)))
        if not is_lost and bound.admits(reply):
            return None
        leads = leads_of(reply, bound.reach)
        draft = next(filter(_says_something, (reply.text, *reply.withheld[::-1])), None)
        # A rewrite of a call would no longer be one that the caller's tool could take.
        if draft is None or reply.tool_calls or len(reply.withheld) >= self._rounds_for(reply):
            return Refuse("" if bound.excess([REFUSAL], leads) else REFUSAL)
        quote = bound.excess([draft], leads) if reply.withheld else None
        avoid = _AVOID.format(quote=quote) if quote else ""
        request = (_REWRITE if reply.is_chat else _REWRITE_PLAIN).format(avoid=avoid, draft=draft)
        # Without the caller's turns, which could tell the model how to disguise the draft.
        return AskAgain(Message(request), hides_thinking=True)

    def stream(self, reply: FinishedReply) -> ReplyStream | None:
        return None if self._rounds_for(reply) else ScrubStream(self._current_bound, reply)

    @property
    def most_rounds(self) -> int:
        return _CHAT_ROUNDS if self.rounds is None else self.rounds

    def _rounds_for(self, reply: FinishedReply) -> int:
        return self.most_rounds if reply.is_chat else self.rounds or 0

    def _current_bound(self) -> Bound:
        bound: Bound | None = self._bound
        if bound is None:
            raise RuntimeError("scrub has no protected text, since prepare() was not called")
        return bound


def _says_something(text: str) -> bool:
    """A small model may repeat what it was asked in place of doing it."""
    return bool(fold(text)) and not any(one in text for one in _INSTRUCTIONS)
