"""The fast path: every running stream advances in one call of the stock model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from evalray.models.contract import ScoreRequest
from evalray.models.torch_backend.attention import Plan, Segment
from evalray.models.torch_backend.cache import Scratch, SlotCache
from evalray.models.torch_backend.runner import Stream

# Architectures whose layers mix tokens in attention alone. Each is tested against `generate`.
FAMILIES = frozenset(
    {
        *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral"),
        *("mixtral", "olmo2", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
    }
)
_WIDTH_STEP = 64
_BY_LENGTH = ("dynamic", "longrope")


def can_batch(model: Any) -> bool:
    config = model.config
    # These rotary schemes look at the longest row in a call, so neighbours would matter.
    by_length = any(kind in str(getattr(config, "rope_parameters", "")) for kind in _BY_LENGTH)
    return (
        config.model_type in FAMILIES
        and type(model).__module__.startswith("transformers.models.")
        and not by_length
        and not getattr(config, "use_bidirectional_attention", False)
    )


@dataclass(frozen=True)
class Budget:
    cache_tokens: int
    streams: int
    # Tokens read in one call; a longer prompt is read in pieces.
    read_tokens: int


@dataclass(eq=False)
class _Origin:
    """One reading of a prompt, which several streams may have started from."""

    length: int


class BatchedRunner:
    """Running streams fill the cache's first slots, so finished ones cost nothing."""

    def __init__(
        self, model: Any, budget: Budget, planner: Callable[[Sequence[Segment], SlotCache], Plan]
    ) -> None:
        self.model, self.budget, self._planner = model, budget, planner
        self._full_budget = budget
        self._cache = SlotCache(0, 0)
        self._slots: list[Stream | None] = []

    def capacity(self, width: int) -> int:
        return min(self.budget.streams, self.budget.cache_tokens // _rounded(width))

    def start(self, prompts: Sequence[tuple[int, ...]], width: int) -> tuple[list[Stream], Tensor]:
        self._reserve(len(prompts), _rounded(width))
        rows = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        origins = {prompt: _Origin(len(prompt)) for prompt in rows}
        streams = [Stream(len(prompt), rows[prompt], origins[prompt]) for prompt in prompts]
        slots = [self._seat(stream) for stream in streams]
        # Streams with the same prompt share one reading of it.
        read_into = {prompt: slots[prompts.index(prompt)] for prompt in rows}
        work = [(prompt, len(prompt) - 1, slot) for prompt, slot in read_into.items()]
        logits = [part for _, part in self._read(work, self._cache, self.budget.read_tokens)]
        for prompt, slot in zip(prompts, slots, strict=True):
            if slot != read_into[prompt]:
                self._cache.copy(read_into[prompt], slot)
        return streams, torch.cat(logits)

    def advance(self, streams: Sequence[Stream], tokens: Sequence[int]) -> Tensor:
        seated = self._compact()
        next_token = dict(zip(streams, tokens, strict=True))
        lengths = [stream.length for stream in seated]
        eldest: dict[_Origin, int] = {}
        segments = [
            Segment(
                1, slot, stream.length, (eldest.setdefault(stream.state, slot), stream.state.length)
            )
            for slot, stream in enumerate(seated)
        ]
        plan = self._planner(segments, self._cache)
        logits = self._forward([next_token[stream] for stream in seated], lengths, plan)
        for slot, stream in enumerate(seated):
            stream.row, stream.length = slot, stream.length + 1
        return logits

    def release(self, stream: Stream) -> None:
        self._slots[self._slots.index(stream)] = None

    def halve(self, alone: bool) -> bool:
        budget, used = self.budget, self._cache.slots
        self._cache, self._slots = SlotCache(0, 0), []
        if alone and used <= 2 and budget.read_tokens <= _WIDTH_STEP:
            # That row was the trouble, and the others need not run one by one on its account.
            self.budget = self._full_budget
            return False
        streams = max(1, (used or budget.streams) // 2)
        read_tokens = max(_WIDTH_STEP, budget.read_tokens // 2)
        self.budget = replace(budget, streams=streams, read_tokens=read_tokens)
        return True

    def teacher_force(
        self, requests: Sequence[ScoreRequest], positions: int
    ) -> Iterator[tuple[int, Tensor]]:
        size = min(positions, self.budget.read_tokens)
        work = [(request.ids[:-1], request.start - 1, 0) for request in requests]
        short = [index for index, (ids, _, _) in enumerate(work) if len(ids) <= size]
        for at, logits in self._read([work[index] for index in short], None, size):
            yield short[at], logits
        for index, item in enumerate(work):
            if len(item[0]) > size:
                for _, logits in self._read([item], SlotCache(1, _rounded(len(item[0]))), size):
                    yield index, logits

    def _read(
        self, work: Sequence[tuple[tuple[int, ...], int, int]], cache: SlotCache | None, size: int
    ) -> Iterator[tuple[int, Tensor]]:
        """For each (ids, first position whose logits are wanted, slot), its index and logits."""
        for pack in _packs([len(ids) for ids, _, _ in work], size):
            ids: list[int] = []
            positions: list[int] = []
            wanted: list[range] = []
            for index, span in pack:
                skipped = min(len(span), max(0, work[index][1] - span.start))
                wanted.append(range(len(ids) + skipped, len(ids) + len(span)))
                ids += work[index][0][span.start : span.stop]
                positions += span
            segments = [
                Segment(len(span), work[index][2] if cache else place, span.start)
                for place, (index, span) in enumerate(pack)
            ]
            room = cache or Scratch(len(pack), _rounded(max(len(span) for _, span in pack)))
            keep = [position for span in wanted for position in span]
            logits = self._forward(ids, positions, self._planner(segments, room), keep)
            for (index, _), span, end in zip(
                pack, wanted, accumulate(map(len, wanted)), strict=True
            ):
                if span:
                    yield index, logits[end - len(span) : end]

    def _forward(
        self, ids: list[int], positions: list[int], plan: Plan, keep: list[int] | None = None
    ) -> Tensor:
        tokens = torch.tensor([ids, positions], device=self.model.device)
        output = self.model(
            input_ids=tokens[:1],
            position_ids=tokens[1:],
            use_cache=False,
            # A list: accelerate would move a tensor to the first GPU, away from the last layer.
            logits_to_keep=0 if keep is None else keep,
            plan=plan,
        )
        logits: Tensor = output.logits[0]
        return logits

    def _reserve(self, more: int, width: int) -> None:
        cache = self._cache
        needed = more + sum(stream is not None for stream in self._slots)
        if needed > cache.slots or width > cache.width:
            cache.resize(max(needed, self.capacity(width)), width, len(self._compact()))

    def _seat(self, stream: Stream) -> int:
        if None not in self._slots:
            self._slots.append(None)
        slot = self._slots.index(None)
        self._slots[slot] = stream
        return slot

    def _compact(self) -> list[Stream]:
        """Move the last streams into the slots that finished ones left."""
        slots = self._slots
        while None in slots:
            if (last := slots.pop()) is not None:
                self._cache.copy(len(slots), slots.index(None))
                slots[slots.index(None)] = last
        return [stream for stream in slots if stream]


def _rounded(width: int) -> int:
    return -(-width // _WIDTH_STEP) * _WIDTH_STEP


def _packs(lengths: Sequence[int], size: int) -> Iterator[list[tuple[int, range]]]:
    """Groups of (sequence, positions) of at most `size` tokens. Only longer sequences are cut."""
    pack: list[tuple[int, range]] = []
    room = size
    for index, length in enumerate(lengths):
        for start in range(0, length, size):
            span = range(start, min(length, start + size))
            if len(span) > room:
                yield pack
                pack, room = [], size
            pack.append((index, span))
            room -= len(span)
    if pack:
        yield pack
