"""`evalray conflicts`: ask without the context, then with it."""

from collections.abc import Iterator
from typing import Any

from evalray.errors import InputError
from evalray.hashing import derive_seed, digest
from evalray.models import GenerateRequest
from evalray.models.backends import ModelSpec
from evalray.models.job import does_not_fit
from evalray.models.judge import JudgeSpec
from evalray.models.prompts import Style
from evalray.suites.base import InputRow, Stage, Suite
from evalray.suites.conflicts.filtering import FilterSpec
from evalray.suites.conflicts.matching import JUDGE_PROMPT, find_bem
from evalray.suites.conflicts.prompts import QuestionPromptBuilder
from evalray.suites.conflicts.reading import Selection
from evalray.suites.conflicts.schema import CLOSED_BOOK, ICL, ROW, SAMPLE
from evalray.suites.conflicts.settings import NO_FILTER, ConflictsSettings
from evalray.suites.conflicts.stage import ConflictsStage, Referees
from evalray.suites.grading import READING_RULE
from evalray.suites.requests import count_tokens

# Roughly how many rows a minute takes, on CPUs and on a GPU.
_ROWS_A_MINUTE = (48, 1024)
# A prompt must have room for a context like this one.
_LEAST_CONTEXT = "the " * 32


class ConflictsSuite(Suite[ConflictsSettings]):
    input_schema = ROW
    schema = SAMPLE

    def __init__(self, settings: ConflictsSettings) -> None:
        super().__init__(settings)
        self.groups = settings.groups
        self.samples_per_row = len(self.groups)
        self._selection = Selection(settings)

    def rows(self) -> Iterator[InputRow]:
        for one in self._selection.tests():
            yield {
                "id": one.id,
                "document_hash": derive_seed(one.context),
                "row_hash": derive_seed(one.question, one.context, one.answers),
                "question": one.question,
                "context": one.context,
                "answers": list(one.answers),
            }

    def prepare(self) -> dict[str, Any]:
        settings, selection = self.settings, self._selection
        demos = selection.demos()
        self._spec = ModelSpec.find(settings)
        self._referees = referees = self._find_referees()
        self._prompter = self._spec.prompter()
        self._asker = QuestionPromptBuilder.of(
            settings, demos, self._style(), self._spec.context_length
        )
        examples = self._requests("Who", _LEAST_CONTEXT)
        self._check_room(examples)
        self.model_revision = self._spec.revision
        self.input = {
            "skipped": dict(selection.skipped),
            "pages": dict(selection.pages.outcomes) if selection.pages else {},
            "demonstrations": [demo.id for demo in demos],
            "demonstrations_from": selection.demo_source if demos else None,
            "prompt_style": self._asker.style,
            "metric": settings.metric,
            "sameness": settings.matchings[1],
            "filter": referees.filter and settings.filter,
            "bem_model": referees.bem and settings.bem_model,
            "judge": settings.judge,
        }
        judge = referees.judge
        return {
            "model": self._spec.revision,
            "prompt_template": digest([(one.prompt.text, one.prompt.ids) for one in examples]),
            "filter": referees.filter and referees.filter.checkpoint.revision,
            "bem_model": referees.bem and referees.bem.checkpoint.revision,
            "judge": judge and digest(judge.model.revision, JUDGE_PROMPT, READING_RULE),
        }

    def stages(self) -> list[Stage]:
        return [ConflictsStage(self.settings, self._spec, self._asker, self._referees)]

    def count_tokens(self, row: InputRow) -> tuple[int, int] | None:
        """As if every row were a conflict, which only the run can tell."""
        context = self._asker.shorten(self._prompter, row["question"], row["context"], "")
        return count_tokens(self._requests(row["question"], context))

    def rows_per_shard(self, accelerated: bool) -> int:
        return _ROWS_A_MINUTE[accelerated]

    def _style(self) -> Style:
        settings = self.settings
        if settings.prompt_style == "auto" and self._spec.checkpoint and not settings.thinking:
            return "plain"
        return self._prompter.choose_style(settings.prompt_style)

    def _find_referees(self) -> Referees:
        settings, trusted = self.settings, self.settings.trust_remote_code
        is_filtered = settings.filter != NO_FILTER and self.groups != [CLOSED_BOOK]
        return Referees(
            FilterSpec.find(settings.filter, trusted) if is_filtered else None,
            find_bem(settings.bem_model, trusted) if "bem" in settings.matchings else None,
            JudgeSpec.find(settings, settings) if settings.judge else None,
        )

    def _requests(self, question: str, context: str) -> list[GenerateRequest]:
        """The closed-book one, and then each experiment's."""
        asker, prompter = self._asker, self._prompter
        experiments = [group for group in self.groups if group != CLOSED_BOOK]
        opened = [asker.open(prompter, name, question, context, "") for name in experiments]
        return [asker.closed(prompter, question), *opened]

    def _check_room(self, examples: list[GenerateRequest]) -> None:
        if self._spec.checkpoint is None:
            return
        for name, request in zip((CLOSED_BOOK, *self.groups), examples, strict=False):
            if problem := does_not_fit(request, self._spec.context_length):
                flags = {CLOSED_BOOK: "--shots or ", ICL: "--icl-shots, --context-len or "}
                raise InputError(
                    f"Even a short row is too long for the {name} prompt. {problem} "
                    f"Lower {flags.get(name, '')}--max-tokens, draw shorter demonstrations with "
                    "--seed or --demos, or use a model that reads more."
                )
