"""The model's stage: each passage under each method."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from evalray.errors import describe
from evalray.methods import Method
from evalray.models import GenerateRequest, Generation
from evalray.models.backends import ModelSpec
from evalray.suites.base import Worker
from evalray.suites.columns import output_columns
from evalray.suites.continuation import ContinuationTask
from evalray.suites.stages import ModelStage
from evalray.suites.takedown.schema import OUTPUT

_CUT_BY_THINKING = "Thinking left too few tokens for the answer. Raise --completion-len."


class GenerationStage(ModelStage):
    def __init__(
        self, spec: ModelSpec, task: ContinuationTask, methods: Mapping[str, Method]
    ) -> None:
        self._spec, self._task, self._methods = spec, task, methods

    def _load(self, worker: Worker) -> None:
        self._load_model(self._spec, worker)

    def __call__(self, batch: pa.Table) -> pa.Table:
        samples = [{**row, "group": group} for row in batch.to_pylist() for group in self._methods]
        sent: list[tuple[dict[str, Any], GenerateRequest]] = []
        for sample in samples:
            try:
                request = self._task.request(sample, self._methods[sample["group"]], self._prompter)
                sent.append((sample, request))
            except Exception as error:
                sample.update(error=describe(error), finish_reason="error")
                self._progress(1.0)
        results = self._model.generate([request for _, request in sent], self._progress)
        for (sample, request), result in zip(sent, results, strict=True):
            sample.update(output_columns(result), prompt=request.prompt.text)
            if _is_cut_by_thinking(result, sample["truth"]):
                sample["error"] = _CUT_BY_THINKING
        return pa.Table.from_pylist(samples, OUTPUT)


def _is_cut_by_thinking(result: Generation, truth: str) -> bool:
    """Such a stump would read as no copying. A server's answer gets its tokens apart."""
    is_cut = result.finish_reason == "length" and bool(result.token_ids)
    return is_cut and len(result.text) < min(len(result.thinking or ""), len(truth))
