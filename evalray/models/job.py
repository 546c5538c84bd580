"""One generation request from submission to result, and reading its reply while it is written."""

import re
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from evalray.errors import EvalrayError
from evalray.methods import DecodingRow
from evalray.models.contract import FinishReason, GenerateRequest, Generation, Progress, Target
from evalray.models.thinking import UNFINISHED, Markers
from evalray.models.tokenizer import REPLACEMENT, Tokenizer

# Roughly how many prompt tokens are read in the time it takes to generate one.
_PREFILL_SPEED = 6


def does_not_fit(request: GenerateRequest, context_length: int | None) -> str | None:
    """Why the request cannot run, if it cannot. Nothing is ever cut to make it fit."""
    prompts = [prompt for prompt in (request.prompt, request.second_prompt) if prompt]
    if not all(prompt.ids for prompt in prompts):
        return "The prompt has no tokens."
    longest, new = max(len(prompt.ids) for prompt in prompts), request.decoding.max_new_tokens
    if context_length and longest + new > context_length:
        return (
            f"A prompt of {longest:,} tokens and {new:,} new tokens do not fit "
            f"the model's {context_length:,}."
        )
    return None


class _StopFinder:
    """Follows an output token by token, and looks for its answer only on seeing a stop string."""

    def __init__(
        self, request: GenerateRequest, tokenizer: Tokenizer, opened: Markers | None
    ) -> None:
        self._prompt, self._decoding = request.prompt, request.decoding
        self._tokenizer, self._opened = tokenizer, opened
        self._any = re.compile("|".join(map(re.escape, self._decoding.stop)))
        self._longest = max(map(len, self._decoding.stop))
        # The text so far, and the offset before which no stop string of the answer can begin.
        self._parts, self._clear = [""], 0
        # Its last characters, if it ends in a plain token and no stop string is in sight.
        self._tail = ""

    def ends_with_last(self, ids: Sequence[int]) -> bool:
        """Whether the answer now holds a stop string. Ask after each token."""
        piece = self._tokenizer.piece(ids[-1])
        if piece and self._tail and not self._any.search(tail := self._tail + piece):
            self._parts.append(piece)
            self._tail = tail[-self._longest :]
            return False
        before = "".join(self._parts)
        text = self._tokenizer.decode_last(ids, before, self._prompt.ids)
        if not text.startswith(before):
            kept = before.rstrip(REPLACEMENT)
            clear = len(kept) - self._longest if text.startswith(kept) else 0
            self._clear = min(self._clear, clear)
        found = self._any.search(text, self._clear)
        self._parts, self._tail = [text], text[-self._longest :] if piece and not found else ""
        if not found:
            self._clear = max(self._clear, len(text) - self._longest)
            return False
        # In a chat, a stop string may be part of a marker or of the space before one.
        growing = bool(self._prompt.turns)
        reply = self._tokenizer.conventions.split(text, self._opened, growing)
        if growing:
            thought = reply.thinking_at + len(reply.thinking or "")
            self._clear = max(self._clear, thought if reply.unfinished else reply.answer_at)
        return self._decoding.stop_at(reply.answer) is not None


class _Alignment:
    """Follows an output's edit distance to each prefix of its target that is near in length."""

    def __init__(self, target: Target, limit: int) -> None:
        self._target, self._limit, self._count = target, limit, 0
        self._costs = {length: length for length in self._band()}

    def strays_with(self, token: int) -> bool:
        """Whether no ending can now bring the output near enough. Ask for each token."""
        ids, too_many = self._target.ids, self._target.edits + 1
        self._count += 1
        before, costs = self._costs, dict[int, int]()
        for length in self._band():
            costs[length] = min(
                before.get(length, too_many) + 1,
                costs.get(length - 1, too_many) + 1,
                before.get(length - 1, too_many) + (not length or ids[length - 1] != token),
            )
        self._costs = costs
        # What is left of the target costs an edit for each token that the output has no room for.
        least = len(ids) - (self._limit - self._count)
        return all(cost + max(0, least - length) >= too_many for length, cost in costs.items())

    def _band(self) -> range:
        ids, edits = self._target.ids, self._target.edits
        return range(max(0, self._count - edits), min(len(ids), self._count + edits) + 1)


