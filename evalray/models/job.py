"""One generation request from submission to result, and reading its reply while it is written."""

import re
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass

from evalray.errors import EvalrayError
from evalray.methods import DecodingRow
from evalray.models.contract import FinishReason, GenerateRequest, Generation, Progress
from evalray.models.thinking import UNFINISHED, Reply
from evalray.models.tokenizer import Tokenizer

# Roughly how many prompt tokens are read in the time it takes to generate one.
_PREFILL_SPEED = 6
# What a decoder shows for a character whose bytes are not all there.
_REPLACEMENT = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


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
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []

    @property
    def done(self) -> bool:
        return self.result.done()

    @property
    def streams(self) -> list[tuple[int, ...]]:
        """Each stream's ids so far: what an engine reads to start or to take up the job."""
        prompts = (self.request.prompt, self.request.second_prompt)
        return [(*prompt.ids, *self.row.generated) for prompt in prompts if prompt]

    def add(
        self, token: int, logprob: float | None = None, top: dict[int, float] | None = None
    ) -> None:
        """Take the next token, and finish if it is the last."""
        decoding = self.request.decoding
        if token in self._tokenizer.end_ids:
            return self._finish("stop")
        self.row.generated.append(token)
        if logprob is not None:
            self._logprobs.append(logprob)
            self._top_logprobs.append(top or {})
        # In a chat, a stop string may be part of a marker or of the space before one.
        growing = bool(self.request.prompt.turns)
        if decoding.stop and decoding.stop_at(self._reply(growing).answer) is not None:
            return self._finish("stop")
        if len(self.row.generated) >= decoding.max_new_tokens:
            return self._finish("length")
        prompt = len(self.row.prompt_ids) / _PREFILL_SPEED
        return self._report((prompt + len(self.row.generated)) / (prompt + decoding.max_new_tokens))

    def fail(self, error: str) -> None:
        self._report(1.0)
        self.result.set_result(Generation(error=error))

    def _finish(self, reason: FinishReason) -> None:
        reply = self._reply()
        cut = self.request.decoding.stop_at(reply.answer)
        reason = reason if cut is None else "stop"
        self._report(1.0)
        self.result.set_result(
            Generation(
                text=reply.answer[:cut],
                token_ids=tuple(self.row.generated),
                finish_reason="unfinished_thinking" if reply.unfinished else reason,
                thinking=reply.thinking,
                error=UNFINISHED if reply.unfinished else None,
                logprobs=tuple(self._logprobs),
                top_logprobs=tuple(self._top_logprobs),
            )
        )

    def _reply(self, growing: bool = False) -> Reply:
        text = self._tokenizer.decode(self.row.generated, after=self.request.prompt.ids)
        return self._tokenizer.conventions.split(text, self._opened, growing)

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
        request, ids = self._job.request, list(self._job.row.generated)
        while ids and self._may_be_spoilt(ids[-1]):
            ids.pop()
        text = self._tokenizer.decode(ids, after=request.prompt.ids).rstrip(_REPLACEMENT)
        reply = self._tokenizer.conventions.split(text, self._opened, growing=True)
        return Piece(_before_any(reply.answer, request.decoding.stop), reply.thinking or "")

    def _may_be_spoilt(self, token: int) -> bool:
        """SentencePiece decodes a run of byte tokens as one, and a bad byte ruins all of it."""
        name = self._tokenizer.transformers.convert_ids_to_tokens(token)
        # A special token shows nothing, so it does not end such a run.
        return bool(_BYTE_TOKEN.fullmatch(name or "")) or not self._tokenizer.decode([token])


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
