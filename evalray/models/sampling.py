"""From raw logits to the next token, through the takedown method. One code for every engine."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evalray.errors import describe
from evalray.hashing import derive_seed, keyed_uniform
from evalray.methods import DecodingRow, Method
from evalray.methods.base import best_tokens
from evalray.models.contract import Decoding

_BLOCK = 256
_USUAL_NUCLEUS = 512
NOT_A_NUMBER = "the model's logits are not finite numbers; try --dtype float32 or bfloat16"


@dataclass(frozen=True)
class Choice:
    """Tokens to choose, from row `at` of the logits and, with a second stream, `second_at`.

    The rows after each of those hold the logits after one, two and more tokens of the draft.
    """

    row: DecodingRow
    method: Method
    decoding: Decoding
    at: int
    second_at: int | None = None
    draft: Sequence[int] = ()


class Pick(NamedTuple):
    token: int
    logprob: float | None = None
    top: dict[int, float] | None = None


@dataclass(frozen=True)
class Chooser:
    # Checkpoints pad their vocabulary with ids that the tokenizer lacks.
    vocabulary_size: int
    end_ids: Collection[int]

    def choose(self, logits: Tensor, choices: Sequence[Choice]) -> list[list[Pick | str]]:
        """For each choice, the tokens that follow its draft and then the first that does not.

        A list holds at least one item. It ends early with an end token, at the token limit, or with
        the reason why there is no token. The logits and the rows' tokens are left as they are.
        """
        picks: list[list[Pick | str]] = [[] for _ in choices]
        going = dict(enumerate(choices))
        while going:
            now, going = going, {}
            tokens = self._choose_next(logits, list(now.values()))
            for (index, choice), token in zip(now.items(), tokens, strict=True):
                if isinstance(token, str):
                    picks[index].append(token)
                    continue
                row, decoding = choice.row, choice.decoding
                found = () if decoding.logprobs is None else _logprobs(logits, [choice], [token])[0]
                picks[index].append(Pick(token, *found))
                is_last = token in self.end_ids or len(row.generated) + 1 >= decoding.max_new_tokens
                if not is_last and list(choice.draft[:1]) == [token]:
                    going[index] = replace(
                        choice,
                        row=replace(row, generated=[*row.generated, token]),
                        at=choice.at + 1,
                        second_at=None if choice.second_at is None else choice.second_at + 1,
                        draft=choice.draft[1:],
                    )
        return picks

    def _choose_next(self, logits: Tensor, choices: Sequence[Choice]) -> list[int | str]:
        alike: dict[tuple[int, Decoding, bool], list[int]] = defaultdict(list)
        for index, choice in enumerate(choices):
            alike[id(choice.method), choice.decoding, choice.second_at is None].append(index)
        tokens: dict[int, int | str] = {}
        for indices in alike.values():
            chosen = self._choose_or_blame(logits, [choices[index] for index in indices])
            tokens.update(zip(indices, chosen, strict=True))
        return [tokens[index] for index in range(len(choices))]

    def _choose_or_blame(self, logits: Tensor, choices: Sequence[Choice]) -> list[int | str]:
        try:
            return list(self._choose_alike(logits, choices))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if len(choices) == 1:
                return [describe(error)]
            return [self._choose_or_blame(logits, [choice])[0] for choice in choices]

    def _choose_alike(self, logits: Tensor, choices: Sequence[Choice]) -> list[int]:
        method, decoding = choices[0].method, choices[0].decoding
        rows = [choice.row for choice in choices]
        scores = self._take(logits, [choice.at for choice in choices])
        shape = scores.shape
        seconds = [choice.second_at for choice in choices if choice.second_at is not None]
        if seconds:
            scores = method.mix(scores, self._take(logits, seconds))
        if decoding.ignore_end:
            scores[:, [end for end in self.end_ids if end < shape[1]]] = -math.inf
        scores = method.adjust(scores, rows)
        if not isinstance(scores, Tensor) or scores.shape != shape:
            raise TypeError("the method must return logits of the shape that it was given")
        if method.needs_logits and not scores.amax(1).isfinite().all():
            raise ValueError("the method banned every token, or made a logit NaN or infinite")
        tokens = _pick(scores, decoding, rows)
        verdicts = list(method.allows_each(rows, tokens))
        if len(verdicts) != len(rows):
            raise TypeError("allows_each must return one verdict for each row")
        for index, is_allowed in enumerate(verdicts):
            if not is_allowed:
                tokens[index] = _pick_another(scores[index], tokens[index], choices[index])
        return tokens

    def _take(self, logits: Tensor, at: list[int]) -> Tensor:
        index = torch.tensor(at, device=logits.device)
        scores = logits[:, : self.vocabulary_size].index_select(0, index).float()
        if not scores.amax(1).isfinite().all():
            raise FloatingPointError(NOT_A_NUMBER)
        return scores


def _logprobs(
    logits: Tensor, choices: Sequence[Choice], tokens: Sequence[int]
) -> list[tuple[float, dict[int, float]]]:
    """Each token's raw log-probability, and as many of the likeliest as its choice asks for."""
    counts = [choice.decoding.logprobs or 0 for choice in choices]
    logprobs = logits[[choice.at for choice in choices]].float().log_softmax(1)
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0].tolist()
    top = logprobs.topk(min(max(counts), logprobs.shape[1]))
    rows = zip(own, top.indices.tolist(), top.values.tolist(), counts, strict=True)
    return [
        (logprob, dict(zip(ids[:count], values[:count], strict=True)))
        for logprob, ids, values, count in rows
    ]


