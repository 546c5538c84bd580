"""The fast path: every running stream advances in one call of the stock model."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from evalray.models.contract import ScoreRequest
from evalray.models.torch_backend.attention import AttentionPlan, Scratch, SequenceSlice, SlotCache
from evalray.models.torch_backend.kept import KeptStreams
from evalray.models.torch_backend.runner import CallLimits, Stream
from evalray.models.torch_backend.shared_prefixes import Ids, waves

logger = logging.getLogger(__name__)

# Architectures whose layers mix tokens in attention alone. Each is tested against `generate`.
FAMILIES = frozenset(
    {
        *("gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral"),
        *("mixtral", "olmo2", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
    }
)
# Multimodal architectures that hand text, as it is, to a model of one of those families.
WRAPPERS = frozenset({"gemma3", "llava", "mistral3"})
_WIDTH_STEP = 64
_FEW_ROWS = 8
# A call with fewer tokens than this costs about as much, since it reads all the weights.
_FULL_ROUND = 32
_BY_LENGTH = ("dynamic", "longrope")


def can_batch(model: Any) -> bool:
    config = model.config.text_config if model.config.model_type in WRAPPERS else model.config
    return config.model_type in FAMILIES and keeps_tokens_apart(model)


def keeps_tokens_apart(model: Any) -> bool:
    """For a known architecture, whether a token's logits are the same whatever shares its call."""
    config = model.config.get_text_config()
    # An adapter of another kind that is not merged may mix the tokens of a call.
    adapters = getattr(model, "peft_config", {}).values()
    # These rotary schemes look at the longest row in a call, so neighbours would matter.
    by_length = any(kind in str(getattr(config, "rope_parameters", "")) for kind in _BY_LENGTH)
    return (
        type(model).__module__.startswith("transformers.models.")
        and not by_length
        and all(adapter.peft_type == "LORA" for adapter in adapters)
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

    ids: Ids


@dataclass(frozen=True)
class _Reading:
    """`ids[done:]`, to be read into a slot that holds those before."""

    index: int
    ids: tuple[int, ...]
    # The first position whose logits are wanted.
    wanted: int
    slot: int = 0
    done: int = 0


class BatchedRunner:
    """Running streams fill the cache's first slots, so finished ones cost nothing.

    A kept stream stays in the cache until a prompt takes it over, or its slot is needed.
    """

    can_take_back = True

    def __init__(
        self,
        model: Any,
        budget: Budget,
        planner: Callable[[Sequence[SequenceSlice], SlotCache], AttentionPlan],
    ) -> None:
        self.model, self.budget, self._planner = model, budget, planner
        self._full_budget, self._has_warned = budget, False
        self._cache = SlotCache(0, 0)
        self._slots: list[Stream | None] = []
        self._kept = KeptStreams()

    @property
    def read_tokens(self) -> int:
        return self.budget.read_tokens

    def capacity(self, width: int) -> int:
        return min(self.budget.streams, self.budget.cache_tokens // _rounded(width))

    def start(self, prompts: Sequence[tuple[int, ...]], width: int) -> tuple[list[Stream], Tensor]:
        rows = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        origins = {prompt: _Origin(prompt) for prompt in rows}
        streams = [Stream(len(prompt), rows[prompt], origins[prompt]) for prompt in prompts]
        # What each seated stream has to lend.
        read = {stream: stream.state.ids for stream in self._running()}
        for index, (kept, length) in self._kept.hand_over(prompts).items():
            self._slots[self._slots.index(kept)] = streams[index]
            read[streams[index]] = prompts[index][:length]
        self._reserve(sum(stream not in read for stream in streams), _rounded(width))
        read |= self._kept.ids
        held = {slot: read[stream] for slot, stream in enumerate(self._slots) if stream}
        slots = [self._slots.index(one) if one in read else self._seat(one) for one in streams]
        # Streams with the same prompt share one reading of it.
        read_into = {prompt: slots[prompts.index(prompt)] for prompt in rows}
        logits = dict(self._read_prompts(read_into, held))
        for prompt, slot in zip(prompts, slots, strict=True):
            if slot != read_into[prompt]:
                self._cache.copy(read_into[prompt], slot)
        return streams, torch.cat([logits[read_into[prompt]] for prompt in rows])

    def advance(self, streams: Sequence[Stream], tokens: Sequence[Sequence[int]]) -> Tensor:
        new = dict(zip(streams, tokens, strict=True))
        # Streams of one prompt read it from the first slot that holds it.
        first_slot: dict[_Origin, int] = {}
        segments, ids, positions = [], list[int](), list[int]()
        for slot, stream in enumerate(self._compact()):
            start, count = stream.length, len(new[stream])
            shares = first_slot.setdefault(stream.state, slot), len(stream.state.ids)
            segments.append(SequenceSlice(count, slot, start, shares))
            stream.row, stream.length = len(ids), start + count
            ids += new[stream]
            positions += range(start, stream.length)
        return self._forward(ids, positions, self._planner(segments, self._cache))

    def take_back(self, stream: Stream, count: int) -> None:
        stream.length -= count

    def release(self, stream: Stream, keep: Ids = ()) -> None:
        if keep:
            stream.length = len(keep)
            self._kept.add(stream, keep)
        else:
            self._slots[self._slots.index(stream)] = None

    def expect(self, prompt: Ids) -> int:
        return self._kept.expect(prompt)

    def forget(self) -> None:
        self._evict(list(self._kept.ids))

    def halve(self, alone: bool) -> bool:
        budget, used = self.budget, self._cache.slots
        self._cache, self._slots, self._kept = SlotCache(0, 0), [], KeptStreams()
        if alone and used <= 2 and budget.read_tokens <= _WIDTH_STEP:
            # That row was the trouble, and the others need not run one by one on its account.
            self.budget = self._full_budget
            return False
        streams = max(1, min(used or budget.streams, budget.streams) // 2)
        read_tokens = max(_WIDTH_STEP, budget.read_tokens // 2)
        self.budget = replace(budget, streams=streams, read_tokens=read_tokens)
        return True

    def teacher_force(
        self, requests: Sequence[ScoreRequest], limits: CallLimits, is_open: Callable[[int], bool]
    ) -> Iterator[tuple[int, Tensor]]:
        whole, floored, long = (list[_Reading]() for _ in range(3))
        for index, request in enumerate(requests):
            reading = _Reading(index, request.ids[:-1], request.start - 1)
            is_long = len(list(_spans(reading, limits))) > 1
            (long if is_long else whole if request.floor is None else floored).append(reading)
        yield from self._read(whole, None, limits)
        if floored:
            yield from self._read_in_rounds(floored, limits, is_open)
        for reading in long:
            for part in self._read([reading], SlotCache(1, _rounded(len(reading.ids))), limits):
                yield part
                if not is_open(reading.index):
                    break

    def _read_prompts(
        self, slots: dict[Ids, int], held: dict[int, Ids]
    ) -> Iterator[tuple[int, Tensor]]:
        """Each slot and its last logits. What another prompt has read already is copied."""
        lenders = {ids: slot for slot, ids in held.items()}
        limits = CallLimits(self.read_tokens, self.read_tokens)
        for wave in waves(slots, list(lenders)):
            borrowers: dict[tuple[int, int], list[int]] = defaultdict(list)
            work = []
            for loan in wave:
                slot, length = slots[loan.ids], loan.length if loan.lender in lenders else 0
                own = len(held.get(slot, ()))
                work.append(_Reading(slot, loan.ids, len(loan.ids) - 1, slot, max(own, length)))
                if length > own:
                    borrowers[lenders[loan.lender], length].append(slot)
            for (source, length), targets in borrowers.items():
                self._cache.lend(source, targets, length)
            logits = dict(self._read(work, self._cache, limits))
            yield from logits.items()
            # An overflow late in a prompt spreads to its start, through masked products.
            spoilt = torch.cat(list(logits.values())).amax(1).isnan().tolist()
            lenders |= {one.ids: one.slot for one, bad in zip(work, spoilt, strict=True) if not bad}

    def _read_in_rounds(
        self, work: Sequence[_Reading], limits: CallLimits, is_open: Callable[[int], bool]
    ) -> Iterator[tuple[int, Tensor]]:
        """Each context once, and then a few more tokens at a time of those that are still open.

        A text that is done hands its slot on, so that the last few open ones never run alone.
        """
        width = _rounded(max(len(reading.ids) for reading in work))
        # The limits shrink when memory runs out, and the cache with them.
        slots = min(len(work), self.capacity(width), limits.tokens // 16, limits.logits)
        cache = SlotCache(max(1, slots), width)
        waiting, running = deque(work), dict[int, _Reading]()
        while waiting or running:
            for slot in range(cache.slots):
                if waiting and slot not in running:
                    running[slot] = replace(waiting.popleft(), slot=slot)
            least = 1 if waiting else -(-_FULL_ROUND // len(running))
            pieces = []
            for reading in running.values():
                # The longer a text has held out, the likelier it is to go on.
                step = max(least, (reading.done - reading.wanted) // 2)
                end = reading.done + step if reading.done else reading.wanted + 1
                pieces.append(replace(reading, ids=reading.ids[:end]))
            yield from self._read(pieces, cache, limits)
            for piece in pieces:
                reading = running.pop(piece.slot)
                if len(piece.ids) < len(reading.ids) and is_open(reading.index):
                    running[piece.slot] = replace(reading, done=len(piece.ids))

    def _read(
        self, work: Sequence[_Reading], cache: SlotCache | None, limits: CallLimits
    ) -> Iterator[tuple[int, Tensor]]:
        """Each reading's index and wanted logits."""
        for pack in _packs(work, limits):
            ids: list[int] = []
            positions: list[int] = []
            wanted: list[range] = []
            for reading, span in pack:
                skipped = min(len(span), max(0, reading.wanted - span.start))
                wanted.append(range(len(ids) + skipped, len(ids) + len(span)))
                ids += reading.ids[span.start : span.stop]
                positions += span
            segments = [
                SequenceSlice(len(span), reading.slot if cache else place, span.start)
                for place, (reading, span) in enumerate(pack)
            ]
            room = cache or Scratch(len(pack), _rounded(max(len(span) for _, span in pack)))
            keep = [position for span in wanted for position in span]
            logits = self._forward(ids, positions, self._planner(segments, room), keep)
            for (reading, _), span, end in zip(
                pack, wanted, accumulate(map(len, wanted)), strict=True
            ):
                if span:
                    yield reading.index, logits[end - len(span) : end]

    def _forward(
        self,
        ids: list[int],
        positions: list[int],
        plan: AttentionPlan,
        keep: list[int] | None = None,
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
        """Make room for `more` streams. Kept ones stay as far as the budget allows."""
        self._warn_if_few_fit(width)
        cache, kept = self._cache, self._kept
        needed = more + len(self._running())
        self._evict(kept.overdue())
        wide = [stream for stream in kept.ids if stream.length > width]
        self._evict([stream for stream in wide if self._room(stream.length) < needed])
        width = _rounded(max([width, *(stream.length for stream in kept.ids)]))
        wanted, slots = needed + len(kept.ids), cache.slots
        # Whole slots are cleared and copied, so one long prompt must not leave them wide for good.
        is_unfit = needed > slots or not width <= cache.width < 4 * width
        if must_resize := is_unfit or slots < min(wanted, self._room(cache.width)):
            roomy = min(2 * wanted, self._room(width)) if kept.ids else 0
            slots = max(needed, self.capacity(width), roomy)
        self._evict(kept.least_needed_first()[: max(0, wanted - slots)])
        if must_resize:
            cache.resize(slots, width, [slot for slot, one in enumerate(self._slots) if one])
            self._slots = [stream for stream in self._slots if stream]

    def _room(self, width: int) -> int:
        """The most slots, running and kept. Once memory has run out, none is added for keeping."""
        if self.budget != self._full_budget:
            return self.capacity(width)
        return self.budget.cache_tokens // _rounded(width)

    def _evict(self, streams: Sequence[Stream]) -> None:
        for stream in streams:
            self._kept.remove(stream)
            self.release(stream)

    def _running(self) -> list[Stream]:
        return [stream for stream in self._slots if stream and stream not in self._kept.ids]

    def _warn_if_few_fit(self, width: int) -> None:
        rows = max(1, self.capacity(width))
        if rows < min(_FEW_ROWS, self._full_budget.streams) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"Memory holds rows of {width:,} tokens for '{self.model.name_or_path}' only "
                f"{rows} at a time, which is slow. Shorter rows help. On a GPU, so does more for "
                "this model of --gpu-mem, --judge-gpu-mem or --scorer-gpu-mem, or --tp-size."
            )

    def _seat(self, stream: Stream) -> int:
        if None not in self._slots:
            self._slots.append(None)
        slot = self._slots.index(None)
        self._slots[slot] = stream
        return slot

    def _compact(self) -> list[Stream]:
        """Move the last running streams into the slots of finished ones."""
        slots, running = self._slots, self._running()
        gaps = (at for at, one in enumerate(slots) if not one or one in self._kept.ids)
        for stream in reversed(running):
            if (source := slots.index(stream)) < len(running):
                break
            target = next(gaps)
            if kept := slots[target]:
                self._cache.swap(source, target, _rounded(max(stream.length, kept.length)))
            else:
                self._cache.copy(source, target)
            slots[source], slots[target] = kept, stream
        return self._running()


def _rounded(width: int) -> int:
    return -(-width // _WIDTH_STEP) * _WIDTH_STEP


def _spans(reading: _Reading, limits: CallLimits) -> Iterator[range]:
    """The reading's positions, cut only where one call cannot take them."""
    start = reading.done
    while start < len(reading.ids):
        ends = len(reading.ids), start + limits.tokens, max(start, reading.wanted) + limits.logits
        yield range(start, start := min(ends))


def _packs(work: Sequence[_Reading], limits: CallLimits) -> Iterator[list[tuple[_Reading, range]]]:
    """The (reading, positions) of each call."""
    pack: list[tuple[_Reading, range]] = []
    tokens, logits = limits
    for reading in work:
        for span in _spans(reading, limits):
            wanted = len(range(max(span.start, reading.wanted), span.stop))
            if len(span) > tokens or wanted > logits:
                yield pack
                pack, (tokens, logits) = [], limits
            pack.append((reading, span))
            tokens, logits = tokens - len(span), logits - wanted
    if pack:
        yield pack
