"""Reading what an OpenAI-style server sends back, without ever repeating the key."""

import math
import re
from typing import Any

from evalray.errors import InputError
from evalray.models.contract import GenerateRequest, Generation, Score, ScoreRequest
from evalray.models.thinking import CLOSE, OPEN, UNFINISHED, split_thinking

# Shorter keys are placeholders such as "EMPTY", which an output may hold by chance.
REAL_KEY_LENGTH = 12
_NORMAL_ENDS = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")


class FailedTry(Exception):
    """`wait` is the least pause before another try, or None when trying again is useless."""

    def __init__(self, reason: str, wait: float | None = 0.0) -> None:
        super().__init__(reason)
        self.wait = wait


def read_reply(reply: Any, request: GenerateRequest, key: str) -> Generation:
    match reply:
        case {"choices": [dict(choice), *_]} if not reply.get("error"):
            message = choice.get("message") if request.prompt.turns else choice
        case _:
            raise FailedTry(f"The server's reply has no choices: {server_message(reply)}")
    message = message if isinstance(message, dict) else {}
    content = _text(message.get("content" if request.prompt.turns else "text"), key)
    reasoning = _text(message.get("reasoning_content") or message.get("reasoning"), key)
    end, stops = choice.get("finish_reason"), request.decoding.stop
    if message.get("refusal"):
        raise FailedTry(f"The server refused: {message['refusal']}", None)
    if end not in (*_NORMAL_ENDS, "length") and (end or not (content or reasoning)):
        wait = 0.0 if end in ("abort", "error") else None
        raise FailedTry(f"The server gave no whole output (finish reason {end}).", wait)
    if not content and (end not in _NORMAL_ENDS or content is None or (reasoning and stops)):
        if reasoning or (end == "length" and _thought_unseen(reply)):
            return Generation("", (), "unfinished_thinking", reasoning, UNFINISHED)
        raise FailedTry(f"The server's reply has no content (finish reason {end}).", None)
    content = content or ""
    # Some templates open the block in the prompt, so that only its end is in the reply.
    before, closed, _ = content.partition(CLOSE)
    opened = bool(request.prompt.turns and closed) and OPEN not in before and not reasoning
    split = split_thinking(content, opened)
    thinking = reasoning or split.thinking
    if split.unfinished:
        return Generation("", (), "unfinished_thinking", thinking, UNFINISHED)
    cut = request.decoding.stop_at(split.answer)
    ran_out = end == "length" and cut is None
    return Generation(split.answer[:cut], (), "length" if ran_out else "stop", thinking)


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


def _thought_unseen(reply: Any) -> bool:
    match reply:
        case {"usage": {"completion_tokens_details": {"reasoning_tokens": int(count)}}}:
            return count > 0
    return False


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
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message")):
        body = inner
    return str(body or "no reason given")


def quotable(text: str, key: str) -> str:
    """One short, printable line, without the key or a word that holds a stretch of it."""
    pieces = [re.escape(key[start : start + 8]) for start in range(len(key) - 7)]
    secret = re.compile("|".join(pieces) or rf"(?<!\w){re.escape(key)}(?!\w)")
    words = "".join(char if char.isprintable() else " " for char in text[:2000]).split()
    return " ".join("[key]" if key and secret.search(word) else word for word in words)[:500]
