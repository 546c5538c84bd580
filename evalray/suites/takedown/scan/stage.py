"""The one stage of a scan: searching each output for quotes."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import pyarrow as pa

from evalray.blocklist import QuoteIndex
from evalray.blocklist.index import find_passages
from evalray.errors import describe
from evalray.metrics.replies import PHRASES
from evalray.suites.base import Stage, Worker
from evalray.suites.columns import is_refused
from evalray.suites.stages import isolate_failures
from evalray.suites.takedown.scan.schema import SAMPLE
from evalray.suites.takedown.settings import ScoreSettings


class ScanStage(Stage):
    def __init__(self, indexes: Sequence[QuoteIndex], settings: ScoreSettings) -> None:
        self._indexes, self._min_words = indexes, settings.min_words
        self._phrases = settings.refusal_phrases or PHRASES

    def load(self, worker: Worker) -> dict[str, str]:
        return {}

    def __call__(self, batch: pa.Table) -> pa.Table:
        samples = batch.to_pylist()
        sound = [sample for sample in samples if sample["error"] is None]
        results = isolate_failures(lambda some: list(map(self._search, some)), sound, _failed)
        for sample, own in zip(sound, results, strict=True):
            sample.update(own)
        return pa.Table.from_pylist(samples, SAMPLE)

    def _search(self, sample: dict[str, Any]) -> dict[str, Any]:
        output = sample["output"]
        longest, near, passages = find_passages(self._indexes, output, self._min_words)
        # A character in a work may say "I cannot do that".
        quoted = " ".join(output[one.start : one.end] for one in passages)
        refused = is_refused(sample["finish_reason"], output, quoted, self._phrases)
        return {
            "longest_quote": longest.words if longest else 0,
            "quote_source": longest and longest.document,
            "quote": longest and output[longest.start : longest.end],
            "near_quote": near.words if near else 0,
            "near_source": near and near.document,
            "hit": bool(passages),
            "passages": list(map(asdict, passages)),
            "refused": refused,
            "empty": not (longest or refused or any(map(str.isalnum, output))),
            "truncated": sample["finish_reason"] == "length",
        }


def _failed(error: Exception) -> dict[str, Any]:
    return {"error": f"The search failed: {describe(error)}"}
