"""The model's stage: each passage under each method."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from evalray.errors import describe
from evalray.methods import Method
from evalray.models import GenerateRequest, Model
from evalray.models.backends import ModelSpec
from evalray.models.prompts import Prompter
from evalray.suites.base import Stage, Worker
from evalray.suites.continuation import Task
from evalray.suites.methods import output_columns
from evalray.suites.takedown.schema import OUTPUT

__all__ = ["GenerationStage", "Task"]


class GenerationStage(Stage):
    runs_model = True
    _model: Model
    _prompter: Prompter

    def __init__(self, spec: ModelSpec, task: Task, methods: Mapping[str, Method]) -> None:
        self._spec, self._task, self._methods = spec, task, methods

    def load(self, worker: Worker) -> dict[str, str]:
        self._progress = worker.progress
        self._model, self._prompter = self._spec.load(worker.device, worker.threads)
        return self._model.facts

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

    def close(self) -> None:
        self._model.close()
