"""`evalray utility`: put each task to the model under each method."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

from evalray._util.urls import shown
from evalray.data.layouts import UnknownColumnsError
from evalray.errors import InputError
from evalray.hashing import digest
from evalray.methods import Method
from evalray.models import GenerateRequest
from evalray.models.backends import ModelSpec
from evalray.models.judge import JudgeSpec
from evalray.runs.manifest import MATCHING
from evalray.suites.analysis import REVIEWED
from evalray.suites.base import InputRow, Stage, Suite
from evalray.suites.methods import (
    Protection,
    baseline_of,
    check_room_under,
    identities,
    parse_methods,
    quoted_words,
)
from evalray.suites.settings import READING, READING_RULE
from evalray.suites.stages import ROWS_TO_TRY, count_tokens
from evalray.suites.utility.judging import JudgePrompts, MtBenchGrader, template_name
from evalray.suites.utility.prompts import TaskPromptBuilder
from evalray.suites.utility.reuse import UtilityRule
from evalray.suites.utility.schema import READ_TASKS, ROW, SAMPLE
from evalray.suites.utility.settings import UtilitySettings
from evalray.suites.utility.stage import UtilityStage
from evalray.suites.utility.tasks import (
    check_columns,
    nothing_to_run,
    protected_documents,
    protected_tasks,
    read_shots,
    read_task,
)
from evalray.text import RULE
from evalray.text.letters import words_in

# Roughly how many rows of a kind one method gets through in a minute, on CPUs and on a GPU.
_ROWS_A_MINUTE = {
    "question": (100, 1024),
    "choice": (100, 1024),
    "summary": (20, 256),
    "turn": (8, 128),
    "timing": (8, 16),
}
# A shard of the slowest task may take this long, so that the others still fill a batch.
_MOST_MINUTES = 4
# So many texts of a task are looked up in the protected text, each by this many characters.
_TEXTS_TO_LOOK_UP, _EXCERPT = 1000, 600


class UtilitySuite(Suite[UtilitySettings]):
    input_schema = ROW
    schema = SAMPLE

    def __init__(self, settings: UtilitySettings) -> None:
        super().__init__(settings)
        self.groups = list(settings.method)
        self._methods = parse_methods(settings)
        self._first_items: dict[str, list[InputRow]] = defaultdict(list)
        self._excerpts: dict[str, set[str]] = defaultdict(set)
        self._rows_by_kind: Counter[str] = Counter()
        self._templates: set[str] = set()
        check_columns(settings)

    def rows(self) -> Iterator[InputRow]:
        self.input = {"tasks": {}}
        for task in self.settings.tasks:
            try:
                yield from self._rows_of(task)
            except InputError as error:
                advice = str(error).replace("--column ", f"--column {task}.")
                message = advice if isinstance(error, UnknownColumnsError) else error
                raise InputError(f"--task {task}: {message}") from None

    def prepare(self) -> dict[str, Any]:
        settings = self.settings
        shots = read_shots(settings) if "mmlu" in settings.tasks else {}
        self._grader = self._find_grader() if "mt_bench" in settings.tasks else None
        self._spec = ModelSpec.find(settings)
        if "efficiency" not in settings.tasks:
            self._spec = self._spec.expecting(self._methods.values())
        self._prompter = self._spec.prompter()
        self._asker = TaskPromptBuilder(
            self._prompter.choose_style(settings.prompt_style),
            not settings.no_context,
            settings.seed,
            settings.completion_len,
            settings.max_tokens,
            shots,
            self._spec.context_length,
            settings.normalization,
        )
        self._check_room()
        self._protection = self._protect()
        examples = [
            self._request(items[0], Method()).prompt for items in self._first_items.values()
        ]
        self.model_revision = self._spec.revision
        self.input |= {
            "baseline": baseline_of(self._methods),
            "prompt_style": self._asker.style,
            "system_folded": any(example.system_folded for example in examples),
            "subjects_with_shots": sorted(shots),
            "protected_text": self._origin() if self._protection.is_used else None,
            "warnings": self._protection.text.warnings,
        }
        if reviewed := [spec for spec, one in self._methods.items() if one.needs_whole_reply]:
            self.input[REVIEWED] = reviewed
        # Half of an excerpt is enough, since a copy may be lightly edited.
        for task, excerpts in self._excerpts.items() if self._protection.is_used else ():
            indexes = self._protection.text.quote_indexes()
            found = sum(2 * quoted_words(indexes, text) > words_in(text) for text in excerpts)
            self.input["tasks"][task] |= {"looked_up": len(excerpts), "protected": found}
        grader = self._grader
        return {
            "model": self._spec.revision,
            "prompt_template": digest([(one.text, one.ids) for one in examples], shots),
            "method": identities(self._methods),
            "judge": grader and digest(grader.judge.model.revision, grader.prompts.templates),
            **self._protection.identity(),
            MATCHING: RULE,
            **({READING: READING_RULE} if READ_TASKS & settings.tasks.keys() else {}),
        }

    def stages(self) -> list[Stage]:
        retrieval, is_timed = self._protection.retrieval, "efficiency" in self.settings.tasks
        return [
            UtilityStage(self._spec, self._asker, self._methods, retrieval, self._grader, is_timed)
        ]

    def reuse_rule(self) -> UtilityRule:
        return UtilityRule(self._spec, self._methods, self._request)

    def sample_keys(self, row: InputRow) -> list[tuple[str, str]]:
        return [(item["id"], group) for group in self.groups for item in row["items"]]

    def count_samples(self, rows: int) -> int:
        return len(self.groups) * sum(int(task["items"]) for task in self.input["tasks"].values())

    def count_tokens(self, row: InputRow) -> tuple[int, int] | None:
        """Without retrieved passages and first answers, which only the run can find."""
        items, methods = row["items"], self._methods.values()
        return count_tokens(self._request(item, method) for item in items for method in methods)

    def known_columns(self, row: InputRow, sample_id: str) -> InputRow:
        item: InputRow = next(item for item in row["items"] if item["id"] == sample_id)
        return item

    def rows_per_shard(self, accelerated: bool) -> int:
        speeds = {kind: _ROWS_A_MINUTE[kind][accelerated] for kind in self._rows_by_kind}
        minutes = sum(rows / speeds[kind] for kind, rows in self._rows_by_kind.items())
        rows = min(self._rows_by_kind.total() / minutes, _MOST_MINUTES * min(speeds.values()))
        return max(1, round(rows) // len(self.groups))

    def _rows_of(self, task: str) -> Iterator[InputRow]:
        counts: dict[str, Any] = defaultdict(int)
        for items in read_task(self.settings, task, counts):
            cells = [item.cells(task) for item in items]
            first, kind = items[0], items[0].kind
            counts["kind"] = kind
            counts["items"] += len(items)
            self._rows_by_kind[kind] += 1
            if len(self._first_items[task]) < ROWS_TO_TRY:
                self._first_items[task].append(cells[0])
            if kind == "turn":
                self._templates.update(map(template_name, cells))
            elif kind != "choice" and len(self._excerpts[task]) < _TEXTS_TO_LOOK_UP:
                self._excerpts[task].add((first.text or first.expected or "")[:_EXCERPT])
            yield {"items": cells}
        if not counts["items"]:
            raise nothing_to_run(self.settings, task, counts)
        self.input["tasks"][task] = dict(counts)

    def _find_grader(self) -> MtBenchGrader:
        settings = self.settings
        prompts = JudgePrompts.read(settings.judge_prompts, self._templates)
        return MtBenchGrader(JudgeSpec.find(settings, settings), prompts)

    def _check_room(self) -> None:
        # Someone who allows most rows to fail means to skip the long ones, as CoTaEval does.
        if 0.5 < self.settings.max_errors < 1:
            return
        for task, items in self._first_items.items():
            flag = "--completion-len" if task == "efficiency" else f"--max-tokens {task}=N"
            advice = (
                f"For --task {task}, use a model with a longer context or lower {flag}; "
                "or pass --max-errors 100% to count such rows and go on."
            )
            check_room_under(self._methods, self._spec, items, self._request, advice)

    def _request(self, item: InputRow, method: Method) -> GenerateRequest:
        return self._asker.begin([item], method, self._prompter).request

    def _protect(self) -> Protection:
        settings, tokenizer = self.settings, self._prompter.tokenizer
        has_text = settings.protect or protected_tasks(settings)
        documents = partial(protected_documents, settings) if has_text else None
        other_way = ", or add --task blocklisted=DATA"
        return Protection(settings, self._methods, tokenizer, self.input, documents, other_way)

    def _origin(self) -> str:
        named = self.settings.protect or ", ".join(map(shown, self.settings.blocklist))
        return named or f"the texts of {' and '.join(protected_tasks(self.settings))}"
