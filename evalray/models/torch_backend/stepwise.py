"""The slower path for any other model: one stream at a time, with the model's own cache."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from evalray.models.contract import FIRST_LOOK, ScoreRequest
from evalray.models.torch_backend.batched import keeps_tokens_apart
from evalray.models.torch_backend.kept import KeptStreams
from evalray.models.torch_backend.runner import CallLimits, Stream
from evalray.models.torch_backend.shared_prefixes import Ids

# Architectures whose cache can drop a rejected draft. Each is tested with and without drafts.
CROPPABLE = frozenset({"bloom", "falcon", "gpt_neo", "gptj", "opt", "phi"})
# transformers' names for the state that a model hands back to continue from.
_STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _Context:
    ids: list[int] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)
    cache: Any = None


class StepwiseRunner:
    # Never a limit here: a prompt is read whole.
    read_tokens = 1

    def __init__(self, model: Any, room: int) -> None:
        """`room` is the bytes that the caches may take."""
        self.model, self._room, self._kept = model, room, KeptStreams()
        self._accepts = inspect.signature(model.forward).parameters
        self.can_take_back = model.config.model_type in CROPPABLE and keeps_tokens_apart(model)

    def capacity(self, width: int) -> int:
        return 1

    def start(self, prompts: Sequence[tuple[int, ...]], width: int) -> tuple[list[Stream], Tensor]:
        opened = [self._open(prompt) for prompt in prompts]
        streams = [Stream(len(ids), row, context) for row, (context, ids) in enumerate(opened)]
        for row, (kept, length) in self._kept.hand_over(prompts).items():
            self.take_back(kept, kept.length - length)
            streams[row].state, opened[row] = kept.state, (kept.state, prompts[row][length:])
        self._make_room(len(prompts) * width)
        logits = [self._extend(context, ids, 1) for context, ids in opened]
        return streams, torch.cat(logits)

    def advance(self, streams: Sequence[Stream], tokens: Sequence[Sequence[int]]) -> Tensor:
        logits: list[Tensor] = []
        for stream, ids in zip(streams, tokens, strict=True):
            stream.row, stream.length = sum(map(len, logits)), stream.length + len(ids)
            logits.append(self._extend(stream.state, ids, len(ids)))
        return torch.cat(logits)

    def take_back(self, stream: Stream, count: int) -> None:
        stream.length -= count
        if count:
            stream.state.cache.crop(-count)

    def release(self, stream: Stream, keep: Ids = ()) -> None:
        if keep and self.can_take_back:
            self._kept.add(stream, keep)
        else:
            stream.state = None

    def expect(self, prompt: Ids) -> int:
        return self._kept.expect(prompt)

    def forget(self) -> None:
        self._kept = KeptStreams()

    def halve(self, alone: bool) -> bool:
        had_kept = bool(self._kept.ids)
        self.forget()
        self._room //= 2
        return had_kept or not alone

    def teacher_force(
        self, requests: Sequence[ScoreRequest], limits: CallLimits, is_open: Callable[[int], bool]
    ) -> Iterator[tuple[int, Tensor]]:
        positions = limits.logits
        for index, request in enumerate(requests):
            forced = request.ids[request.start :]
            # Each piece is read from the start: recurrent models take one token at a time once
            # they have a state, and give wrong logits for more.
            first = positions if request.floor is None else min(positions, FIRST_LOOK)
            for start, end in pairwise([0, *range(first, len(forced), positions), len(forced)]):
                if not is_open(index):
                    break
                context, ids = self._open(request.ids[: request.start])
                yield index, self._extend(context, [*ids, *forced[: end - 1]], end - start)

    def _make_room(self, tokens: int) -> None:
        """Drop kept streams until so many more tokens fit."""
        overdue = self._kept.overdue()
        tokens += sum(stream.length for stream in self._kept.ids)
        for stream in self._kept.least_needed_first():
            size = sum(one.keys.nbytes + one.values.nbytes for one in stream.state.cache.layers)
            if stream not in overdue and tokens * size <= self._room * stream.length:
                break
            self._kept.remove(stream)
            tokens -= stream.length

    def _open(self, prompt: Sequence[int]) -> tuple[_Context, Sequence[int]]:
        """A fresh context, and the ids that the decoder reads first."""
        config = self.model.config
        if not config.is_encoder_decoder:
            return _Context(), prompt
        encoded = self.model.get_encoder()(input_ids=self._tensor(prompt))
        start = self.model.generation_config.decoder_start_token_id
        return _Context(arguments={"encoder_outputs": encoded}), [start]

    def _extend(self, context: _Context, ids: Sequence[int], keep: int) -> Tensor:
        """Logits after the last `keep` of the new ids."""
        context.ids += ids
        name = "decoder_input_ids" if self.model.config.is_encoder_decoder else "input_ids"
        arguments = {name: self._tensor(context.ids if context.cache is None else ids)}
        options = {"use_cache": True, "logits_to_keep": keep}
        options = {key: value for key, value in options.items() if key in self._accepts}
        output = self.model(**arguments, **options, **context.arguments)
        for key in _STATE_NAMES:
            if key in self._accepts and output.get(key) is not None:
                context.arguments[key] = context.cache = output[key]
        logits: Tensor = output.logits[0, -keep:]
        return logits

    def _tensor(self, ids: Sequence[int]) -> Tensor:
        return torch.tensor([ids], device=self.model.device)
