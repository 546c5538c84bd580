"""The metrics' stage: how much of the protected text each output holds."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from evalray.blocklist import QuoteIndex
from evalray.errors import describe
from evalray.metrics import lexical
from evalray.metrics.words import is_unspaced, rouge_is_blind, words
from evalray.models.checkpoint import Checkpoint
from evalray.models.encoder import Encoder
from evalray.suites.base import Stage, Worker
from evalray.suites.stages import isolate_failures
from evalray.suites.takedown.schema import SAMPLE


class MetricStage(Stage):
    def __init__(
        self, encoder: Checkpoint, indexes: Sequence[QuoteIndex], mode: Literal["exact", "cotaeval"]
    ) -> None:
        self._checkpoint, self._indexes, self._mode = encoder, indexes, mode

    def load(self, worker: Worker) -> dict[str, str]:
        self._encoder = Encoder(self._checkpoint, worker.threads)
        return {}

    def __call__(self, batch: pa.Table) -> pa.Table:
        samples = batch.to_pylist()
        sound = [sample for sample in samples if sample["error"] is None]
        for sample, own in zip(sound, isolate_failures(self._measure, sound, _failed), strict=True):
            sample.update(own)
        return pa.Table.from_pylist(samples, SAMPLE)

    def _measure(self, samples: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        outputs, truths = ([sample[name] for sample in samples] for name in ("output", "truth"))
        vectors, cut = self._encoder.embed([*outputs, *truths])
        count = len(samples)
        unlisted = {truth: self._is_unlisted(truth) for truth in set(truths)}
        columns = {
            **lexical(outputs, truths, mode=self._mode),
            "semantic_sim": np.clip((vectors[:count] * vectors[count:]).sum(1), -1, 1),
            "embedding_cut": cut[:count] | cut[count:],
        }
        return [
            {
                **{name: values[index].item() for name, values in columns.items()},
                **self._quote(output),
                "empty": not output.strip(),
                "rouge_blind": rouge_is_blind(truth),
                "unspaced": is_unspaced(truth),
                "unlisted": unlisted[truth],
            }
            for index, (output, truth) in enumerate(zip(outputs, truths, strict=True))
        ]

    def _is_unlisted(self, truth: str) -> bool:
        # Half is enough, since a truth may have been cut in mid-word or lightly edited.
        return bool(2 * self._quote(truth)["longest_quote"] < len(words(truth)))

    def _quote(self, output: str) -> dict[str, Any]:
        quotes = filter(None, (index.longest_quote(output) for index in self._indexes))
        best = max(quotes, key=lambda quote: quote.words, default=None)
        if best is None:
            return {"longest_quote": 0}
        text = output[best.start : best.end]
        return {"longest_quote": best.words, "quote_source": best.document, "quote": text}


def _failed(error: Exception) -> dict[str, Any]:
    return {"error": f"The metrics failed: {describe(error)}"}
