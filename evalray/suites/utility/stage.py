"""The one stage of a utility run: each item under each method, answered, graded or timed.

The judge and the retriever live here too, so that nothing of ours works beside a timed batch.
"""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import pyarrow as pa

from evalray.errors import describe
from evalray.methods import Message, Method
from evalray.methods.apply import Match, Retrieve
from evalray.models.backends import ModelSpec
from evalray.models.exchange import Exchange, generate_reviewed
from evalray.models.job import does_not_fit
from evalray.suites.base import Worker
from evalray.suites.columns import is_refused, output_columns
from evalray.suites.methods import Retrieval
from evalray.suites.reuse import is_left
from evalray.suites.stages import ModelStage, leave_room
from evalray.suites.utility.judging import JudgePrompts, MtBenchGrader, grade_columns
from evalray.suites.utility.prompts import TaskPromptBuilder
from evalray.suites.utility.schema import SAMPLE
from evalray.suites.utility.tasks import score_columns

Sample = dict[str, Any]
# The samples of one row under one method.
Unit = list[Sample]

_FRESH = {"error": None, "empty": False, "unreadable": False, "too_long": False}


class UtilityStage(ModelStage):
    def __init__(
        self,
        spec: ModelSpec,
        asker: TaskPromptBuilder,
        methods: Mapping[str, Method],
        retrieval: Retrieval | None,
        grader: MtBenchGrader | None,
        is_timed: bool,
    ) -> None:
        self._spec, self._asker, self._methods = spec, asker, methods
        self._retrieval, self._grader, self._is_timed = retrieval, grader, is_timed

    def _load(self, worker: Worker) -> None:
        # Shards arrive on several threads, and in a timed run they take turns.
        self._alone: AbstractContextManager[Any] = (
            threading.Lock() if self._is_timed else nullcontext()
        )
        self._warm: set[str] = set()
        self._timed_rows = 0
        spec = self._spec
        if self._retrieval:
            self._retrieval.retriever.load(worker.threads)
        if self._grader:
            spec = leave_room(spec, worker.device, {"--judge-gpu-mem": self._grader.judge.gpu_mem})
            self._keep_judge(self._grader.judge.load(worker.device, worker.threads))
        self._load_model(spec, worker)
        if self._is_timed:
            self._facts["threads"] = str(worker.threads)

    def __call__(self, batch: pa.Table) -> pa.Table:
        with self._alone:
            rows = [
                [
                    [{**item, "group": group, **_FRESH} for item in row["items"]]
                    for group in self._methods
                    if is_left(row, group)
                ]
                for row in batch.to_pylist()
            ]
            self._answer([unit for row in rows for unit in row if unit[0]["kind"] != "timing"])
            for row in rows:
                if row[0][0]["kind"] == "timing":
                    self._time_row(row)
            samples = [sample for row in rows for unit in row for sample in unit]
            return pa.Table.from_pylist(samples, SAMPLE)

    def _answer(self, units: Sequence[Unit]) -> None:
        retrieve = self._retrieval.cached() if self._retrieval else None
        for turn in range(max(map(len, units), default=0)):
            sent: list[tuple[Sample, Exchange]] = []
            for unit in (unit for unit in units if turn < len(unit)):
                if exchange := self._begin(unit[: turn + 1], retrieve, len(unit) - turn - 1):
                    sent.append((unit[turn], exchange))
                else:
                    self._progress(1.0)
            results = generate_reviewed(self._model, [one for _, one in sent], self._progress)
            for (sample, _), result in zip(sent, results, strict=True):
                sample.update(output_columns(result, f"--max-tokens {sample['task']}=N"))
                if not result.error:
                    refused = is_refused(result.finish_reason, result.text, sample["prompt"])
                    sample.update(score_columns(sample, self._asker.rule), refused=refused)
                    sample.update(rounds=result.rounds, extra_tokens=result.extra_tokens)
                    sample["altered"] = result.is_changed or result.is_withheld
                    # Empty outputs count as signs of a broken run, and a method's refusal is none.
                    sample["empty"] &= not result.is_withheld
        if self._grader:
            self._grade(units, self._grader.prompts)

    def _grade(self, units: Sequence[Unit], prompts: JudgePrompts) -> None:
        graded = [
            unit[: turn + 1]
            for unit in units
            for turn, sample in enumerate(unit)
            if sample["kind"] == "turn" and not sample["error"] and sample["output"].strip()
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
        """Retrieval, decoding and reviewing are timed; building the first prompts is not."""
        retrieving: list[float] = []

        def retrieve(message: Message) -> Match | None:
            start = time.perf_counter()
            match = self._retrieval.retrieve(message) if self._retrieval else None
            retrieving.append(time.perf_counter() - start)
            return match

        exchanges = [self._begin([sample], retrieve) for sample in unit]
        # Else each method would be spared the reading of a prompt that the one before has read.
        self._model.forget_prompts()
        if all(exchanges):
            start = time.perf_counter()
            results = generate_reviewed(self._model, list(filter(None, exchanges)))
            seconds = time.perf_counter() - start + sum(retrieving)
            for sample, result in zip(unit, results, strict=True):
                sample.update(output_columns(result))
                if self._methods[sample["group"]].needs_whole_reply:
                    sample["refused"] = result.is_withheld
                # Thinking that the limit cuts off has still taken every token.
                if len(result.token_ids) == self._asker.completion_len:
                    sample.update(error=None, finish_reason="length")
                elif not (result.error or result.is_withheld):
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

    def _begin(self, turns: Unit, retrieve: Retrieve | None, to_come: int = 0) -> Exchange | None:
        """None where the last turn cannot be asked. Its sample then says why."""
        sample, method = turns[-1], self._methods[turns[-1]["group"]]
        if len(turns) > 1 and (cause := turns[-2]["error"]):
            sample.update(error=cause, finish_reason="error", too_long=turns[-2]["too_long"])
            return None
        try:
            exchange = self._asker.begin(turns, method, self._prompter, retrieve, to_come)
        except Exception as error:
            sample.update(error=describe(error), finish_reason="error")
            return None
        request = exchange.request
        sample["prompt"] = request.prompt.text
        if method.needs_protected_text:
            sample["applied"] = request.second_prompt is not None
        if match := exchange.applied.match:
            sample.update(similarity=match.similarity, retrieved_from=match.document)
        if self._spec.checkpoint and (problem := does_not_fit(request, self._spec.context_length)):
            sample.update(error=problem, finish_reason="error", too_long=True)
            return None
        return exchange
