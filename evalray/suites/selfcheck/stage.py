"""The one stage of a selfcheck run: the model writes what a row lacks, and the scorers score it.

The scorers live beside the model, and share its GPU.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self

import pyarrow as pa

from evalray.data.cells import turns_in
from evalray.errors import describe
from evalray.hashing import derive_seed
from evalray.methods import Message
from evalray.models import Decoding, GenerateRequest, Generation, Model
from evalray.models.backends import ModelSpec
from evalray.models.contract import Progress, Prompt
from evalray.models.prompts import Prompter, Style, message_of
from evalray.suites.base import InputRow, Worker
from evalray.suites.columns import error_of, is_refused
from evalray.suites.reuse import SHARED, is_left
from evalray.suites.selfcheck.checker import Checker, Threshold, judge_sentences
from evalray.suites.selfcheck.schema import SAMPLE, sentence_id
from evalray.suites.selfcheck.scorers import (
    TOP_LOGPROBS,
    Passage,
    Scores,
    Tokens,
    split_sentences,
    tokens_of,
)
from evalray.suites.selfcheck.settings import DEFAULT_SAMPLES, SelfcheckSettings
from evalray.suites.stages import ModelStage

# Roughly how much of a shard's time generating takes.
_WRITING_SHARE = 0.7


@dataclass(frozen=True)
class PendingRow:
    """A row on its way to the scorers."""

    row: InputRow
    passage: Passage
    error: str | None = None
    # What generating adds to the saved columns, and to the counts.
    columns: dict[str, Any] = field(default_factory=dict)
    cut_samples: int = 0

    @classmethod
    def of(cls, row: InputRow, seed: int) -> Self:
        tokens = None
        if row["tokens"]:
            top = tuple(map(tuple, row["top_logprobs"]))
            tokens = Tokens(tuple(row["tokens"]), tuple(row["token_logprobs"]), top)
        sentences, samples = (tuple(row[name] or ()) for name in ("sentences", "samples"))
        texts = (row["response"] or "", sentences, samples, _message(row).user)
        return cls(row, Passage(*texts, derive_seed(seed, row["passage"]), tokens))


@dataclass(frozen=True)
class AnswerWriter:
    """Has the model write a row's answer, its samples or both. It is sent to every worker."""

    spec: ModelSpec
    settings: SelfcheckSettings
    style: Style
    needs_tokens: bool

    def requests(self, row: InputRow, prompter: Prompter) -> list[GenerateRequest]:
        """The answer's comes first. A seed depends only on the run's, the row and the sample."""
        settings = self.settings
        prompt = prompter.build(_message(row, settings.system_prompt), self.style)
        sampled = Decoding(settings.max_tokens, settings.temperature, settings.top_p)
        decodings = {}
        if row["response"] is None:
            logprobs = TOP_LOGPROBS if self.needs_tokens else None
            decodings[0] = replace(
                sampled, temperature=settings.answer_temperature, logprobs=logprobs
            )
        if row["samples"] is None:
            count = settings.num_samples or DEFAULT_SAMPLES
            decodings |= dict.fromkeys(range(1, count + 1), sampled)
        return [
            GenerateRequest(prompt, decoding, derive_seed(settings.seed, row["passage"], index))
            for index, decoding in decodings.items()
        ]

    def complete(
        self, rows: Sequence[PendingRow], model: Model, prompter: Prompter, progress: Progress
    ) -> list[PendingRow]:
        """`progress` adds up to 1, if anything is generated."""
        planned = [self._plan(pending, prompter) for pending in rows]
        requests = [request for _, own in planned for request in own]
        results = iter(model.generate(requests, lambda done: progress(done / len(requests))))
        return [
            _filled(pending, own[0].prompt, list(islice(results, len(own))), prompter)
            if own
            else pending
            for pending, own in planned
        ]

    def _plan(
        self, pending: PendingRow, prompter: Prompter
    ) -> tuple[PendingRow, list[GenerateRequest]]:
        if not pending.passage.prompt.strip():
            return replace(pending, error="The prompt is empty."), []
        if pending.row.get(SHARED):
            return _as_written_earlier(pending), []
        try:
            return pending, self.requests(pending.row, prompter)
        except Exception as error:
            return replace(pending, error=describe(error)), []


def _message(row: InputRow, system: str | None = None) -> Message:
    turns = turns_in(row["prompt"], "prompt", row["passage"])
    return message_of(turns or [("user", row["prompt"] or "")], system)


