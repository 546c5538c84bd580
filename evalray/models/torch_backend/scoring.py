"""Scoring given tokens within a fixed budget for logits, whatever the vocabulary."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from evalray.models.contract import Score, ScoreRequest
from evalray.models.sampling import NOT_A_NUMBER
from evalray.models.torch_backend.runner import CallLimits, Runner

LOGIT_BUDGET = 2**26
# So many logits stay in a CPU's cache between the passes over them.
_CPU_BLOCK = 2**18


def score(runner: Runner, requests: Sequence[ScoreRequest], vocabulary: int) -> list[Score]:
    limits = CallLimits(runner.read_tokens, max(1, LOGIT_BUDGET // vocabulary))
    while True:
        try:
            return _score_in_pieces(runner, requests, limits)
        except torch.OutOfMemoryError:
            if max(limits) == 1:
                raise
            limits = CallLimits(*(max(1, limit // 2) for limit in limits))


def _score_in_pieces(
    runner: Runner, requests: Sequence[ScoreRequest], limits: CallLimits
) -> list[Score]:
    # Texts that differ only in their last token, as a question's letters do, share one reading.
    by_reading: dict[object, list[int]] = defaultdict(list)
    for index, one in enumerate(requests):
        by_reading[(one.ids[:-1], one.start) if one.floor is None else index].append(index)
    families = list(by_reading.values())
    read = [requests[family[0]] for family in families]
    tally = _Tally(requests)

    def is_open(place: int) -> bool:
        floor = read[place].floor
        return floor is None or tally.is_above_floor(families[place][0])

    for place, logits in runner.teacher_force(read, limits, is_open):
        for index in families[place]:
            tally.add(index, logits)
    return tally.results()


class _Tally:
    """What is known of each request. It comes down from a GPU only when asked for, all at once."""

    def __init__(self, requests: Sequence[ScoreRequest]) -> None:
        self._requests = requests
        scored = [request.ids[request.start :] for request in requests]
        self._targets = torch.tensor([token for ids in scored for token in ids])
        self._next = list(accumulate(map(len, scored), initial=0))
        self._on_device: list[tuple[int, Tensor, Tensor]] = []
        self._logprobs: list[list[float]] = [[] for _ in requests]
        self._ranks: list[list[int]] = [[] for _ in requests]

    def add(self, index: int, logits: Tensor) -> None:
        """Take the logits of a request's next scored tokens."""
        self._targets = self._targets.to(logits.device)
        targets = self._targets[self._next[index] :][: len(logits)]
        self._next[index] += len(logits)
        rows = max(1, _CPU_BLOCK // logits.shape[1]) if logits.is_cpu else len(logits)
        for block, own in zip(logits.split(rows), targets.split(rows), strict=True):
            found = _read_targets(block.float(), own, self._requests[index])
            self._on_device.append((index, *found))
            # Small tensors that outlive large ones would keep a CPU's heap from shrinking.
            if logits.is_cpu:
                self._download()

    def is_above_floor(self, index: int) -> bool:
        self._download()
        return self._requests[index].stops_after(self._logprobs[index]) is None

    def results(self) -> list[Score]:
        self._download()
        return list(map(_result, self._requests, self._logprobs, self._ranks))

    def _download(self) -> None:
        if not self._on_device:
            return
        indices, logprobs, ranks = zip(*self._on_device, strict=True)
        values, places, start = torch.cat(logprobs).tolist(), torch.cat(ranks).tolist(), 0
        for index, end in zip(indices, accumulate(map(len, ranks)), strict=True):
            self._logprobs[index] += values[start:end]
            self._ranks[index] += places[start:end]
            start = end
        self._on_device.clear()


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
