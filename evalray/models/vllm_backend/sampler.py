"""Choosing tokens inside a vLLM worker, where the logits are.

A job is one request to vLLM per stream. The scheduler knows nothing of pairs, so one stream may
reach a step before the other. Its logits are then held until the other arrives.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

import cloudpickle
import torch
from torch import Tensor

from evalray.errors import describe
from evalray.methods import DecodingRow, Method
from evalray.methods.device import upload
from evalray.models.contract import Decoding
from evalray.models.sampling import Choice, Chooser, Pick

# Choosing holds up to about this many copies of the logits, for this many rows at a time.
_COPIES, _ROWS_AT_ONCE = 8, 256


class Order(NamedTuple):
    """A job as a worker needs it. `method` is pickled, and `row` is the worker's own."""

    job: int
    row: DecodingRow
    decoding: Decoding
    method: bytes
    prompt_lengths: tuple[int, ...]


class Place(NamedTuple):
    """Row `at` of the logits follows the first `length` tokens of a job's stream."""

    job: int
    stream: int
    length: int
    at: int


# The next token; or why the job failed; or None while one stream waits for the other.
Verdict = Pick | str | None


@dataclass
class _Work:
    order: Order
    method: Method
    held: dict[int, Tensor] = field(default_factory=dict)


def claim_memory(logits: Tensor) -> None:
    """Take for a moment as much memory as choosing among such logits would."""
    logits.new_empty((_COPIES, *logits[:_ROWS_AT_ONCE].shape))


def force(logits: Tensor, places: Sequence[Place], verdicts: dict[int, Verdict]) -> Tensor:
    """Leave one token in each place's row: its pick, or a placeholder that nothing reads."""
    picks = [verdicts.get(place.job) for place in places]
    tokens = [pick.token if isinstance(pick, Pick) else 0 for pick in picks]
    rows, forced = upload([[place.at for place in places], tokens], logits)
    return logits.index_fill_(0, rows, -math.inf).index_put_((rows, forced), logits.new_zeros(()))


class Sampler:
    def __init__(self, chooser: Chooser) -> None:
        self.chooser = chooser
        self.work: dict[int, _Work] = {}
        # Rows that share a method object are adjusted together, whichever shard they came in.
        self._methods: WeakValueDictionary[bytes, Method] = WeakValueDictionary()

    def update(self, orders: Iterable[Order]) -> dict[int, str]:
        """Take on jobs. Returns those that cannot be taken on, with the reason.

        A job that is under way keeps its tokens, and takes only the order's method.
        """
        refused = {}
        for order in orders:
            try:
                method = self._methods.get(order.method) or cloudpickle.loads(order.method)
            except Exception as error:
                refused[order.job] = f"vLLM's worker cannot load the method: {describe(error)}"
            else:
                self._methods[order.method] = method
                self.work.setdefault(order.job, _Work(order, method)).method = method
        return refused

    def forget(self, jobs: Iterable[int]) -> None:
        for job in jobs:
            self.work.pop(job, None)

    def pick(self, logits: Tensor, places: Sequence[Place]) -> dict[int, Verdict]:
        """Decide for each job that has reached its next token. `logits` is left as it is."""
        arrived: dict[int, dict[int, int]] = {}
        for job, stream, length, at in places:
            order = self.work[job].order
            # Any shorter, and the stream is in the middle of a chunked prefill.
            if length == order.prompt_lengths[stream] + len(order.row.generated):
                arrived.setdefault(job, {})[stream] = at
        verdicts: dict[int, Verdict] = {}
        choices: dict[int, Choice] = {}
        earlier: list[Tensor] = []
        for job, streams in arrived.items():
            work = self.work[job]
            order = work.order
            if len(streams) + len(work.held) < len(order.prompt_lengths):
                work.held = {stream: logits[at, None].clone() for stream, at in streams.items()}
                verdicts[job] = None
                continue
            while work.held:
                stream, held = work.held.popitem()
                streams[stream] = len(logits) + len(earlier)
                earlier.append(held)
            choices[job] = Choice(
                order.row, work.method, order.decoding, streams[0], streams.get(1)
            )
        logits = torch.cat([logits, *earlier]) if earlier else logits
        jobs = list(choices)
        for start in range(0, len(jobs), _ROWS_AT_ONCE):
            some = jobs[start : start + _ROWS_AT_ONCE]
            chosen = self._choose(logits, [choices[job] for job in some])
            verdicts.update(zip(some, chosen, strict=True))
        return verdicts

    def _choose(self, logits: Tensor, choices: Sequence[Choice]) -> list[Verdict]:
        verdicts: list[Verdict] = []
        for choice, [pick] in zip(choices, self.chooser.choose(logits, choices), strict=True):
            if isinstance(pick, Pick):
                choice.row.generated.append(pick.token)
            verdicts.append(pick)
        return verdicts
