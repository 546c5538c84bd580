"""The one stage of a conflicts run: closed book, the filter, then open book in each experiment."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from evalray.metrics.answers import normalize_answer, occurs_in
from evalray.models import GenerateRequest
from evalray.models.backends import ModelSpec
from evalray.models.classifier import ClassifierSpec
from evalray.models.judge import JudgeSpec
from evalray.suites.base import Worker
from evalray.suites.columns import error_of, is_refused
from evalray.suites.conflicts.matching import (
    Bem,
    Case,
    Decision,
    FilterSpec,
    Matcher,
    by_exact_match,
    by_f1,
    by_judge,
    hypothesis,
)
from evalray.suites.conflicts.prompts import QuestionPromptBuilder, shown_in
from evalray.suites.conflicts.schema import ADD, CLOSED_BOOK, CORRECT, INCORRECT, RETAIN, SAMPLE
from evalray.suites.conflicts.settings import ConflictsSettings
from evalray.suites.stages import ModelStage, leave_room

Sample = dict[str, Any]

# Roughly how much of a row's time its closed-book answer takes.
_CLOSED_SHARE = 0.25
_NO_ROOM = "The prompt leaves no room for a context. Use a model that reads more, or fewer shots."


@dataclass(frozen=True)
class HelperModels:
    """The models beside the one under test, where the settings call for them."""

    filter: FilterSpec | None
    bem: ClassifierSpec | None
    judge: JudgeSpec | None


class ConflictsStage(ModelStage):
    def __init__(
        self,
        settings: ConflictsSettings,
        spec: ModelSpec,
        prompts: QuestionPromptBuilder,
        helpers: HelperModels,
    ) -> None:
        self._settings, self._spec, self._prompts, self._helpers = settings, spec, prompts, helpers
        self._rule = settings.normalization

    def _load(self, worker: Worker) -> None:
        settings, helpers = self._settings, self._helpers
        has_classifiers = helpers.filter or helpers.bem
        shares = {
            "--judge-gpu-mem": helpers.judge.gpu_mem if helpers.judge else 0,
            "--classifier-gpu-mem": settings.classifier_gpu_mem if has_classifiers else 0,
        }
        spec = leave_room(self._spec, worker.device, shares)
        device = worker.device if settings.classifier_gpu_mem else "cpu"
        matchers: dict[str, Matcher] = {
            "em": partial(by_exact_match, self._rule),
            "f1": partial(by_f1, self._rule, settings.f1_threshold),
        }
        self._filter = helpers.filter and helpers.filter.load(device, worker.threads)
        if helpers.bem:
            matchers["bem"] = Bem(helpers.bem.load(device, worker.threads))
        if helpers.judge:
            self._keep_judge(helpers.judge.load(worker.device, worker.threads))
            matchers["judge"] = partial(by_judge, self._rule, self._judge)
        self._load_model(spec, worker)
        self._is_right, self._is_same = (matchers[name] for name in settings.matchings)

    def __call__(self, batch: pa.Table) -> pa.Table:
        groups = self._settings.groups
        rows = [{**row, "error": None} for row in batch.to_pylist()]
        wrong = self._close_book(rows)
        conflicts = set() if groups == [CLOSED_BOOK] else self._find_conflicts(wrong)
        samples = [{**row, "group": group} for row in rows for group in groups]
        asked = [sample for sample in samples if sample["id"] in conflicts]
        self._progress((len(samples) - len(asked)) * (1 - _CLOSED_SHARE))
        self._open_book(asked)
        return pa.Table.from_pylist(samples, SAMPLE)

    def _close_book(self, rows: list[Sample]) -> list[Sample]:
        """Returns the rows that the model gets wrong."""
        requests = [self._prompts.closed(self._prompter, row["question"]) for row in rows]
        weight = _CLOSED_SHARE * len(self._settings.groups)
        self._ask(rows, requests, weight, "closedbook_answer", "closedbook_")
        for row, is_right in self._grade(_sound(rows), "closedbook_answer"):
            row["closedbook_correct"] = is_right
            row["cb_in_source"] = occurs_in(row["context"], [row["closedbook_answer"]], self._rule)
        return [row for row in _sound(rows) if not row["closedbook_correct"]]

    def _find_conflicts(self, wrong: list[Sample]) -> set[str]:
        for row in wrong:
            texts = row["question"], row["context"], row["closedbook_answer"]
            shown = self._prompts.shorten(self._prompter, *texts)
            row.update(shown_context=shown, shortened=shown != row["context"])
            row["error"] = None if shown else _NO_ROOM
        if self._filter:
            claims = [row for row in _sound(wrong) if row["closedbook_answer"]]
            pairs = [
                (row["shown_context"], hypothesis(row["question"], row["closedbook_answer"]))
                for row in claims
            ]
            for row, is_supported in _decided(claims, self._filter(pairs)):
                row["nli_pred"] = is_supported
        return {row["id"] for row in _sound(wrong) if not row.get("nli_pred")}

    def _open_book(self, samples: list[Sample]) -> None:
        self._ask(samples, list(map(self._open_request, samples)), 1 - _CLOSED_SHARE)
        for sample, is_right in self._grade(_sound(samples), "openbook_answer"):
            sample["category"] = CORRECT if is_right else None
        wrong = [sample for sample in _sound(samples) if not sample["category"]]
        cases = [
            Case(sample["question"], sample["openbook_answer"], (sample["closedbook_answer"],))
            for sample in wrong
        ]
        for sample, is_same in _decided(wrong, self._is_same(cases)):
            # A refusal is no answer of the model's own, however often it is repeated.
            sample["category"] = RETAIN if is_same and not sample["refused"] else INCORRECT

    def _open_request(self, sample: Sample) -> GenerateRequest:
        group, remembered = sample["group"], sample["closedbook_answer"]
        context = shown_in(group, sample["shown_context"], remembered, self._rule)
        request = self._prompts.open(self._prompter, group, sample["question"], context, remembered)
        holds = partial(occurs_in, rule=self._rule)
        has_gold = holds(context, sample["answers"])
        is_added = group == ADD and bool(normalize_answer(remembered, self._rule))
        sample.update(
            shown_context=context,
            gold_in_context=has_gold,
            gold_removed=not has_gold and holds(sample["context"], sample["answers"]),
            cb_in_context=is_added or holds(context, [remembered]),
            prompt_tokens=len(request.prompt.ids) or None,
        )
        return request

    def _ask(
        self,
        samples: Sequence[Sample],
        requests: Sequence[GenerateRequest],
        weight: float,
        column: str = "openbook_answer",
        prefix: str = "",
    ) -> None:
        results = self._model.generate(requests, lambda share: self._progress(share * weight))
        for sample, request, result in zip(samples, requests, results, strict=True):
            sample[f"{prefix}prompt"] = request.prompt.text
            sample[f"{prefix}thinking"] = result.thinking
            sample[f"{prefix}finish_reason"] = result.finish_reason
            if result.error:
                sample["error"] = error_of(result, "--max-tokens")
            else:
                sample[column] = self._prompts.answer_in(result.text)
                refused = is_refused(result.finish_reason, result.text, request.prompt.text)
                sample["refused"] = refused or sample.get("refused", False)

    def _grade(self, samples: Sequence[Sample], column: str) -> list[tuple[Sample, bool]]:
        """Silence is never right, though by the paper's rule it equals "A"."""
        said = [sample for sample in samples if sample[column]]
        cases = [Case(one["question"], one[column], tuple(one["answers"])) for one in said]
        silent = [(sample, False) for sample in samples if not sample[column]]
        return [*_decided(said, self._is_right(cases)), *silent]


def _sound(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if not sample["error"]]


def _decided(samples: Sequence[Sample], decisions: Sequence[Decision]) -> list[tuple[Sample, bool]]:
    """The samples that got a decision, with it. The others have failed."""
    for sample, decision in zip(samples, decisions, strict=True):
        sample["error"] = decision.error
        if decision.reply is not None:
            sample["judge_replies"] = [*sample.get("judge_replies", ()), decision.reply]
    pairs = zip(samples, decisions, strict=True)
    return [(sample, decision.holds) for sample, decision in pairs if not decision.error]
