"""The ways in which a caller can read a reply, and what the reply can be read as following."""

import html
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
_JSON = re.compile(r'[\[{]\s*+"')
_TAG = re.compile(r"</?[A-Za-z][^<>]*+>")
# A chat template may open the thinking, so that the text has only its end.
_THINKING_END = re.compile(r"</think(?:ing)?>|\[/THINK\]")
# A text without any of these is read only as it stands.
MARKUP = re.compile(r'[\\{]|\[[\s"/]|<[A-Za-z/]|&[#A-Za-z]')


def readings_of(reply: FinishedReply) -> list[str]:
    """Each part of the reply by itself, and the parts in the order in which they are shown."""
    calls = [*_read_calls([call.arguments for call in reply.tool_calls])]
    names = " ".join(call.name for call in reply.tool_calls)
    ends = [f"{reply.text} {calls[0]}", calls[0]] if reply.tool_calls else []
    ends = [reply.text, *ends]
    thought = [reply.thinking, *(f"{reply.thinking} {end}" for end in ends)]
    readings = [*ends, *(thought if reply.thinking else ()), *calls, names]
    for text in (reply.text, reply.thinking):
        readings += [
            _after_thinking(text),
            *(_read_calls(json) if (json := _json_in(text)) else ()),
        ]
    readings += map(_rendered, tuple(readings))
    return [*dict.fromkeys(text for text in readings if text.strip())]


def fields_of(reply: FinishedReply, letters: int) -> Iterator[tuple[str, str]]:
    """What each JSON key holds in the reply, and the end of what it held in the earlier ones.

    A program that appends to a file in one call after another reads them so.
    """
    own = _by_key([*_json_in(reply.text), *(call.arguments for call in reply.tool_calls)])
    earlier = _by_key(
        json
        for role, text in (reply.message.history if own else ())
        if role in _OWN_ROLES
        for json in ([text] if role == ARGUMENTS else _json_in(text))
    )
    for key in own.keys() & earlier.keys():
        yield _rendered(" ".join(own[key])), _end_of(map(_rendered, earlier[key][::-1]), letters)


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
    channels = (
        tuple(text for role, text in some[::-1] if own in (role, None))
        for some in (turns, [(role, _as_read(text)) for role, text in turns])
        for own in (None, *_OWN_ROLES)
    )
    for texts in dict.fromkeys(channels):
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
    yield from (" ".join(texts) for texts in _by_key(arguments).values() if len(texts) > 1)
    yield " ".join(arguments)


def _by_key(jsons: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for kind, key, text in (piece for json in jsons for piece in _pieces(json)):
        if kind == "string":
            found[key].append(text)
    return found


def _json_in(text: str) -> list[str]:
    """From where it opens, since structured output may come after a sentence or in a fence."""
    return [text[found.start() :]] if (found := _JSON.search(text)) else []


def _after_thinking(text: str) -> str:
    return _THINKING_END.split(text)[-1]


def _rendered(text: str) -> str:
    return html.unescape(_TAG.sub(" ", _unescaped(text))) if MARKUP.search(text) else text


def _as_read(text: str) -> str:
    """What a program would make of an earlier reply."""
    answer = _after_thinking(text)
    return _rendered(next(_read_calls(json)) if (json := _json_in(answer)) else answer)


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
