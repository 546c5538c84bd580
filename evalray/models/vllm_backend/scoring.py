"""Teacher-forced scoring as one vLLM request."""

import math
from typing import Any

from vllm import SamplingParams

from evalray.models.contract import Score, ScoreRequest
from evalray.models.sampling import NOT_A_NUMBER


def scoring_params(request: ScoreRequest) -> Any:
    """For the prompt `ids[:-1]`.

    vLLM wants room for one new token, so the last id is forced as that token, and a text that
    fills the whole context can be scored too.
    """
    in_prompt = {"prompt_logprobs": 1, "prompt_logprob_start": request.start - 1}
    return SamplingParams(
        temperature=0,
        max_tokens=1,
        allowed_token_ids=[request.ids[-1]],
        logprobs=1,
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
    logprobs = tuple(top[token].logprob for token, top in pairs)
    return Score(logprobs, tuple(_rank(token, top) for token, top in pairs))


def _rank(token: int, top: dict[int, Any]) -> int:
    # vLLM counts equal logits against a token, and in half precision ties at the top are common.
    is_best = all(top[token].logprob >= entry.logprob for entry in top.values())
    return 1 if is_best else int(top[token].rank)
