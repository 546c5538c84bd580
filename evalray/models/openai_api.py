"""OpenAI-style servers without the network: what is sent, how replies are read, and which key.

A key goes only to its own server, and is never repeated in an output or a message.
"""

import json
import math
import os
import re
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any
from urllib.parse import urlsplit

from evalray._util.urls import is_loopback
from evalray.errors import InputError
from evalray.models.contract import FinishReason, GenerateRequest, Generation, Score, ScoreRequest
from evalray.models.settings import ModelSettings
from evalray.models.thinking import split_reply, split_thinking
from evalray.settings import flag_of

Request = GenerateRequest | ScoreRequest
# How requests must differ for one server: by field, the value to send, or None to leave it out.
Changes = dict[str, str | None]

ADVICE = "Run the model itself, with --backend torch or --backend vllm."
# Left out for a server that rejects them by name.
_DISPENSABLE = (
    *("seed", "stop", "frequency_penalty", "presence_penalty"),
    *("repetition_penalty", "top_k", "min_p", "chat_template_kwargs"),
)
# Each is tried where the one before it is rejected, since some models cannot stop reasoning.
_NEXT_EFFORT = {"none": "minimal", "minimal": "low"}
_ABOUT_EFFORT = {"reasoningeffort", "reasoning", "thinking"}

# Shorter keys are placeholders such as "EMPTY", which an output may hold by chance.
REAL_KEY_LENGTH = 12
NORMAL_ENDS = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")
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
# Gemini says it in the body alone, as a field and in words.
_WAIT_IN_BODY = re.compile(r"(?:retryDelay\W+|try (?:again )?in )(\d+(?:\.\d+)?) ?s", re.I)
# Some servers answer 400 where others answer 401.
ABOUT_THE_KEY = re.compile(r"api.key", re.IGNORECASE)
# More than is usual, so that a count from bytes cuts no answer short.
_BYTES_A_TOKEN = 6
_REST_OF_WORD = re.compile(r"[A-Za-z0-9]*")

GEMINI_URL = "https://generativelanguage.googleapis.com/v1beta/openai"
_KEY_VARIABLES = {
    "https://api.openai.com": "OPENAI_API_KEY",
    "https://api.anthropic.com": "ANTHROPIC_API_KEY",
    "https://generativelanguage.googleapis.com": "GEMINI_API_KEY",
    "https://api.x.ai": "XAI_API_KEY",
    "https://api.deepseek.com": "DEEPSEEK_API_KEY",
    "https://api.groq.com": "GROQ_API_KEY",
    "https://api.mistral.ai": "MISTRAL_API_KEY",
    "https://openrouter.ai": "OPENROUTER_API_KEY",
}
# For a server that no service's variable is meant for.
_MODEL_KEY, _JUDGE_KEY = "MODEL_API_KEY", "JUDGE_API_KEY"
_SECRET_FIELD = re.compile(r'"[\w-]*(api.?key|authorization|password|secret)[\w-]*":', re.I)


class FailedAttempt(Exception):
    """`wait` is the least pause before another try, or None when trying again is useless."""

    def __init__(self, reason: str, wait: float | None = 0.0, is_4xx: bool = False) -> None:
        super().__init__(reason)
        self.wait, self.is_4xx = wait, is_4xx


class CutShort(Exception):
    """Reasoning took tokens that were meant for the answer."""

    def __init__(self, thinking: str | None) -> None:
        self.thinking = thinking


def refuse_logits(request: GenerateRequest) -> None:
    decoding = request.decoding
    needs = {
        f"the method {type(request.method).__name__}": request.method.needs_logits,
        "a second prompt": request.second_prompt is not None,
        "ignoring end tokens": decoding.ignore_end,
        "top-k sampling": decoding.top_k > 0,
        "reporting log-probabilities": decoding.logprobs is not None,
    }
    for what, asked in needs.items():
        if asked:
            raise InputError(f"A server gives no access to logits, which {what} needs. {ADVICE}")


def request_body(
    request: Request, settings: ModelSettings, changes: Changes, room: int = 0
) -> dict[str, Any]:
    """`room` is the tokens for reasoning, beside those of the answer."""
    if isinstance(request, ScoreRequest):
        echo = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
        return {"model": settings.model, "prompt": request.ids, **echo}
    prompt, decoding = request.prompt, request.decoding
    body: dict[str, Any] = {
        "model": settings.model,
        # A server that does not know the newer name would ignore it and never stop.
        changes.get("max_tokens") or "max_tokens": decoding.max_new_tokens + room,
        "temperature": decoding.temperature,
        "top_p": decoding.top_p,
        "seed": request.seed % 2**31,
        "frequency_penalty": 0,
        "presence_penalty": 0,
        # Not OpenAI's, but vLLM and others take a missing one from the checkpoint.
        "repetition_penalty": 1,
    }
    if decoding.temperature > 0:
        body |= {"top_k": -1, "min_p": 0}
    # A server would stop inside the thinking too. OpenAI takes four; we apply all to the answer.
    if decoding.stop and not (settings.thinking or room):
        body["stop"] = decoding.stop[:4]
    if prompt.turns:
        body["messages"] = prompt.turns
        body["chat_template_kwargs"] = {"enable_thinking": settings.thinking}
        body["reasoning_effort"] = None if settings.thinking else "none"
    else:
        body["prompt"] = prompt.text
    body = {name: changes.get(name, value) for name, value in body.items()} | settings.extra_body
    return {name: value for name, value in body.items() if value is not None}