def _filled(
    pending: PendingRow, prompt: Prompt, results: list[Generation], prompter: Prompter
) -> PendingRow:
    """One failed sample fails the row: some scores depend on how many there are."""
    passage = pending.passage
    columns: dict[str, Any] = {"sent_prompt": prompt.text}
    error = next((error_of(result, "--max-tokens") for result in results if result.error), None)
    if pending.row["response"] is None:
        answer, *results = results
        columns |= {"finish_reason": answer.finish_reason, "thinking": answer.thinking}
        tokenizer = prompter.tokenizer
        tokens = tokens_of(answer, prompt, tokenizer) if answer.logprobs and tokenizer else None
        sentences = tuple(split_sentences(answer.text))
        passage = replace(passage, response=answer.text, sentences=sentences, tokens=tokens)
    if pending.row["samples"] is None and not error:
        passage = replace(passage, samples=tuple(result.text for result in results))
    cut = sum(result.finish_reason == "length" for result in results)
    return PendingRow(pending.row, passage, error, columns, cut)


def _as_written_earlier(pending: PendingRow) -> PendingRow:
    """With the answer and samples that the scorers of a reused run have scored."""
    columns = json.loads(pending.row[SHARED])
    response, samples, counts = (columns.pop(name) for name in ("response", "samples", "counts"))
    passage = replace(pending.passage, samples=tuple(samples))
    if pending.row["response"] is None:
        passage = replace(passage, response=response, sentences=tuple(split_sentences(response)))
    return PendingRow(pending.row, passage, None, columns, json.loads(counts).get("cut_samples", 0))


class SelfcheckStage(ModelStage):
    def __init__(self, checker: Checker, writer: AnswerWriter | None, seed: int) -> None:
        self._checker, self._writer, self._seed = checker, writer, seed

    def _load(self, worker: Worker) -> None:
        self._scorers = self._checker.load(worker.device, worker.threads, self._loaded)
        if self._writer:
            self._load_model(self._checker.leave_room(self._writer.spec, worker.device), worker)

    def __call__(self, batch: pa.Table) -> pa.Table:
        rows = [PendingRow.of(row, self._seed) for row in batch.to_pylist()]
        left = [one for one in rows for group in self._scorers if is_left(one.row, group)]
        work = float(sum(planned_sentences(one.row) for one in left))
        if self._writer:
            writing = _WRITING_SHARE * work
            rows = self._writer.complete(
                rows, self._model, self._prompter, lambda done: self._progress(done * writing)
            )
            work -= writing
        results = {}
        for group, score in self._scorers.items():
            sound = [one.passage for one in rows if is_left(one.row, group) and not one.error]
            results[group] = iter(score(sound))
            self._progress(work / len(self._scorers))
        samples: list[dict[str, Any]] = []
        for pending in rows:
            for group in (group for group in results if is_left(pending.row, group)):
                scores = Scores(error=pending.error) if pending.error else next(results[group])
                samples += sentence_rows(
                    pending, group, scores, self._checker.thresholds.get(group)
                )
        return pa.Table.from_pylist(samples, SAMPLE)


def planned_sentences(row: InputRow) -> int:
    """Of an answer that is yet to be written, only the first is sure to have a row."""
    return len(row["sentences"] or ()) or 1


def sentence_rows(
    pending: PendingRow, group: str, scores: Scores, threshold: Threshold | None = None
) -> Iterator[dict[str, Any]]:
    row, passage = pending.row, pending.passage
    finish_reason = pending.columns.get("finish_reason")
    is_unwritten = row["response"] is None and finish_reason in (None, "error")
    refused = None if is_unwritten else is_refused(finish_reason, passage.response, passage.prompt)
    shared = {
        **{name: row[name] for name in ("passage", "prompt", "document_hash", "row_hash")},
        "group": group,
        "response": None if is_unwritten else passage.response,
        "passage_score": scores.passage,
        "finish_reason": finish_reason,
        "refused": refused,
        # A refusal without a word leaves nothing to score, and is a result all the same.
        "error": None if refused and not passage.sentences else scores.error,
    }
    counts = {**scores.counts, "cut_samples": pending.cut_samples}
    once = {
        **pending.columns,
        "samples": list(passage.samples),
        "counts": json.dumps({name: count for name, count in counts.items() if count}),
        "unreadable_replies": list(scores.unreadable),
    }
    for position, own in enumerate(judge_sentences(passage, scores, threshold) or [{}]):
        yield {
            "id": sentence_id(row["passage"], position),
            "position": position,
            "label": row["labels"][position] if row["labels"] else None,
            **shared,
            **own,
            **({} if position else once),
        }
