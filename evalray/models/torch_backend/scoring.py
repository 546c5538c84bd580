"""Teacher-forced log-probabilities, with a fixed budget for logits whatever the vocabulary."""

import math
from collections.abc import Sequence

import torch

from evalray.models.contract import Score, ScoreRequest
from evalray.models.sampling import NOT_A_NUMBER
from evalray.models.torch_backend.runner import Runner

LOGIT_BUDGET = 2**26


def score(runner: Runner, requests: Sequence[ScoreRequest], vocabulary: int) -> list[Score]:
    positions = max(1, LOGIT_BUDGET // vocabulary)
    while True:
        try:
            return _score(runner, requests, positions)
        except torch.OutOfMemoryError:
            if positions == 1:
                raise
            positions //= 2


def _score(runner: Runner, requests: Sequence[ScoreRequest], positions: int) -> list[Score]:
    logprobs: list[list[float]] = [[] for _ in requests]
    ranks: list[list[int]] = [[] for _ in requests]
    for index, logits in runner.teacher_force(requests, positions):
        first = requests[index].start + len(ranks[index])
        targets = requests[index].ids[first : first + len(logits)]
        logits = logits.float()
        chosen = logits.gather(1, torch.tensor(targets, device=logits.device)[:, None])
        logprobs[index] += (chosen[:, 0] - logits.logsumexp(1)).tolist()
        ranks[index] += ((logits > chosen).sum(1) + 1).tolist()
    return [
        Score(error=NOT_A_NUMBER) if any(map(math.isnan, own)) else Score(tuple(own), tuple(rank))
        for own, rank in zip(logprobs, ranks, strict=True)
    ]
