"""Greedy rows that no method touches, whose tokens vLLM chooses without evalray's processor."""

import math
from typing import Any

from vllm.v1.worker.gpu.sample.logit_bias import MAX_NUM_LOGIT_BIAS_TOKENS

from evalray.models.contract import Decoding, GenerateRequest
from evalray.models.job import Job
from evalray.models.sampling import NOT_A_NUMBER
from evalray.models.tokenizer import Tokenizer


class Bypass:
    """Makes vLLM's greedy sampler follow the rules of `Chooser`."""

    def __init__(self, tokenizer: Tokenizer, model_config: Any) -> None:
        vocabulary = model_config.get_vocab_size()
        self._size = tokenizer.size
        self._most_logprobs = model_config.max_logprobs
        # vLLM's `masked_token_ids` would take the padding out of the raw log-probabilities too.
        self._padding = dict.fromkeys(range(tokenizer.size, vocabulary), -math.inf)
        ends = dict.fromkeys((end for end in tokenizer.end_ids if end < vocabulary), -math.inf)
        self._padding_and_ends = self._padding | ends
        self.is_possible: bool = len(self._padding_and_ends) <= MAX_NUM_LOGIT_BIAS_TOKENS

    def takes(self, request: GenerateRequest) -> bool:
        decoding = request.decoding
        is_steered = request.method.needs_logits or request.second_prompt or decoding.temperature
        wants_more = 0 <= self._most_logprobs < (decoding.logprobs or 0)
        # A timed row must take the same path under every method, or `none` would gain by it.
        return self.is_possible and request.may_draft and not (is_steered or wants_more)

    def options(self, decoding: Decoding) -> dict[str, Any]:
        """For the row's `SamplingParams`."""
        banned = self._padding_and_ends if decoding.ignore_end else self._padding
        # vLLM picks a token even from NaN logits. Only its log-probability gives that away.
        return {"logit_bias": banned or None, "logprobs": decoding.logprobs or 0}

    def deliver(self, output: Any, job: Job) -> None:
        """Give the job a step's tokens. An accepted draft may run on past the job's end."""
        count, completion = job.request.decoding.logprobs, output.outputs[0]
        for token, entries in zip(completion.token_ids, completion.logprobs or (), strict=True):
            logprob = entries[token].logprob
            if not math.isfinite(logprob) or token >= self._size:
                job.fail(NOT_A_NUMBER)
            elif count is None:
                job.add(token)
            else:
                ranked = sorted(entries.items(), key=lambda item: item[1].rank)[:count]
                job.add(token, logprob, {other: entry.logprob for other, entry in ranked})
            if job.done:
                return
        if output.finished:
            job.fail(f"vLLM ended the output early ({completion.finish_reason}).")
