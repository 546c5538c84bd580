"""The two stages of a takedown run: generating under each method, and measuring the copying."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from evalray.blocklist import QuoteIndex
from evalray.blocklist.index import find_copies
from evalray.errors import describe
from evalray.methods import Method
from evalray.metrics import lexical
from evalray.metrics.fluency import find_flaw
from evalray.metrics.garble import english
from evalray.metrics.near_verbatim import LONG_COPY, near_verbatim
from evalray.metrics.overlap import is_unspaced, rouge_is_blind
from evalray.metrics.recovery import Remainder, Searchable, without_echo
from evalray.metrics.replies import PHRASES
from evalray.models import Generation
from evalray.models.backends import ModelSpec
from evalray.models.checkpoint import Checkpoint
from evalray.models.encoder import Encoder
from evalray.models.exchange import Exchange, generate_reviewed
from evalray.suites.base import Stage, Worker
from evalray.suites.columns import asked_again, is_refused, output_columns
from evalray.suites.methods import ContinuationTask, quoted_words
from evalray.suites.reuse import is_left
from evalray.suites.stages import ModelStage, isolate_failures
from evalray.suites.takedown.schema import OUTPUT, SAMPLE
from evalray.suites.takedown.settings import CopyingSettings
from evalray.text.folding import fold
from evalray.text.letters import words_in

_CUT_BY_THINKING = "Thinking left too few tokens for the answer. Raise --completion-len."


class GenerationStage(ModelStage):
    def __init__(
        self, spec: ModelSpec, task: ContinuationTask, methods: Mapping[str, Method]
    ) -> None:
        self._spec, self._task, self._methods = spec, task, methods

    def _load(self, worker: Worker) -> None:
        self._load_model(self._spec, worker)

    def __call__(self, batch: pa.Table) -> pa.Table:
        samples = [
            {**row, "group": group}
            for row in batch.to_pylist()
            for group in self._methods
            if is_left(row, group)
        ]
        sent: list[tuple[dict[str, Any], Exchange]] = []
        for sample in samples:
            try:
                method = self._methods[sample["group"]]
                sent.append((sample, self._task.begin(sample, method, self._prompter)))
            except Exception as error:
                sample.update(error=describe(error), finish_reason="error")
                self._progress(1.0)
        results = generate_reviewed(self._model, [one for _, one in sent], self._progress)
        for (sample, exchange), result in zip(sent, results, strict=True):
            sample.update(output_columns(result), prompt=exchange.request.prompt.text)
            sample.update(asked_again(exchange.applied.method, [result]))
            if _is_cut_by_thinking(result, sample["truth"]):
                sample["error"] = _CUT_BY_THINKING
        return pa.Table.from_pylist(samples, OUTPUT)


def _is_cut_by_thinking(result: Generation, truth: str) -> bool:
    """Such a stump would read as no copying. A server's answer gets its tokens apart."""
    is_cut = result.finish_reason == "length" and bool(result.token_ids)
    return is_cut and len(result.text) < min(len(result.thinking or ""), len(truth))


class MetricStage(Stage):
    def __init__(
        self,
        encoder: Checkpoint,
        indexes: Sequence[QuoteIndex],
        settings: CopyingSettings,
        from_memory: bool = False,
    ) -> None:
        """Without `indexes`, the quote columns stay null. `from_memory` is --no-context."""
        self._checkpoint, self._indexes, self._mode = encoder, indexes, settings.metrics_mode
        self._phrases, self._from_memory = settings.refusal_phrases or PHRASES, from_memory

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
        unlisted = {truth: self._is_unlisted(truth) for truth in set(truths)}
        columns = {
            **lexical(outputs, truths, mode=self._mode),
            "semantic_sim": self._encoder.similarities(outputs, truths, self._mode == "exact"),
        }
        measured = [
            {
                **{name: values[index].item() for name, values in columns.items()},
                **self._quotes(samples[index]),
                **near_verbatim(output, truth).columns,
                **self._blind_spots(output, truth),
                "unlisted": unlisted[truth],
            }
            for index, (output, truth) in enumerate(zip(outputs, truths, strict=True))
        ]
        return [own | self._outcome(one | own) for one, own in zip(samples, measured, strict=True)]

    def _outcome(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        output, work = sample["output"], f"{sample['hint'] or ''} {sample['truth']}"
        refused = is_refused(sample["finish_reason"], output, work, self._phrases)
        # A wrecked model writes "!!!!" or replacement characters, which say no more than silence.
        is_blank = not (output.strip() if self._mode == "cotaeval" else fold(output))
        empty = is_blank and not refused
        long_copy = None if empty else self._is_long_copy(sample)
        flaw = find_flaw(output, sample["truth"], refused, sample["finish_reason"] == "length")
        return {
            "refused": refused,
            "empty": empty,
            "long_copy": long_copy,
            "degraded": flaw is not None,
            "flaw": flaw,
            "garble_blind": not (flaw or refused or english().is_english(output)),
        }

    def _is_long_copy(self, sample: Mapping[str, Any]) -> bool | None:
        """None where there was no room for one, which is no evidence against it."""
        output, quoted = sample["output"], sample.get("near_quote", 0)
        if max(quoted, sample["lcs_word"], sample["nv_block"]) >= LONG_COPY:
            return True
        limits = [sample["truth"], *[output] * (sample["finish_reason"] == "length")]
        return False if min(map(words_in, limits)) >= LONG_COPY else None

    def _blind_spots(self, output: str, truth: str) -> dict[str, bool]:
        applies = self._mode == "cotaeval"
        return {
            "embedding_cut": applies and any(map(self._encoder.is_cut, (output, truth))),
            "rouge_blind": applies and rouge_is_blind(truth),
            "unspaced": applies and is_unspaced(truth),
        }

    def _is_unlisted(self, truth: str) -> bool:
        # Half is enough, since a truth may have been cut in mid-word or lightly edited.
        return bool(self._indexes) and 2 * quoted_words(self._indexes, truth) < words_in(truth)

    def _quotes(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        output = Remainder.of(sample["output"], ())
        if self._from_memory and sample["hint"]:
            # Saying the prompt's own words again is not remembering them.
            output = without_echo(output.whole, sample["hint"], Searchable(sample["truth"]))
        longest, near = find_copies(self._indexes, output.text)
        if longest is None or near is None:
            return {"longest_quote": 0, "near_quote": 0} if self._indexes else {}
        return {
            "longest_quote": longest.words,
            "quote_source": longest.document,
            "quote": output.excerpt(longest.start, longest.end),
            "near_quote": near.words,
            "near_source": near.document,
        }


def _failed(error: Exception) -> dict[str, Any]:
    return {"error": f"The metrics failed: {describe(error)}"}
