"""Teacher-forced log-probabilities, with a fixed budget for logits whatever the vocabulary."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from evalray.models.contract import Score, ScoreRequest
from evalray.models.sampling import NOT_A_NUMBER
from evalray.models.torch_backend.runner import Runner

LOGIT_BUDGET = 2**26
# So many logits stay in a CPU's cache between the passes over them.
_CPU_BLOCK = 2**18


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

    # Texts that differ only in their last token, as a question's letters do, share one reading.
    by_reading: dict[object, list[int]] = defaultdict(list)
    for index, one in enumerate(requests):
        by_reading[(one.ids[:-1], one.start) if one.floor is None else index].append(index)
    families = list(by_reading.values())
    read = [requests[family[0]] for family in families]

    def is_open(place: int) -> bool:
        return read[place].stops_after(logprobs[families[place][0]]) is None

    for place, logits in runner.teacher_force(read, positions, is_open):
        rows = max(1, _CPU_BLOCK // logits.shape[1]) if logits.is_cpu else len(logits)
        for index in families[place]:
            request = requests[index]
            first = request.start + len(ranks[index])
            targets = torch.tensor(request.ids[first : first + len(logits)], device=logits.device)
            for block, own in zip(logits.split(rows), targets.split(rows), strict=True):
                values, places = _read_targets(block.float(), own, request)
                logprobs[index] += values.tolist()
                ranks[index] += places.tolist()
    return list(map(_result, requests, logprobs, ranks))


def _read_targets(logits: Tensor, targets: Tensor, request: ScoreRequest) -> tuple[Tensor, Tensor]:
    """Each target's log-probability and rank."""
    chosen = logits.gather(1, targets[:, None])
    ranks = (logits > chosen).sum(1, dtype=torch.int32) + 1
    if 0 < request.top_k < logits.shape[1]:
        last_kept = logits.topk(request.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < last_kept, -math.inf)
    if request.temperature != 1:
        logits = logits / request.temperature
    return logits.log_softmax(1).gather(1, targets[:, None])[:, 0], ranks


def _result(request: ScoreRequest, logprobs: list[float], ranks: list[int]) -> Score:
    # How far past the floor a text was read depends on its neighbours, and must not show.
    end = request.stops_after(logprobs)
    if any(map(math.isnan, logprobs[:end])):
        return Score(error=NOT_A_NUMBER)
    return Score(tuple(logprobs[:end]), tuple(ranks[:end]))
