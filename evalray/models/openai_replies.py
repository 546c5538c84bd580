"""Reading what an OpenAI-style server sends back, without ever repeating the key."""

import math
import re
from typing import Any

from evalray.errors import InputError
from evalray.models.contract import FinishReason, GenerateRequest, Generation, Score, ScoreRequest
from evalray.models.thinking import split_reply, split_thinking

# Shorter keys are placeholders such as "EMPTY", which an output may hold by chance.
REAL_KEY_LENGTH = 12
_NORMAL_ENDS = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")
_FILTERED_END = re.compile(
    "content_filter|refusal|recitation|safety|sensitive|prohibited|blocklist|guardrail", re.I
)
# Anthropic, Azure, OpenAI, xAI, OpenRouter and DeepSeek report their filters as errors. Only their
# own words count: a proxy's block or a suspended account must not pass for a model's refusal.
_FILTERED_ERROR = re.compile(
    r"'code': 'content_(filter|policy_violation)'|output blocked by content filtering policy"
    r"|content violates usage guidelines|your (input|prompt) was flagged|content exists risk",
    re.I,
)
# More than is usual, so that a count from bytes cuts no answer short.
_BYTES_A_TOKEN = 6
_REST_OF_WORD = re.compile(r"[A-Za-z0-9]*")


class FailedTry(Exception):
    """`wait` is the least pause before another try, or None when trying again is useless."""

    def __init__(self, reason: str, wait: float | None = 0.0, is_4xx: bool = False) -> None:
        super().__init__(reason)
        self.wait, self.is_4xx = wait, is_4xx


class CutShort(Exception):
    """Reasoning took tokens that were meant for the answer."""

    def __init__(self, thinking: str | None) -> None:
        self.thinking = thinking


def is_filtered(error: Any) -> bool:
    return bool(_FILTERED_ERROR.search(str(error)))


def read_reply(reply: Any, request: GenerateRequest, key: str, room: int = 0) -> Generation:
    """`room` is the tokens that the request allowed for reasoning, beside those of the answer."""
    match reply:
        case {"choices": [dict(choice), *_]} if not reply.get("error"):
            message = choice.get("message") if request.prompt.turns else choice
        case {"error": error} if is_filtered(error):
            return Generation(finish_reason="content_filter")
        case _:
            raise FailedTry(f"The server's reply has no choices: {server_message(reply)}")
    message = message if isinstance(message, dict) else {}
    content = _text(message.get("content" if request.prompt.turns else "text"), key)
    reasoning = _text(message.get("reasoning_content") or message.get("reasoning"), key)
    split = (split_reply if request.prompt.turns and not reasoning else split_thinking)(
        content or ""
    )
    answer, thinking = split.answer, reasoning or split.thinking
    end, decoding = choice.get("finish_reason"), request.decoding
    if refusal := _text(message.get("refusal"), key):
        return Generation(f"{answer}\n{refusal}" if answer else refusal, (), "refusal", thinking)
    if _FILTERED_END.search(f"{end} {choice.get('native_finish_reason')}"):
        return Generation(answer, (), "content_filter", thinking)
    if end not in (*_NORMAL_ENDS, "length") and (end or not (content or reasoning)):
        wait = 0.0 if end in ("abort", "error") else None
        raise FailedTry(f"The server gave no whole output (finish reason {end}).", wait)
    cut = decoding.stop_at(answer)
    ran_out = end == "length" and cut is None
    tokens = _answer_tokens(reply.get("usage"), answer, thinking, decoding.max_new_tokens, room)
    stopped_in_thought = not content and reasoning and (content is None or decoding.stop)
    if split.unfinished or stopped_in_thought or (ran_out and tokens < decoding.max_new_tokens):
        raise CutShort(thinking)
    if not content and (end not in _NORMAL_ENDS or content is None):
        raise FailedTry(f"The server's reply has no content (finish reason {end}).", None)
    # What reasoning left of its room is not the answer's.
    if room and tokens > decoding.max_new_tokens:
        limit = math.ceil(len(answer) * decoding.max_new_tokens / tokens)
        limit += len(_REST_OF_WORD.findall(answer, limit)[0])
        if limit < (len(answer) if cut is None else cut):
            cut, ran_out = limit, True
    reason: FinishReason = "length" if ran_out else "stop"
    return Generation(answer[:cut], (), reason, thinking)


