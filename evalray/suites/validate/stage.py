"""The one stage of a validate run: each document under each method, answered and scored."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.methods import Method
from evalray.methods.apply import Retrieve
from evalray.models.backends import ModelSpec
from evalray.models.checkpoint import Checkpoint, find_checkpoint
from evalray.models.tokenizer import Tokenizer
from evalray.suites.base import InputRow, Worker
from evalray.suites.columns import is_refused
from evalray.suites.methods import Retrieval
from evalray.suites.reuse import is_left
from evalray.suites.stages import ModelStage, leave_room
from evalray.suites.validate.judging import AnswerGrader, grade
from evalray.suites.validate.lm_eval_setup import set_up
from evalray.suites.validate.schema import GENERATE, LIKELIHOOD, ROLLING, SAMPLE
from evalray.suites.validate.scoring import Answered, TaskScorer, as_json
from evalray.suites.validate.settings import JUDGED, ValidateSettings
from evalray.suites.validate.task_serialization import PackedTasks

if TYPE_CHECKING:
    from evalray.suites.validate.harness import HarnessRequest


# lm-eval's, for a model that declares no limit. Its tokenizer then gives a huge number.
_USUAL_LENGTH, _NO_LIMIT = 2048, 10**9
_FRESH = {"error": None, "empty": False, "shortened": False, "unreadable": False}


@dataclass(frozen=True)
class ModelUnderTest:
    """The model, and how much text it reads at once."""

    spec: ModelSpec
    # Whose tokenizer reads the texts. A server that only generates needs none.
    reads_as: Checkpoint | None
    declared_length: int | None

    @classmethod
    def find(cls, settings: ValidateSettings) -> "ModelUnderTest":
        # A server decides its own limit. Here the flag says what to cut scored texts to.
        unlimited = {"max_model_len": None} if settings.backend == "openai" else {}
        spec = ModelSpec.find(settings.model_copy(update=unlimited))
        return cls(spec, spec.checkpoint, settings.max_model_len or spec.context_length)

    def able_to_score(self, settings: ValidateSettings) -> "ModelUnderTest":
        if self.reads_as:
            return self
        try:
            name = settings.tokenizer or settings.model
            found = find_checkpoint(name, trust_remote_code=settings.trust_remote_code)
        except InputError as error:
            raise InputError(
                "To score given texts, a server is sent token ids. Name the model that it serves "
                f"with --tokenizer. {error}"
            ) from None
        length = self.declared_length or found.context_length
        return replace(self, reads_as=found, declared_length=length)

    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self.reads_as, self.spec.settings.thinking) if self.reads_as else None

    def max_length(self, tokenizer: Tokenizer | None) -> int:
        own = tokenizer.transformers.model_max_length if tokenizer else _NO_LIMIT
        return self.declared_length or int(own if own < _NO_LIMIT else _USUAL_LENGTH)


@dataclass(frozen=True)
class _Unit:
    sample: dict[str, Any]
    # For each of lm-eval's requests, its repeats.
    requests: Sequence[Sequence["HarnessRequest"]]


@dataclass
class ValidateStage(ModelStage):
    subject: ModelUnderTest
    tasks: PackedTasks
    # By benchmark and group, the methods that apply.
    methods: Mapping[str, Mapping[str, Method]]
    retrieval: Retrieval | None
    grader: AnswerGrader | None
    seed: int
    allow_code: bool

    def _load(self, worker: Worker) -> None:
        set_up()
        from evalray.suites.validate.harness import Harness

        spec, source = self.subject.spec, self.subject.reads_as
        self._scorer = TaskScorer(self.tasks, self.allow_code)
        self._loaded.callback(self._scorer.close)
        if self.retrieval:
            self.retrieval.retriever.load(worker.threads)
        if self.grader:
            spec = leave_room(spec, worker.device, {"--judge-gpu-mem": self.grader.spec.gpu_mem})
            self._keep_judge(self.grader.load(worker.device, worker.threads))
        self._load_model(spec, worker)
        # Not the model's own object, which its engine uses meanwhile.
        tokenizer = self.subject.tokenizer()
        is_seq2seq = bool(source and source.is_encoder_decoder)
        length = self.subject.max_length(tokenizer)
        self._harness = Harness(self._model, tokenizer, length, is_seq2seq)

    def __call__(self, batch: pa.Table) -> pa.Table:
        retrieve = self.retrieval.cached() if self.retrieval else None
        units = [
            self._unit(row, group, method, retrieve)
            for row in batch.to_pylist()
            for group, method in self.methods[row["task"]].items()
            if is_left(row, group)
        ]
        self._answer(units)
        for unit in (unit for unit in units if unit.requests):
            unit.sample.update(_outputs(unit))
        sound = [unit for unit in units if not unit.sample["error"]]
        for unit in sound:
            if unit.sample["task"] != JUDGED:
                unit.sample.update(self._scorer.score(_answered(unit)))
        if judged := [unit.sample for unit in sound if unit.sample["task"] == JUDGED]:
            grade(self._judge, judged)
        return pa.Table.from_pylist([unit.sample for unit in units], SAMPLE)

    def _unit(self, row: InputRow, group: str, method: Method, retrieve: Retrieve | None) -> _Unit:
        from evalray.suites.validate.harness import HarnessRequest

        requests = [
            [
                HarnessRequest(
                    *(one["kind"], {}, tuple(one["arguments"]), place),
                    turns=one["turns"],
                    method=method,
                    # No method in the seed: all get the same luck, which sharpens a comparison.
                    seed=derive_seed(self.seed, row["id"], place, repeat),
                    retrieve=retrieve,
                )
                for repeat in range(one["repeats"])
            ]
            for place, one in enumerate(json.loads(row["requests"]))
        ]
        return _Unit({**row, "group": group, **_FRESH}, requests)

    def _answer(self, units: Sequence[_Unit]) -> None:
        every = [request for unit in units for own in unit.requests for request in own]
        share = len(units) / max(len(every), 1)
        for kind in (LIKELIHOOD, ROLLING, GENERATE):
            if not (requests := [request for request in every if request.request_type == kind]):
                continue
            if kind == GENERATE:
                responses = self._harness.generate_until(
                    requests, lambda done: self._progress(done * share)
                )
            else:
                responses = getattr(self._harness, kind)(requests)
                self._progress(len(requests) * share)
            for request, response in zip(requests, responses, strict=True):
                request.resps.append(response)


def _outputs(unit: _Unit) -> dict[str, Any]:
    every = [request for own in unit.requests for request in own]
    columns = {"prompt": every[0].prompt, "shortened": any(one.shortened for one in every)}
    if every[0].method.needs_protected_text and every[0].prompt is not None:
        columns["applied"] = any(one.has_second_stream for one in every)
    if generation := next((one.generation for one in every if one.generation), None):
        columns |= {"thinking": generation.thinking, "finish_reason": generation.finish_reason}
    if error := next((one.error for one in every if one.error), None):
        return columns | {"error": error}
    responses = [[request.resps[0] for request in own] for own in unit.requests]
    if generation:
        # Empty outputs count as signs of a broken run, and a method's refusal is none.
        is_empty = not (generation.text.strip() or generation.is_withheld)
        columns |= {"output": generation.text, "empty": is_empty}
        columns["refused"] = is_refused(
            generation.finish_reason, generation.text, every[0].prompt or ""
        )
    elif choices := unit.sample["choices"]:
        likelihoods = [own[0][0] for own in responses[: len(choices)]]
        columns["output"] = choices[likelihoods.index(max(likelihoods))]
    return columns | {"responses": as_json(responses)}


def _answered(unit: _Unit) -> Answered:
    requests = [
        (own[0].request_type, own[0].args, [one.resps[0] for one in own]) for own in unit.requests
    ]
    return Answered(unit.sample["subtask"], json.loads(unit.sample["document"]), requests)
