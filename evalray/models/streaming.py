"""Reading a reply while it is being written. The pieces join to exactly the finished text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from evalray.errors import EvalrayError
from evalray.models.job import Job
from evalray.models.tokenizer import Tokenizer

# What a decoder shows for a character whose bytes are not all there.
_UNFINISHED = "\ufffd"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class Piece:
    text: str = ""
    thinking: str = ""

    def __bool__(self) -> bool:
        return bool(self.text or self.thinking)


class StreamDecoder:
    """Holds back whatever a later token could change or take away. Any one thread may read."""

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
        text = self._tokenizer.decode(ids, after=request.prompt.ids).rstrip(_UNFINISHED)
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