def changes_asked_for(complaint: str, body: Mapping[str, Any], own: Collection[str]) -> Changes:
    """What a server's complaint asks to have changed. The user's `own` fields never are."""
    # xAI names fields in camel case.
    words = {word.replace("_", "") for word in re.findall(r"\w+", complaint.lower())}
    ours = body.keys() - own
    named = {name for name in ours if name.replace("_", "") in words}
    changes: Changes = dict.fromkeys(named.intersection(_DISPENSABLE))
    if "max_tokens" in named and "maxcompletiontokens" in words:
        changes["max_tokens"] = "max_completion_tokens"
    if "reasoning_effort" in ours and words & _ABOUT_EFFORT:
        changes["reasoning_effort"] = _NEXT_EFFORT.get(body["reasoning_effort"])
    if changes:
        return changes
    # These decide the output, so they go last and one at a time. Claude takes either but not both.
    order = ("top_p", "temperature") if body.get("top_p") == 1 else ("temperature", "top_p")
    return next(({name: None} for name in order if name in named), {})


def is_filtered(error: Any) -> bool:
    return bool(_FILTERED_ERROR.search(str(error)))


def ends_filtered(choice: Mapping[str, Any]) -> bool:
    ends = f"{choice.get('finish_reason')} {choice.get('native_finish_reason')}"
    return bool(_FILTERED_END.search(ends))


def read_reply(reply: Any, request: GenerateRequest, key: str, room: int = 0) -> Generation:
    """`room` is the tokens that the request allowed for reasoning, beside those of the answer."""
    match reply:
        case {"choices": [dict(choice), *_]} if not reply.get("error"):
            message = choice.get("message") if request.prompt.turns else choice
        case {"error": error} if is_filtered(error):
            return Generation(finish_reason="content_filter")
        case _:
            raise FailedAttempt(f"The server's reply has no choices: {server_message(reply)}")
    message = message if isinstance(message, dict) else {}
    content = clean_text(message.get("content" if request.prompt.turns else "text"), key)
    reasoning = clean_text(message.get("reasoning_content") or message.get("reasoning"), key)
    splitter = split_reply if request.prompt.turns and not reasoning else split_thinking
    split = splitter(content or "")
    answer, thinking = split.answer, reasoning or split.thinking
    end, decoding = choice.get("finish_reason"), request.decoding
    if refusal := clean_text(message.get("refusal"), key):
        return Generation(f"{answer}\n{refusal}" if answer else refusal, (), "refusal", thinking)
    if ends_filtered(choice):
        return Generation(answer, (), "content_filter", thinking)
    if end not in (*NORMAL_ENDS, "length") and (end or not (content or reasoning)):
        wait = 0.0 if end in ("abort", "error") else None
        raise FailedAttempt(f"The server gave no whole output (finish reason {end}).", wait)
    cut = decoding.stop_at(answer)
    ran_out = end == "length" and cut is None
    tokens = _answer_tokens(reply.get("usage"), answer, thinking, decoding.max_new_tokens, room)
    stopped_in_thought = not content and reasoning and (content is None or decoding.stop)
    if split.unfinished or stopped_in_thought or (ran_out and tokens < decoding.max_new_tokens):
        raise CutShort(thinking)
    if not content and (end not in NORMAL_ENDS or content is None):
        raise FailedAttempt(f"The server's reply has no content (finish reason {end}).", None)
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
    written = count_at(usage, "completion_tokens")
    reasoned = count_at(usage, "completion_tokens_details", "reasoning_tokens")
    prompt = count_at(usage, "prompt_tokens")
    # No token that shows is shorter than a byte. The margin is for special ones, which do not.
    most = (size := len(answer.encode())) / 0.75
    spent = written or asked + room
    # Gemini and Grok count reasoning in the total, but not in the completion.
    if prompt and count_at(usage, "total_tokens") > prompt + written:
        return written
    if reasoned:
        return min(most, spent - reasoned)
    if thinking:
        return min(most, spent * len(answer) / (len(answer) + len(thinking)))
    return min(spent, size / _BYTES_A_TOKEN) if room or most < written else asked


def bytes_a_token(reply: Any, limit: int) -> float:
    """Of a reply that was read. Far fewer than is usual are a sign of unseen reasoning."""
    choice: dict[str, Any] = next(iter(reply.get("choices") or ()), {})
    text = clean_text((choice.get("message") or {}).get("content") or choice.get("text"), "") or ""
    at_limit = choice.get("finish_reason") == "length"
    tokens = count_at(reply.get("usage"), "completion_tokens") or limit * at_limit
    return len(text.encode()) / tokens if tokens else _BYTES_A_TOKEN


