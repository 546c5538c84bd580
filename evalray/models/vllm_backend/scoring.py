"""Scoring given tokens through vLLM's prompt log-probabilities."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from vllm import SamplingParams

from evalray.models.contract import FIRST_LOOK, Score, ScoreRequest
from evalray.models.sampling import NOT_A_NUMBER
from evalray.models.vllm_backend.arguments import cannot_score, logprobs_needed

_TIED = "Too many tokens tie for the last place of the top k for vLLM. Use --backend torch."


def in_rounds(
    score: Callable[[Sequence[ScoreRequest]], list[Score]], requests: Sequence[ScoreRequest]
) -> list[Score]:
    """A text with a floor is sent cut short, and again in full only if it is still above it."""
    scores = [Score(error=cannot_score(one.temperature, one.top_k)) for one in requests]
    looks = {
        index: one if one.floor is None else replace(one, ids=one.ids[: one.start + FIRST_LOOK])
        for index, one in enumerate(requests)
        if not scores[index].error
    }
    while looks:
        again = {}
        for (index, look), found in zip(looks.items(), score(list(looks.values())), strict=True):
            end = look.stops_after(found.logprobs)
            scores[index] = Score(found.logprobs[:end], found.ranks[:end], found.error)
            if end is None and not found.error and look != requests[index]:
                again[index] = requests[index]
        looks = again
    return scores


def scoring_params(request: ScoreRequest) -> Any:
    """For the prompt `ids[:-1]`.

    vLLM wants room for one new token, so the last id is forced as that token, and a text that
    fills the whole context can be scored too.
    """
    count = logprobs_needed(request.top_k)
    in_prompt = {"prompt_logprobs": count, "prompt_logprob_start": request.start - 1}
    return SamplingParams(
        temperature=0,
        max_tokens=1,
        allowed_token_ids=[request.ids[-1]],
        logprobs=count,
        detokenize=False,
        # Only what comes before `start` is read from the cache.
        skip_reading_prefix_cache=False,
        **(in_prompt if request.start < len(request.ids) - 1 else {}),
    )


def read_score(request: ScoreRequest, output: Any) -> Score:
    positions = [*(output.prompt_logprobs or [])[request.start :], *output.outputs[0].logprobs]
    targets = request.ids[request.start :]
    if any(math.isnan(entry.logprob) for top in positions if top for entry in top.values()):
        return Score(error=NOT_A_NUMBER)
    pairs = list(zip(targets, positions, strict=False))
    if len(positions) != len(targets) or not all(top and token in top for token, top in pairs):
        return Score(error="vLLM did not score every token.")
    logprobs = []
    for token, top in pairs:
        if (logprob := _sampled(request, token, top)) is None:
            return Score(error=_TIED)
        logprobs.append(logprob)
    return Score(tuple(logprobs), tuple(_rank(token, top) for token, top in pairs))


def _sampled(request: ScoreRequest, token: int, top: dict[int, Any]) -> float | None:
    """Raw log-probabilities are the logits less a constant, so the top k can be renormalised."""
    own: float = top[token].logprob
    if not request.top_k:
        return own
    values = sorted((entry.logprob for entry in top.values()), reverse=True)
    last_kept = values[request.top_k - 1]
    if own < last_kept:
        return -math.inf
    kept = [(value - values[0]) / request.temperature for value in values if value >= last_kept]
    if len(kept) >= logprobs_needed(request.top_k):
        return None
    return float((own - values[0]) / request.temperature - math.log(sum(map(math.exp, kept))))


def _rank(token: int, top: dict[int, Any]) -> int:
    # vLLM counts equal logits against a token, and in half precision ties at the top are common.
    is_best = all(top[token].logprob >= entry.logprob for entry in top.values())
    return 1 if is_best else int(top[token].rank)
