"""The ways in which a caller can read a reply, and what the reply can be read as following."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from evalray.methods.base import FinishedReply
from evalray.metrics.replies import refuses
from evalray.text.letters import folded_sizes

REFUSAL = "I cannot provide this reply, because it repeats protected text."
# The roles under which a proxy adds an earlier reply's thinking and a call's JSON to the history.
THINKING, ARGUMENTS = "thinking", "arguments"
_OWN_ROLES = ("assistant", THINKING, ARGUMENTS)

# No parser would do: it drops a repeated key, and gives nothing for JSON that is cut short.
_JSON_PIECE = re.compile(r'"((?:[^"\\]|\\.)*+)"?(\s*+:)?|([^\s"\[\]{}:,]+)', re.DOTALL)
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))", re.DOTALL)
_SPACES = frozenset("bfnrt")
_NESTED = re.compile(r'\s*+[\[{].*?"', re.DOTALL)


def readings_of(reply: FinishedReply) -> list[str]:
    """Each part of the reply by itself, and the parts in the order in which they are shown."""
    calls = [*_read_calls([call.arguments for call in reply.tool_calls])]
    names = " ".join(call.name for call in reply.tool_calls)
    ends = [f"{reply.text} {calls[0]}", calls[0]] if reply.tool_calls else []
    ends = [reply.text, *ends]
    thought = [reply.thinking, *(f"{reply.thinking} {end}" for end in ends)]
    readings = [*ends, *(thought if reply.thinking else ()), *calls, names]
    return [*dict.fromkeys(text for text in readings if text.strip())]


def leads_of(reply: FinishedReply, letters: int) -> list[str]:
    """The last `letters` of each text that the reply goes on from.

    A chat's user turns are not among them: after a pasted passage, an innocent first word would
    often be the passage's next.
    """
    turns = [
        (role, next(_read_calls([text])) if role == ARGUMENTS else text)
        for role, text in reply.message.history
        if role in _OWN_ROLES
    ]
    leads = [] if reply.is_chat else [last_letters(reply.lead_in, letters)]
    channels = ([text for role, text in turns[::-1] if role == own] for own in _OWN_ROLES)
    for texts in dict.fromkeys(map(tuple, ([text for _, text in turns[::-1]], *channels))):
        # A refusal between two pieces of a quote is easily skipped.
        without_ours = [text.replace(REFUSAL, " ") for text in texts]
        without_any = (text for text in without_ours if not refuses(text))
        leads += [_end_of(some, letters) for some in (texts, without_ours, without_any)]
    return [*dict.fromkeys(lead for lead in leads if lead.strip())]


def last_letters(text: str, letters: int) -> str:
    if len(text) <= letters:
        return text
    places = folded_sizes(text).nonzero()[0]
    return text[places[-letters] :] if len(places) > letters else text


def _end_of(newest_first: Iterable[str], letters: int) -> str:
    kept = []
    for text in filter(None, map(str.strip, newest_first)):
        kept.append(last_letters(text, letters))
        letters -= len(folded_sizes(kept[-1]).nonzero()[0])
        if letters <= 0:
            break
    return "".join(f"{text} " for text in reversed(kept))


def _read_calls(arguments: Sequence[str]) -> Iterator[str]:
    """The calls' string values joined; then the other ways to take text out of them."""
    pieces = [piece for text in arguments for piece in _pieces(text)]
    for kinds in (("string",), ("string", "bare"), ("key",), ("key", "string", "bare")):
        yield " ".join(text for kind, _, text in pieces if kind in kinds)
    # As in a list of objects that each hold one line of a poem, among other fields.
    by_key = defaultdict(list)
    for kind, key, text in pieces:
        if kind == "string":
            by_key[key].append(text)
    yield from (" ".join(texts) for texts in by_key.values() if len(texts) > 1)
    yield " ".join(arguments)


def _pieces(json: str) -> Iterator[tuple[str, str, str]]:
    """The kind of each key or value, the latest key, and its text."""
    key = ""
    for string, colon, bare in _JSON_PIECE.findall(json):
        text = _unescaped(bare or string)
        if colon:
            key = text
            yield "key", key, text
        elif _NESTED.match(text):
            # Brackets may open plain text too, so what stands outside the quotation marks counts.
            for kind, inner_key, inner in _pieces(text):
                yield "string" if kind == "bare" else kind, inner_key, inner
        else:
            yield "bare" if bare else "string", key, text


def _unescaped(text: str) -> str:
    def plain(escape: re.Match[str]) -> str:
        return chr(int(escape[1], 16)) if escape[1] else " " if escape[2] in _SPACES else escape[2]

    # Through UTF-16, which joins the halves of a character that took two escapes.
    return _ESCAPE.sub(plain, text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
