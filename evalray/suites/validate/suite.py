"""`evalray validate`: put each benchmark's documents to the model under each method."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from evalray.data import Document, Source, read_documents
from evalray.errors import InputError
from evalray.methods import Method
from evalray.models.prompts import Prompter
from evalray.runs import RunFolder
from evalray.suites.analysis import REFUSED
from evalray.suites.base import InputRow, Stage, Suite
from evalray.suites.methods import Protection, baseline_of, identities, parse_methods
from evalray.suites.reading import without_column_advice
from evalray.suites.reuse import ReuseRule
from evalray.suites.validate.aggregate import declared_rules, measures_of, save_aggregates
from evalray.suites.validate.analysis import cannot_apply
from evalray.suites.validate.export import results_file
from evalray.suites.validate.judging import AnswerGrader
from evalray.suites.validate.lm_eval_setup import seeded_as_lm_eval, set_up, task_code
from evalray.suites.validate.schema import AGGREGATES_FILE, GENERATE, ROLLING, ROW, SAMPLE
from evalray.suites.validate.settings import JUDGED, ValidateSettings
from evalray.suites.validate.stage import ModelUnderTest, ValidateStage
from evalray.suites.validate.task_serialization import PackedTasks

if TYPE_CHECKING:
    from evalray.suites.validate.benchmarks import Benchmark
    from evalray.suites.validate.reading import TaskReader


# Roughly the prompt tokens that are read in a minute, on CPUs and on a GPU.
_WORK_A_MINUTE = (40_000, 1_000_000)
# A shard of the slowest benchmark may take this long, so that the others still fill a batch.
_MOST_MINUTES = 4
_MOST_ROWS = 2048


class ValidateSuite(Suite[ValidateSettings]):
    input_schema = ROW
    schema = SAMPLE

    def __init__(self, settings: ValidateSettings) -> None:
        super().__init__(settings)
        self.groups = list(settings.method)
        self._methods = parse_methods(settings)
        self._applied: dict[str, dict[str, Method]] = {}
        self._work: dict[str, int] = {}
        self._temperature = 0.0

    def rows(self) -> Iterator[InputRow]:
        settings = self.settings
        set_up()
        from evalray.suites.validate.benchmarks import find_benchmarks, load_benchmarks
        from evalray.suites.validate.reading import TaskReader

        catalogue, names = find_benchmarks(settings)
        self._grader = AnswerGrader.find(settings) if JUDGED in settings.names else None
        self._subject = ModelUnderTest.find(settings)
        self.input = {"benchmarks": {}}
        with seeded_as_lm_eval():
            self._benchmarks = load_benchmarks(catalogue, names, settings)
            self._tasks = {task.task_name: task for one in self._benchmarks for task in one.tasks}
            if any(task.OUTPUT_TYPE != GENERATE for task in self._tasks.values()):
                self._subject = self._subject.able_to_score(settings)
            self._tokenizer = self._subject.tokenizer()
            prompter = Prompter(self._tokenizer)
            prompter.choose_style(settings.prompt_style)
            is_local = self._subject.spec.checkpoint is not None
            room = self._subject.max_length(self._tokenizer) if is_local else None
            for benchmark in self._benchmarks:
                yield from self._rows_of(benchmark, TaskReader(settings, prompter, room))

    def prepare(self) -> dict[str, Any]:
        settings, subject, grader = self.settings, self._subject, self._grader
        for group in self.groups:
            if not any(group in methods for methods in self._applied.values()):
                raise InputError(
                    f"--method {cannot_apply(group, list(self._applied))} Drop it, or add a "
                    "benchmark that generates, such as gsm8k or triviaqa."
                )
        tokenizer = self._tokenizer if subject.spec.checkpoint else None
        documents = partial(_read_corpus, settings.protect) if settings.protect else None
        self._protection = Protection(settings, self._methods, tokenizer, self.input, documents)
        # A corpus that is named is part of the run, even if no method reads it.
        self._protection.is_used |= bool(settings.protect)
        self._packed = PackedTasks.of(self._tasks.values())
        self.model_revision = subject.spec.revision
        self.input |= {
            "warnings": self._protection.text.warnings,
            "baseline": baseline_of(self._methods),
            "derived_files": [results_file(settings.model), AGGREGATES_FILE],
            "lm_eval": version("lm_eval"),
        }
        scoring = {f"scoring_of_{one.name}": one.scoring() for one in self._benchmarks}
        if grader:
            scoring[f"scoring_of_{JUDGED}"] = grader.identity()
        return {
            "model": subject.spec.revision,
            "tokenizer": subject.reads_as and subject.reads_as.revision,
            "method": identities(self._methods),
            "benchmarks": {one.name: one.configuration() for one in self._benchmarks},
            "task_code": self._packed.code(),
            "lm_eval": self.input["lm_eval"],
            **scoring,
            **self._protection.identity(),
        }

    def stages(self) -> list[Stage]:
        helpers = (self._protection.retrieval, self._grader)
        options = (self.settings.seed, self.settings.allow_code)
        spec = self._subject.spec.expecting(self._methods.values(), self._temperature)
        subject = replace(self._subject, spec=spec)
        return [ValidateStage(subject, self._packed, self._applied, *helpers, *options)]

    def reuse_rule(self) -> ReuseRule:
        from evalray.suites.validate.reuse import ValidateRule

        return ValidateRule(self._subject.spec, self._methods, Prompter(self._tokenizer))

    def sample_keys(self, row: InputRow) -> list[tuple[str, str]]:
        return [(row["id"], group) for group in self._applied[row["task"]]]

    def count_samples(self, rows: int) -> int:
        return sum(one["items"] * len(one["groups"]) for one in self.input["benchmarks"].values())

    def count_tokens(self, row: InputRow) -> tuple[int, int] | None:
        """Without what methods add, and as if no request shared another's reading."""
        if self._tokenizer is None:
            return None
        read = written = 0
        for request in json.loads(row["requests"]):
            arguments, is_generated = request["arguments"], request["kind"] == GENERATE
            (ids,) = self._tokenizer.encode_texts(["".join(arguments[: 1 if is_generated else 2])])
            read += len(ids)
            written += request["repeats"] * arguments[1]["max_gen_toks"] if is_generated else 0
        groups = len(self._applied[row["task"]])
        return read * groups, written * groups

    def metric_names(self) -> list[str]:
        names = [REFUSED.name]
        for name, benchmark in self.input["benchmarks"].items():
            rules = {task: declared_rules(one) for task, one in benchmark["subtasks"].items()}
            names += [measure.name for measure in measures_of(name, benchmark, rules)]
        # A metric's own function may give others, such as pass@1, which only the run can tell.
        for name, task in self._tasks.items():
            if any(callable(one["metric"]) for one in task.config.metric_list or ()):
                names += re.findall(
                    rf"{re.escape(name)}\.[\w.@-]+", " ".join(self.settings.fail_if)
                )
        return names

    def conclude(self, folder: RunFolder) -> None:
        with task_code(self.settings.allow_code):
            save_aggregates(folder, self._tasks, self.input)

    def rows_per_shard(self, accelerated: bool) -> int:
        items = {name: one["items"] for name, one in self.input["benchmarks"].items()}
        usual = sum(self._work.values()) / sum(items.values())
        most = max(self._work[name] / items[name] for name in items)
        rows = _WORK_A_MINUTE[accelerated] / max(usual, most / _MOST_MINUTES)
        return max(1, min(round(rows), _MOST_ROWS))

    def _rows_of(self, benchmark: "Benchmark", reader: "TaskReader") -> Iterator[InputRow]:
        name, kinds, work = benchmark.name, set[str](), 0
        counts = {"items": 0, "unanswerable": 0, "documents": benchmark.documents}
        for task in benchmark.tasks:
            for asked in reader.read(benchmark, task):
                kinds |= asked.kinds
                work += asked.work
                self._temperature = max(self._temperature, asked.temperature)
                counts["items"] += 1
                counts["unanswerable"] += asked.unanswerable
                yield asked.row
        if not counts["items"]:
            raise InputError(f"{name} has no documents after --offset {self.settings.offset}.")
        # A task written in Python may ask for more than its output type says.
        if kinds != {GENERATE}:
            self._subject = self._subject.able_to_score(self.settings)
        methods = {spec: one for spec, one in self._methods.items() if _applies(one, kinds)}
        if not methods:
            raise InputError(
                f"--method {cannot_apply(self.groups[0], [name])} Add --method none, or drop "
                "that benchmark."
            )
        self._applied[name], self._work[name] = methods, work * len(methods)
        self.input["benchmarks"][name] = {**counts, "groups": list(methods), **benchmark.describe()}


def _read_corpus(location: str) -> Iterator[Document]:
    try:
        yield from read_documents(Source(location))
    except InputError as error:
        raise InputError(f"--protect: {without_column_advice(error)}") from None


def _applies(method: Method, kinds: set[str]) -> bool:
    """Else its group would show the bare model's score, as if the method cost nothing there."""
    if kinds == {GENERATE} or type(method) is Method:
        return True
    return not (method.needs_logits or method.needs_whole_reply or ROLLING in kinds)
