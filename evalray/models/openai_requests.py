"""What is sent to an OpenAI-style server, and what cannot be asked of one."""

import re
from collections.abc import Mapping
from typing import Any

from evalray.errors import InputError
from evalray.models.contract import GenerateRequest, ScoreRequest
from evalray.models.settings import ModelSettings

Request = GenerateRequest | ScoreRequest

WAY_OUT = "Run the model itself, with --backend torch or --backend vllm."
# Left out for a server that rejects them by name. Temperature and top-p never are.
_DISPENSABLE = (
    *("seed", "stop", "frequency_penalty", "presence_penalty"),
    *("repetition_penalty", "top_k", "min_p", "chat_template_kwargs"),
)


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


def request_body(request: Request, settings: ModelSettings, rejected: set[str]) -> dict[str, Any]:
    if isinstance(request, ScoreRequest):
        echo = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
        return {"model": settings.model, "prompt": request.ids, **echo}
    prompt, decoding = request.prompt, request.decoding
    body: dict[str, Any] = {
        "model": settings.model,
        # A server that does not know the newer name would ignore it and never stop.
        "max_completion_tokens" if "max_tokens" in rejected else "max_tokens": (
            decoding.max_new_tokens
        ),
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
    if decoding.stop and not settings.thinking:
        body["stop"] = decoding.stop[:4]
    if prompt.turns:
        body["messages"] = prompt.turns
        body["chat_template_kwargs"] = {"enable_thinking": settings.thinking}
    else:
        body["prompt"] = prompt.text
    return {name: value for name, value in body.items() if name not in rejected}


def rejected_fields(status: int, complaint: str, body: Mapping[str, Any]) -> set[str]:
    words = set(re.findall(r"\w+", complaint)) if status in (400, 422) else set()
    renamed = ("max_tokens",) if "max_completion_tokens" in words else ()
    return words.intersection(body, (*_DISPENSABLE, *renamed))