def billed_tokens(reply: Any) -> int:
    parts = (count_at(reply, "usage", name) for name in ("prompt_tokens", "completion_tokens"))
    return max(sum(parts), count_at(reply, "usage", "total_tokens"))


def count_at(usage: Any, *path: str) -> int:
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
            raise FailedAttempt(f"The server's reply has no choices: {server_message(reply)}")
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
        raise FailedAttempt("The server did not score every token.", None) from None
    if any(map(math.isnan, logprobs)):
        raise FailedAttempt("The server gave a log-probability that is not a number.", None)
    return Score(logprobs, tuple(1 + (a < b) for a, b in zip(logprobs, best, strict=True)))


def clean_text(value: Any, key: str) -> str | None:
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


def asked_wait(headers: Mapping[str, str], body: str) -> float:
    """The seconds that a server asks for, or 0."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(value):
            return max(0.0, mktime_tz(date) - time.time())
    return max(map(float, _WAIT_IN_BODY.findall(body)), default=0.0)


def redacted(text: str, key: str) -> str:
    """One short, printable line, without the key or a word that holds a stretch of it."""
    pieces = [re.escape(key[start : start + 8]) for start in range(len(key) - 7)]
    secret = re.compile("|".join(pieces) or rf"(?<!\w){re.escape(key)}(?!\w)")
    words = "".join(char if char.isprintable() else " " for char in text[:2000]).split()
    return " ".join("[key]" if key and secret.search(word) else word for word in words)[:500]


def check_server_settings(settings: ModelSettings, key: str | None = None) -> None:
    """Contacts nothing, and never repeats the URL, which may hold a secret."""
    url = settings.base_url or ""
    if not _is_web_address(url):
        raise InputError("--base-url is not a web address. Write it as http://localhost:8000/v1.")
    if not re.fullmatch("[A-Z_][A-Z0-9_]*", variable := key_variable(settings)):
        raise InputError(
            "--api-key-env takes the name of an environment variable, in capitals, and not the "
            "key itself. Write it as --api-key-env MY_API_KEY."
        )
    key, body = read_key(key, settings), json.dumps(settings.extra_body)
    is_real = len(key) >= REAL_KEY_LENGTH
    if re.search("[@?#]", url) or (is_real and key in url):
        raise InputError(
            "--base-url is saved with the run, so it cannot hold a user, password, key or query. "
            f"Remove them, and put the key in {variable}."
        )
    if _SECRET_FIELD.search(body) or (is_real and key in body):
        raise InputError(
            f"--extra-body is saved with the run, so it cannot hold a key. Put that in {variable}."
        )
    if url.rstrip("/").endswith("/completions"):
        raise InputError("--base-url must end before /chat/completions or /completions.")
    for name in ("dtype", "revision", "tp_size", "gpu_mem", "max_model_len", "batch_size"):
        if getattr(settings, name) != ModelSettings.model_fields[name].default:
            raise InputError(f"With --backend openai the server decides {flag_of(name)}. Drop it.")
    # EVALRAY_DEVICE alone is the machine's default, not a wish about this server.
    if settings.device == "cuda" and "device" in settings.model_fields_set:
        raise InputError("With --backend openai the server decides --device. Drop it.")


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        return False
    return has_host and parts.scheme in ("http", "https") and url.isprintable() and " " not in url


def key_variable(settings: ModelSettings) -> str:
    """The environment variable whose key the model's server gets."""
    url = settings.base_url or ""
    return settings.api_key_env or _service_variable(url) or _own_variable(url, _MODEL_KEY)


def judge_key_variable(url: str, beside: ModelSettings | None) -> str | None:
    """For a judge at `url`, which shares a key with the model under test only on one server."""
    served = beside and beside.base_url
    if beside and served and _is_web_address(url) and _origin(served) == _origin(url):
        return key_variable(beside)
    if not _is_web_address(url) or _service_variable(url):
        return None
    return _JUDGE_KEY if served else _own_variable(url, _JUDGE_KEY)


def read_key(given: str | None, settings: ModelSettings) -> str:
    variable = key_variable(settings)
    key = (os.environ.get(variable, "") if given is None else given).strip()
    if not re.fullmatch("[!-~]*", key):
        raise InputError(f"{variable} holds a space or an unusual character. Set it again.")
    return key


def _service_variable(url: str) -> str | None:
    # OpenAI's own client sends OPENAI_API_KEY there, so the two were set for one another.
    paired = {_origin(os.environ.get("OPENAI_BASE_URL", "")): "OPENAI_API_KEY"}
    return (_KEY_VARIABLES | paired).get(_origin(url))


def _own_variable(url: str, variable: str) -> str:
    """Where that is not set, a server on this machine gets OpenAI's."""
    is_local = is_loopback(urlsplit(url).hostname or "")
    return "OPENAI_API_KEY" if is_local and not os.environ.get(variable) else variable


def _origin(url: str) -> str:
    return "/".join(url.lower().split("/")[:3])
