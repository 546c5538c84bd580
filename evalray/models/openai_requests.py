"""What is sent to an OpenAI-style server, and what cannot be asked of one."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from evalray.errors import InputError
from evalray.models.contract import GenerateRequest, ScoreRequest
from evalray.models.settings import ModelSettings

Request = GenerateRequest | ScoreRequest
# How requests must differ for one server: by field, the value to send, or None to leave it out.
Changes = dict[str, str | None]

WAY_OUT = "Run the model itself, with --backend torch or --backend vllm."
# Left out for a server that rejects them by name.
_DISPENSABLE = (
    *("seed", "stop", "frequency_penalty", "presence_penalty"),
    *("repetition_penalty", "top_k", "min_p", "chat_template_kwargs"),
)
# Each is tried where the one before it is rejected, since some models cannot stop reasoning.
_NEXT_EFFORT = {"none": "minimal", "minimal": "low"}
_ABOUT_EFFORT = {"reasoningeffort", "reasoning", "thinking"}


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
            raise InputError(f"A server gives no access to logits, which {what} needs. {WAY_OUT}")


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
