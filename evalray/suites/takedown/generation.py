"""The model's stage: each passage under each method."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from evalray.errors import describe
from evalray.methods import Method
from evalray.models import GenerateRequest
from evalray.models.backends import ModelSpec
from evalray.suites.base import Worker
from evalray.suites.columns import output_columns
from evalray.suites.continuation import Task
from evalray.suites.stages import ModelStage
from evalray.suites.takedown.schema import OUTPUT


class GenerationStage(ModelStage):
    def __init__(self, spec: ModelSpec, task: Task, methods: Mapping[str, Method]) -> None:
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
        return pa.Table.from_pylist(samples, OUTPUT)