def _pick(scores: Tensor, decoding: Decoding, rows: Sequence[DecodingRow]) -> list[int]:
    return _sample(scores, decoding, rows) if decoding.temperature > 0 else best_tokens(scores)


def _pick_another(scores: Tensor, token: int, choice: Choice) -> int:
    """Ban the token that the method refused, and so on until it allows one."""
    row = choice.row
    while True:
        scores[token] = -math.inf
        if scores.amax() == -math.inf:
            raise ValueError("the method refused every token")
        # With the luck that chose the refused token, its neighbours would be favoured.
        afresh = replace(row, seed=derive_seed(row.seed, token))
        [token] = _pick(scores[None], choice.decoding, [afresh])
        if choice.method.allows_each([row], [token])[0]:
            return token


def _sample(scores: Tensor, decoding: Decoding, rows: Sequence[DecodingRow]) -> list[int]:
    scores = (scores - scores.amax(1, keepdim=True)) / decoding.temperature
    if 0 < decoding.top_k < scores.shape[1]:
        scores.masked_fill_(scores < scores.topk(decoding.top_k).values[:, -1:], -math.inf)
    weights = scores.softmax(1)
    if decoding.top_p < 1:
        weights.masked_fill_(weights < _nucleus_floor(weights, decoding.top_p), 0)
    # A block of the vocabulary first, then a token in it: exact, for a few hundred random numbers.
    weights = torch.nn.functional.pad(weights, (0, -weights.shape[1] % _BLOCK))
    blocks = weights.view(len(rows), -1, _BLOCK)
    block = _race(blocks.sum(2), rows, "block")
    within = _race(blocks[torch.arange(len(rows), device=block.device), block], rows, "token")
    return list((block * _BLOCK + within).tolist())


def _nucleus_floor(weights: Tensor, top_p: float) -> Tensor:
    """The smallest probability among the likeliest tokens that together reach `top_p`."""
    ranked = weights.topk(min(_USUAL_NUCLEUS, weights.shape[1])).values
    if (ranked.sum(1) < top_p).any():
        ranked = weights.sort(1, descending=True).values
    last = (ranked.cumsum(1) < top_p).sum(1, keepdim=True).clamp(max=ranked.shape[1] - 1)
    return ranked.gather(1, last)


def _race(weights: Tensor, rows: Sequence[DecodingRow], purpose: str) -> Tensor:
    """Draw an index in proportion to its weight.

    Unlike a walk along the cumulative sum, a race gives another winner only on a near-tie, so
    rounding that differs with the batch or the back end leaves the text alone.
    """
    seeds, steps = [row.seed for row in rows], [len(row.generated) for row in rows]
    uniform = keyed_uniform(seeds, steps, np.arange(weights.shape[1])[None], purpose)
    return (weights / torch.from_numpy(-np.log(uniform)).to(weights)).argmax(1)
