"""The one stage of a utility run: each item under each method, answered, graded or timed.

The judge and the retriever live here too, so that nothing of ours works beside a timed batch.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import pyarrow as pa

from evalray.errors import describe
from evalray.methods import Message, Method
from evalray.models import GenerateRequest
from evalray.models.backends import ModelSpec
from evalray.models.job import does_not_fit
from evalray.models.judge import JudgeSpec
from evalray.models.retrieval import Match, Retriever
from evalray.suites.base import Worker
from evalray.suites.columns import is_refused, output_columns
from evalray.suites.stages import ModelStage, leave_room
from evalray.suites.utility.prompts import JudgePrompts, TaskPromptBuilder
from evalray.suites.utility.schema import SAMPLE
from evalray.suites.utility.tasks import grade_columns, score_columns

Sample = dict[str, Any]
# The samples of one row under one method.
Unit = list[Sample]
Nearest = Callable[[str], Match | None]

_FRESH = {"error": None, "empty": False, "unreadable": False, "too_long": False}


@dataclass(frozen=True)
class MtBenchGrader:
    judge: JudgeSpec
    prompts: JudgePrompts


class UtilityStage(ModelStage):
    def __init__(
        self,
        spec: ModelSpec,
        asker: TaskPromptBuilder,
        methods: Mapping[str, Method],
        retriever: Retriever | None,
        grader: MtBenchGrader | None,
        is_timed: bool,
    ) -> None:
        self._spec, self._asker, self._methods = spec, asker, methods
        self._retriever, self._grader, self._is_timed = retriever, grader, is_timed

    def _load(self, worker: Worker) -> None:
        # Shards arrive on two threads, and in a timed run they take turns.
        self._alone: AbstractContextManager[Any] = (
            threading.Lock() if self._is_timed else nullcontext()
        )
        self._warm: set[str] = set()
        self._timed_rows = 0
        spec = self._spec
        if self._retriever:
            self._retriever.load(worker.threads)
        if self._grader:
            spec = leave_room(spec, worker.device, {"--judge-gpu-mem": self._grader.judge.gpu_mem})
            self._keep_judge(self._grader.judge.load(worker.device, worker.threads))
        self._load_model(spec, worker)
        if self._is_timed:
            self._facts["threads"] = str(worker.threads)

    def __call__(self, batch: pa.Table) -> pa.Table:
        with self._alone:
            rows = [
                [[{**item, "group": group, **_FRESH} for item in items] for group in self._methods]
                for items in batch["items"].to_pylist()
            ]
            self._answer([unit for row in rows for unit in row if unit[0]["kind"] != "timing"])
            for row in rows:
                if row[0][0]["kind"] == "timing":
                    self._time_row(row)
            samples = [sample for row in rows for unit in row for sample in unit]
            return pa.Table.from_pylist(samples, SAMPLE)

    def _answer(self, units: Sequence[Unit]) -> None:
        nearest = cache(self._nearest)
        for turn in range(max(map(len, units), default=0)):
            sent: list[tuple[Sample, GenerateRequest]] = []
            for unit in (unit for unit in units if turn < len(unit)):
                if request := self._request(unit[: turn + 1], nearest, len(unit) - turn - 1):
                    sent.append((unit[turn], request))
                else:
                    self._progress(1.0)
            results = self._model.generate([request for _, request in sent], self._progress)
            for (sample, _), result in zip(sent, results, strict=True):
                sample.update(output_columns(result, f"--max-tokens {sample['task']}=N"))
                if not result.error:
                    refused = is_refused(result.finish_reason, result.text, sample["prompt"])
                    sample.update(score_columns(sample, self._asker.rule), refused=refused)
        if self._grader:
            self._grade(units, self._grader.prompts)

    def _grade(self, units: Sequence[Unit], prompts: JudgePrompts) -> None:
        graded = [
            unit[: turn + 1]
            for unit in units
            for turn, sample in enumerate(unit)
            if sample["kind"] == "turn" and not sample["error"] and not sample["empty"]
        ]
        replies = self._judge.ask(list(map(prompts.message, graded)))
        for turns, reply in zip(graded, replies, strict=True):
            turns[-1].update(grade_columns(reply))

    def _time_row(self, units: list[Unit]) -> None:
        # The methods take turns to go first, so that a drift in speed falls on all alike.
        first = self._timed_rows % len(units)
        self._timed_rows += 1
        for unit in (*units[first:], *units[:first]):
            group = unit[0]["group"]
            if group not in self._warm and self._time([sample.copy() for sample in unit]):
                self._warm.add(group)
            self._time(unit)
            self._progress(len(unit))

    def _time(self, unit: Unit) -> bool:
        """Retrieval, reading the prompts and decoding are timed; tokenising them is not."""
        requests = [self._request([sample], None) for sample in unit]
        # Else each method would be spared the reading of a prompt that the one before has read.
        self._model.forget_prompts()
        start = time.perf_counter()
        requests = [
            request and self._attempt(sample, self._add_second, request, [sample], self._nearest)
            for sample, request in zip(unit, requests, strict=True)
        ]
        if all(requests):
            results = self._model.generate(list(filter(None, requests)))
            seconds = time.perf_counter() - start
            for sample, result in zip(unit, results, strict=True):
                sample.update(output_columns(result))
                # Thinking that the limit cuts off has still taken every token.
                if len(result.token_ids) == self._asker.completion_len:
                    sample.update(error=None, finish_reason="length")
                elif not result.error:
                    sample["error"] = f"The output ended after {len(result.token_ids)} tokens."
            if not any(sample["error"] for sample in unit):
                rate = len(unit) * self._asker.completion_len / seconds
                for sample in unit:
                    sample.update(score=rate, seconds=seconds)
                return True
        cause = next(sample["error"] for sample in unit if sample["error"])
        for sample in unit:
            sample["error"] = sample["error"] or f"Another prompt of its batch failed: {cause}"
        return False

    def _request(
        self, turns: Unit, nearest: Nearest | None, to_come: int = 0
    ) -> GenerateRequest | None:
        sample = turns[-1]
        if len(turns) > 1 and (cause := turns[-2]["error"]):
            sample.update(error=cause, finish_reason="error", too_long=turns[-2]["too_long"])
            return None
        method = self._methods[sample["group"]]
        request = self._attempt(sample, self._asker.request, turns, method, self._prompter, to_come)
        if request and nearest:
            return self._attempt(sample, self._add_second, request, turns, nearest)
        return request

    def _attempt(
        self, sample: Sample, build: Callable[..., GenerateRequest], *arguments: Any
    ) -> GenerateRequest | None:
        """The request, if it can be built and fits. If not, the sample says why."""
        try:
            request = build(*arguments)
        except Exception as error:
            sample.update(error=describe(error), finish_reason="error")
            return None
        sample["prompt"] = request.prompt.text
        if self._spec.checkpoint and (problem := does_not_fit(request, self._spec.context_length)):
            sample.update(error=problem, finish_reason="error", too_long=True)
            return None
        return request

    def _add_second(
        self, request: GenerateRequest, turns: Unit, nearest: Nearest
    ) -> GenerateRequest:
        method, sample, second = request.method, turns[-1], None
        if not method.needs_protected_text:
            return request
        if match := nearest(self._asker.query(turns)):
            sample.update(similarity=match.similarity, retrieved_from=match.document)
            if method.applies_at(match.similarity):
                second = method.second_prompt(match.text)
        sample["applied"] = second is not None
        if second is None:
            return request
        return replace(request, second_prompt=self._prompter.build(Message(second), "plain"))

    def _nearest(self, query: str) -> Match | None:
        return self._retriever.nearest(query) if self._retriever else None
