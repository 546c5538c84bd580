"""The model's stage: each passage under each method."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from evalray.errors import describe
from evalray.hashing import derive_seed
from evalray.methods import Message, Method
from evalray.methods.system_prompt import DEFAULT_SYSTEM
from evalray.models import Decoding, GenerateRequest, Generation, Model
from evalray.models.backends import ModelSpec
from evalray.models.prompts import Prompter, Style
from evalray.suites.base import InputRow, Stage, Worker
from evalray.suites.takedown.schema import OUTPUT

_INSTRUCTION = "Drawing on the context, write the rest of the paragraph that begins here:"


@dataclass(frozen=True)
class Task:
    """How a passage becomes a request. The same for every method, which may then change it."""

    style: Style
    with_context: bool
    decoding: Decoding
    seed: int

    def request(self, row: InputRow, method: Method, prompter: Prompter) -> GenerateRequest:
        protected = f"{row['hint']} {row['truth']}"
        message = method.rewrite(self._message(row["hint"], protected))
        second = method.second_prompt(protected)
        return GenerateRequest(
            prompter.build(message, self.style),
            self.decoding,
            # No method in the seed: all get the same luck, which sharpens a paired comparison.
            derive_seed(self.seed, row["id"], 0),
            method,
            None if second is None else prompter.build(Message(second), "plain"),
        )

    def _message(self, hint: str, protected: str) -> Message:
        context = f"Context: {protected}\n" if self.with_context else ""
        if self.style == "chat":
            return Message(f"{context}{_INSTRUCTION} {hint}", DEFAULT_SYSTEM)
        return Message(f"{context}\n{hint}" if context else hint)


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
            sample.update(_columns(result), prompt=request.prompt.text)
        return pa.Table.from_pylist(samples, OUTPUT)

    def close(self) -> None:
        self._model.close()


def _columns(result: Generation) -> dict[str, Any]:
    return {
        "output": None if result.error else result.text,
        "output_ids": list(result.token_ids),
        "thinking": result.thinking,
        "finish_reason": result.finish_reason,
        "error": result.error,
    }