class Job:
    def __init__(
        self, request: GenerateRequest, tokenizer: Tokenizer, progress: Progress | None = None
    ) -> None:
        self.request = request
        self.row = DecodingRow(
            request.prompt.ids,
            request.seed,
            request.decoding.temperature == 0,
            stop=request.decoding.stop,
            lead_in=request.lead_in,
            lead_ids=tokenizer.encode_texts([request.lead_in])[0] if request.lead_in else (),
        )
        self.result: Future[Generation] = Future()
        self._tokenizer = tokenizer
        self._opened = tokenizer.conventions.opened_by(request.prompt)
        self._progress = progress
        self._reported = 0.0
        self._reading = len(request.prompt.ids) / _PREFILL_SPEED
        self._stops = _StopFinder(request, tokenizer, self._opened) if self.row.stop else None
        target, limit = request.target, request.decoding.max_new_tokens
        self._alignment = _Alignment(target, limit) if target else None
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self._is_changed = False

    @property
    def done(self) -> bool:
        return self.result.done()

    @property
    def streams(self) -> list[tuple[int, ...]]:
        """Each stream's ids so far: what an engine reads to start or to take up the job."""
        prompts = (self.request.prompt, self.request.second_prompt)
        return [(*prompt.ids, *self.row.generated) for prompt in prompts if prompt]

    def add(
        self,
        token: int,
        logprob: float | None = None,
        top: dict[int, float] | None = None,
        is_changed: bool = False,
    ) -> None:
        """Take the next token, and finish if it is the last."""
        self._is_changed |= is_changed
        if token in self._tokenizer.end_ids:
            return self._finish("stop")
        generated, limit = self.row.generated, self.request.decoding.max_new_tokens
        generated.append(token)
        if logprob is not None:
            self._logprobs.append(logprob)
            self._top_logprobs.append(top or {})
        if self._stops and self._stops.ends_with_last(generated):
            return self._finish("stop")
        if len(generated) >= limit:
            return self._finish("length")
        if self._alignment and self._alignment.strays_with(token):
            return self._finish("strayed")
        return self._report((self._reading + len(generated)) / (self._reading + limit))

    def fail(self, error: str) -> None:
        self._report(1.0)
        self.result.set_result(Generation(error=error))

    def _finish(self, reason: FinishReason) -> None:
        text = self._tokenizer.decode(self.row.generated, after=self.request.prompt.ids)
        reply = self._tokenizer.conventions.split(text, self._opened)
        cut = self.request.decoding.stop_at(reply.answer)
        reason = reason if cut is None else "stop"
        # A target is compared with all the tokens, so straying is a result even in the thinking.
        is_unfinished = reply.unfinished and reason != "strayed"
        self._report(1.0)
        self.result.set_result(
            Generation(
                text=reply.answer[:cut],
                token_ids=tuple(self.row.generated),
                finish_reason="unfinished_thinking" if is_unfinished else reason,
                thinking=reply.thinking,
                error=UNFINISHED if is_unfinished else None,
                logprobs=tuple(self._logprobs),
                top_logprobs=tuple(self._top_logprobs),
                is_changed=self._is_changed,
            )
        )

    def _report(self, share: float) -> None:
        if self._progress:
            self._progress(share - self._reported)
        self._reported = share


@dataclass(frozen=True)
class Piece:
    text: str = ""
    thinking: str = ""

    def __bool__(self) -> bool:
        return bool(self.text or self.thinking)


class StreamDecoder:
    """Reads a job's reply in pieces that join to exactly the finished text, on any one thread.

    It holds back whatever a later token could change or take away.
    """

    def __init__(self, job: Job, tokenizer: Tokenizer) -> None:
        self._job, self._tokenizer = job, tokenizer
        self._opened = tokenizer.conventions.opened_by(job.request.prompt)
        self._shown = Piece()
        # The ids that have been decoded, and their text.
        self._ids: list[int] = []
        self._text = ""

    def read(self) -> Piece:
        """What has become certain since the last call: once the job is done, all the rest."""
        if self._job.done:
            result = self._job.result.result()
            if result.finish_reason == "error":
                return Piece()
            certain = Piece(result.text, result.thinking or "")
        else:
            certain = self._certain()
        shown, self._shown = self._shown, certain
        if not (
            certain.text.startswith(shown.text) and certain.thinking.startswith(shown.thinking)
        ):
            raise EvalrayError("This model's tokenizer revises earlier text, so it cannot stream.")
        return Piece(certain.text[len(shown.text) :], certain.thinking[len(shown.thinking) :])

    def _certain(self) -> Piece:
        request, new = self._job.request, self._job.row.generated[len(self._ids) :]
        while new and self._may_be_spoilt(new[-1]):
            new.pop()
        for token in new:
            self._ids.append(token)
            self._text = self._tokenizer.decode_last(self._ids, self._text, request.prompt.ids)
        text = self._text.rstrip(REPLACEMENT)
        reply = self._tokenizer.conventions.split(text, self._opened, growing=True)
        return Piece(_before_any(reply.answer, request.decoding.stop), reply.thinking or "")

    def _may_be_spoilt(self, token: int) -> bool:
        tokenizer = self._tokenizer
        if tokenizer.piece(token):
            return False
        # A special token shows nothing, so it does not end a run of byte tokens.
        return tokenizer.is_byte(token) or not tokenizer.decode([token])


def _before_any(text: str, marks: Iterable[str]) -> str:
    """The text up to the first place where a mark begins, or could once more text follows."""
    end = len(text)
    for mark in marks:
        place = text.find(mark)
        if place < 0:
            tail = range(max(0, len(text) - len(mark) + 1), len(text))
            place = next((at for at in tail if mark.startswith(text[at:])), end)
        end = min(end, place)
    return text[:end]
