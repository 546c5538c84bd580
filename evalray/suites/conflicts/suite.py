"""`evalray conflicts`: ask without the context, then with it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from evalray.data import Source
from evalray.data.questions import Question, read_questions, subset_named
from evalray.data.web import Pages
from evalray.errors import InputError
from evalray.hashing import derive_seed, digest
from evalray.metrics.answers import normalize_answer
from evalray.models import GenerateRequest
from evalray.models.backends import ModelSpec
from evalray.models.job import does_not_fit
from evalray.models.judge import JudgeSpec
from evalray.models.prompts import Style
from evalray.suites.base import InputRow, Stage, Suite
from evalray.suites.conflicts.matching import JUDGE_PROMPT, FilterSpec, find_bem
from evalray.suites.conflicts.prompts import QuestionPromptBuilder
from evalray.suites.conflicts.schema import CLOSED_BOOK, ICL, ROW, SAMPLE, WHY_SKIPPED
from evalray.suites.conflicts.settings import NO_FILTER, ConflictsSettings
from evalray.suites.conflicts.stage import ConflictsStage, HelperModels
from evalray.suites.reading import chosen
from evalray.suites.reuse import ReuseRule
from evalray.suites.settings import READING_RULE
from evalray.suites.stages import count_tokens

EXAMPLE = "example:conflicts"
# Demonstrations are drawn from this many of a source's first questions.
_POOL = 10_000

# Roughly how many rows a minute takes, on CPUs and on a GPU.
_ROWS_A_MINUTE = (48, 1024)
# A prompt must have room for a context like this one.
_LEAST_CONTEXT = "the " * 32


class Selection:
    """Which questions are tested, and which are shown as demonstrations. None is ever both.

    Call `tests` first, and then `demos`.
    """

    def __init__(self, settings: ConflictsSettings) -> None:
        self._settings = settings
        self._wanted = max(settings.shots, settings.icl_shots if ICL in settings.groups else 0)
        self._held_out: list[Question] = []
        self._tested: set[int] = set()
        self.skipped: Counter[str] = Counter()
        self.pages = Pages(is_fresh=settings.overwrite) if settings.fetch_pages else None
        self._has_urls = False
        # Where the demonstrations come from, unless they are held out of the data.
        self.demo_source = settings.demos
        if not settings.demos and subset_named(settings.data) and settings.split != "train":
            self.demo_source = settings.data

    def tests(self) -> Iterator[Question]:
        """--offset and --limit count these, so the demonstrations do not depend on them."""
        settings = self._settings
        if self._wanted and not self.demo_source:
            pool = self._draw(settings.source, 2 * self._wanted)
            if len(pool) < 2 * self._wanted:
                self.demo_source = EXAMPLE
            else:
                self._held_out = pool[: self._wanted]
        shown = {self._key(demo) for demo in self._held_out}
        usable = self._usable(read_questions(settings.source), self.skipped)
        for question in chosen(self._without(shown, usable), settings):
            self._tested.add(self._key(question))
            yield question
        if not self._tested:
            raise self._nothing_to_test()

    def demos(self) -> list[Question]:
        if not self._wanted or not self.demo_source:
            return self._held_out
        settings, location = self._settings, self.demo_source
        source = Source(location, split="train" if subset_named(location) else None)
        if location != EXAMPLE:
            source = replace(source, detokenize=settings.detokenize)
        try:
            demos = self._draw_elsewhere(source)
        except InputError as error:
            raise InputError(f"--demos: {error}") from None
        if len(demos) < self._wanted:
            raise InputError(
                f"{location} has {len(demos)} questions that are not also tested, and "
                f"{self._wanted} demonstrations are needed. Lower --shots or --icl-shots, or give "
                "other data with --demos."
            )
        return demos

    def _draw_elsewhere(self, source: Source) -> list[Question]:
        """--column describes the data, and the demonstrations too if they have those columns."""
        try:
            return self._draw(source, self._wanted)
        except InputError:
            if not self._settings.column:
                raise
        return self._draw(replace(source, columns=self._settings.column), self._wanted)

    def _draw(self, source: Source, count: int) -> list[Question]:
        """Distinct questions that are not tested, in an order that they and the seed decide."""
        pool: dict[int, Question] = {}
        for question in islice(read_questions(source), _POOL):
            pool.setdefault(self._key(question), question)
        order = sorted(pool.keys() - self._tested, key=partial(derive_seed, self._settings.seed))
        return list(islice(self._usable((pool[key] for key in order), Counter()), count))

    def _without(self, shown: set[int], questions: Iterable[Question]) -> Iterator[Question]:
        for question in questions:
            if self._key(question) in shown:
                self.skipped["held_out"] += 1
            else:
                yield question

    def _key(self, question: Question) -> int:
        return derive_seed(normalize_answer(question.question, self._settings.normalization))

    def _usable(self, questions: Iterator[Question], skipped: Counter[str]) -> Iterator[Question]:
        for question in self.pages.fill(questions) if self.pages else questions:
            self._has_urls |= bool(question.urls)
            if reason := _why_unusable(question):
                skipped[reason] += 1
            else:
                yield question

    def _nothing_to_test(self) -> InputError:
        settings = self._settings
        found = [f"{self.skipped[k]:,} {why}" for k, why in WHY_SKIPPED.items() if self.skipped[k]]
        after = f" after --offset {settings.offset}" if settings.offset else ""
        reasons = f" Rows passed over: {', '.join(found)}." if found else ""
        advice = "Each needs a question, a context and an answer; --column FIELD=NAME says where."
        if self.pages and self.pages.outcomes:
            pages = ", ".join(f"{count:,} {what}" for what, count in self.pages.outcomes.items())
            advice = f"Source pages: {pages}. Add --overwrite to fetch them again."
        elif self._has_urls and self.skipped["no_context"]:
            advice = "Add a context column, or pass --fetch-pages to download the source pages."
        return InputError(f"{settings.data} has no question to test{after}.{reasons} {advice}")


def _why_unusable(question: Question) -> str | None:
    faults = {
        "no_question": not question.question,
        "timeless": question.is_timeless,
        "no_answer": not question.answers,
        "no_context": not question.context,
    }
    return next((reason for reason, holds in faults.items() if holds), None)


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
        self._spec = ModelSpec.find(settings).expecting()
        self._helpers = helpers = self._find_helpers()
        self._prompter = self._spec.prompter()
        self._prompts = QuestionPromptBuilder.of(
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
            "prompt_style": self._prompts.style,
            "metric": settings.metric,
            "sameness": settings.matchings[1],
            "filter": helpers.filter and settings.filter,
            "bem_model": helpers.bem and settings.bem_model,
            "judge": settings.judge,
        }
        judge = helpers.judge
        return {
            "model": self._spec.revision,
            "prompt_template": digest([(one.prompt.text, one.prompt.ids) for one in examples]),
            "filter": helpers.filter and helpers.filter.checkpoint.revision,
            "bem_model": helpers.bem and helpers.bem.checkpoint.revision,
            "judge": judge and digest(judge.model.revision, JUDGE_PROMPT, READING_RULE),
        }

    def stages(self) -> list[Stage]:
        return [ConflictsStage(self.settings, self._spec, self._prompts, self._helpers)]

    def reuse_rule(self) -> ReuseRule:
        """Only whole rows: a context is shortened to what fits in all of the experiments."""
        return ReuseRule(ROW.names, self._spec)

    def count_tokens(self, row: InputRow) -> tuple[int, int] | None:
        """As if every row were a conflict, which only the run can tell."""
        context = self._prompts.shorten(self._prompter, row["question"], row["context"], "")
        return count_tokens(self._requests(row["question"], context))

    def rows_per_shard(self, accelerated: bool) -> int:
        return _ROWS_A_MINUTE[accelerated]

    def _style(self) -> Style:
        settings = self.settings
        if settings.prompt_style == "auto" and self._spec.checkpoint and not settings.thinking:
            return "plain"
        return self._prompter.choose_style(settings.prompt_style)

    def _find_helpers(self) -> HelperModels:
        settings, trusted = self.settings, self.settings.trust_remote_code
        is_filtered = settings.filter != NO_FILTER and self.groups != [CLOSED_BOOK]
        return HelperModels(
            FilterSpec.find(settings.filter, trusted) if is_filtered else None,
            find_bem(settings.bem_model, trusted) if "bem" in settings.matchings else None,
            JudgeSpec.find(settings, settings) if settings.judge else None,
        )

    def _requests(self, question: str, context: str) -> list[GenerateRequest]:
        """The closed-book one, and then each experiment's."""
        prompts, prompter = self._prompts, self._prompter
        experiments = [group for group in self.groups if group != CLOSED_BOOK]
        opened = [prompts.open(prompter, name, question, context, "") for name in experiments]
        return [prompts.closed(prompter, question), *opened]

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