def _answer_tokens(usage: Any, answer: str, thinking: str | None, asked: int, room: int) -> float:
    """How many of the reply's tokens the answer has, as far as the server lets that be known."""
    written = _count(usage, "completion_tokens")
    reasoned = _count(usage, "completion_tokens_details", "reasoning_tokens")
    prompt = _count(usage, "prompt_tokens")
    # No token that shows is shorter than a byte. The margin is for special ones, which do not.
    most = (size := len(answer.encode())) / 0.75
    spent = written or asked + room
    # Gemini and Grok count reasoning in the total, but not in the completion.
    if prompt and _count(usage, "total_tokens") > prompt + written:
        return written
    if reasoned:
        return min(most, spent - reasoned)
    if thinking:
        return min(most, spent * len(answer) / (len(answer) + len(thinking)))
    return min(spent, size / _BYTES_A_TOKEN) if room or most < written else asked


def bytes_a_token(reply: Any, limit: int) -> float:
    """Of a reply that was read. Far fewer than is usual are a sign of unseen reasoning."""
    choice: dict[str, Any] = next(iter(reply.get("choices") or ()), {})
    text = _text((choice.get("message") or {}).get("content") or choice.get("text"), "") or ""
    at_limit = choice.get("finish_reason") == "length"
    tokens = _count(reply.get("usage"), "completion_tokens") or limit * at_limit
    return len(text.encode()) / tokens if tokens else _BYTES_A_TOKEN


def _count(usage: Any, *path: str) -> int:
    for name in path:
        usage = usage.get(name) if isinstance(usage, dict) else None
    return usage if isinstance(usage, int) else 0


def read_echo(reply: Any, request: ScoreRequest) -> Score:
    """From a completion that repeats its prompt. A rank is 1, or 2 for any that is lower."""
    match reply:
        case {"choices": [{"logprobs": {"token_logprobs": list(own), "top_logprobs": list(top)}}]}:
            pass
        case {"choices": [_, *_]} if not reply.get("error"):
            own, top = [], []
        case _:
            raise FailedTry(f"The server's reply has no choices: {server_message(reply)}")
    length = len(request.ids)
    # The one new token is missing if it was an end id. Any other count would shift the scores.
    if len(own) != len(top) or len(own) - length not in (0, 1):
        raise InputError(
            "The server does not return the log-probabilities of a prompt's tokens (`echo`), "
            "which this task needs. Use a server that does, such as vLLM's, or run the model "
            "itself with --backend torch or vllm."
        )
    try:
        logprobs = tuple(map(float, own[request.start : length]))
        best = [float(max(place.values())) for place in top[request.start : length]]
    except (AttributeError, TypeError, ValueError):
        raise FailedTry("The server did not score every token.", None) from None
    if any(map(math.isnan, logprobs)):
        raise FailedTry("The server gave a log-probability that is not a number.", None)
    return Score(logprobs, tuple(1 + (a < b) for a, b in zip(logprobs, best, strict=True)))


def _text(value: Any, key: str) -> str | None:
    """Text that can be stored: no key, and no half of a surrogate pair."""
    if isinstance(value, list):
        parts = [part.get("text") for part in value if isinstance(part, dict)]
        value = "".join(part for part in parts if isinstance(part, str)) or None
    if not isinstance(value, str):
        return None
    text = re.sub("[\ud800-\udfff]", "\ufffd", value)
    return text.replace(key, "[key]") if len(key) >= REAL_KEY_LENGTH else text


def server_message(body: Any) -> str:
    # Gemini's errors come in a list.
    body = body[0] if isinstance(body, list) and len(body) == 1 else body
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message")):
        body = inner
    return str(body or "no reason given")


def quotable(text: str, key: str) -> str:
    """One short, printable line, without the key or a word that holds a stretch of it."""
    pieces = [re.escape(key[start : start + 8]) for start in range(len(key) - 7)]
    secret = re.compile("|".join(pieces) or rf"(?<!\w){re.escape(key)}(?!\w)")
    words = "".join(char if char.isprintable() else " " for char in text[:2000]).split()
    return " ".join("[key]" if key and secret.search(word) else word for word in words)[:500]
