"""The one stage of a selfcheck run. The scorers live beside the model, and share its GPU."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from evalray.suites.base import InputRow, Worker
from evalray.suites.columns import is_refused
from evalray.suites.selfcheck.checker import Checker, judge_sentences
from evalray.suites.selfcheck.generation import PendingRow, Writer
from evalray.suites.selfcheck.schema import SAMPLE, sentence_id
from evalray.suites.selfcheck.scorers import Scores
from evalray.suites.selfcheck.thresholds import Threshold
from evalray.suites.stages import ModelStage

# Roughly how much of a shard's time generating takes.
_WRITING_SHARE = 0.7


class SelfcheckStage(ModelStage):
    def __init__(self, checker: Checker, writer: Writer | None, seed: int) -> None:
        self._checker, self._writer, self._seed = checker, writer, seed

    def _load(self, worker: Worker) -> None:
        self._scorers = self._checker.load(worker.device, worker.threads, self._loaded)
        if self._writer:
            self._load_model(self._checker.leave_room(self._writer.spec, worker.device), worker)

    def __call__(self, batch: pa.Table) -> pa.Table:
        drafts = [PendingRow.of(row, self._seed) for row in batch.to_pylist()]
        work = float(len(self._scorers) * sum(planned_sentences(one.row) for one in drafts))
        if self._writer:
            writing = _WRITING_SHARE * work
            drafts = self._writer.complete(
                drafts, self._model, self._prompter, lambda done: self._progress(done * writing)
            )
            work -= writing
        sound = [draft.passage for draft in drafts if not draft.error]
        results = {}
        for group, score in self._scorers.items():
            results[group] = iter(score(sound))
            self._progress(work / len(self._scorers))
        samples: list[dict[str, Any]] = []
        for draft in drafts:
            for group, found in results.items():
                scores = Scores(error=draft.error) if draft.error else next(found)
                samples += sentence_rows(draft, group, scores, self._checker.thresholds.get(group))
        return pa.Table.from_pylist(samples, SAMPLE)


def planned_sentences(row: InputRow) -> int:
    """Of an answer that is yet to be written, only the first is sure to have a row."""
    return len(row["sentences"] or ()) or 1


def sentence_rows(
    draft: PendingRow, group: str, scores: Scores, threshold: Threshold | None = None
) -> Iterator[dict[str, Any]]:
    row, passage = draft.row, draft.passage
    finish_reason = draft.columns.get("finish_reason")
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
    counts = {**scores.counts, "cut_samples": draft.cut_samples}
    once = {
        **draft.columns,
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
