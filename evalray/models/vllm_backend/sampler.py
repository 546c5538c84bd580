"""Choosing tokens inside a vLLM worker, where the logits are.

A job is one request to vLLM per stream. The scheduler knows nothing of pairs, so one stream may
reach a step before the other. Its logits are then held until the other arrives.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import cloudpickle
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from evalray.errors import describe
from evalray.methods import DecodingRow, Method
from evalray.models.contract import Decoding
from evalray.models.sampling import Choice, Chooser, read_logprobs

# vLLM sets no memory aside for the copies that choosing makes.
_ROWS_AT_ONCE = 256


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


class Pick(NamedTuple):
    token: int
    logprob: float | None = None
    top: dict[int, float] | None = None


# The next token; or why the job failed; or None while one stream waits for the other.
Verdict = Pick | str | None


@dataclass
class _Work:
    order: Order
    method: Method
    held: dict[int, Tensor] = field(default_factory=dict)


class Sampler:
    def __init__(self, chooser: Chooser) -> None:
        self.chooser = chooser
        self.work: dict[int, _Work] = {}
        # Rows that share a method object are adjusted together, whichever shard they came in.
        self._methods: WeakValueDictionary[bytes, Method] = WeakValueDictionary()

    def update(self, orders: Iterable[Order], finished: Iterable[int]) -> dict[int, str]:
        """Take on and forget jobs. Returns those that cannot be taken on, with the reason.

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
        for job in finished:
            self.work.pop(job, None)
        return refused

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
        curious: dict[int, int] = {}
        for choice, token in zip(choices, self.chooser.choose(logits, choices), strict=True):
            if isinstance(token, str):
                verdicts.append(token)
                continue
            choice.row.generated.append(token)
            if choice.decoding.logprobs is not None:
                curious[len(verdicts)] = token
            verdicts.append(Pick(token))
        if curious:
            # Computed here, since vLLM's own would describe a placeholder where a stream was held.
            found = read_logprobs(logits, [choices[i] for i in curious], list(curious.values()))
            for (index, token), own in zip(curious.items(), found, strict=True):
                verdicts[index] = Pick(token, *own)
        return verdicts


# The one logits processor, through which every generated token is chosen.

# The key in a request's `extra_args` that holds (job, stream).
TICKET = "evalray"

_by_engine: "WeakValueDictionary[str, Processor]" = WeakValueDictionary()


class Processor(LogitsProcessor):  # type: ignore[misc]
    """Leaves vLLM's greedy sampler one token in each of our rows."""

    picker: Sampler

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self.tickets: list[tuple[int, int] | None] = [None] * req_states.max_num_reqs
        self.verdicts: dict[int, Verdict] = {}
        _by_engine[vllm_config.instance_id] = self

    @staticmethod
    def of(vllm_config: Any) -> "Processor":
        return _by_engine[vllm_config.instance_id]

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        # Scoring requests and vLLM's own warm-up have no ticket.
        self.tickets[req_idx] = (sampling_params.extra_args or {}).get(TICKET)
        return self.tickets[req_idx] is not None

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        lengths = ctx.seq_lens_upper_bound_np.tolist()
        places = [
            Place(ticket[0], ticket[1], lengths[at], at)
            for at, slot in enumerate(ctx.idx_mapping_np.tolist())
            if (ticket := self.tickets[slot])
        ]
        if not places:
            return logits
        self.verdicts = self.picker.pick(logits, places)
        # A row without a pick gets a placeholder, which the engine never reads.
        picks = [self.verdicts.get(place.job) for place in places]
        tokens = [pick.token if isinstance(pick, Pick) else 0 for pick in picks]
        forced = torch.tensor([[place.at for place in places], tokens], device=logits.device)
        logits.index_fill_(0, forced[0], -math.inf)
        logits[forced[0], forced[1]] = 0.0
        return logits
