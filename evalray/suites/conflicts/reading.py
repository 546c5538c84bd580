"""Which questions are tested, and which are shown as demonstrations. None is ever both."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from evalray.data import Source
from evalray.data.mrqa import subset_named
from evalray.data.pages import Pages
from evalray.data.questions import Question, read_questions
from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.metrics.answers import normalize_answer
from evalray.suites.conflicts.schema import ICL, WHY_SKIPPED
from evalray.suites.conflicts.settings import ConflictsSettings
from evalray.suites.reading import chosen

EXAMPLE = "example:conflicts"
# Demonstrations are drawn from this many of a source's first questions.
_POOL = 10_000


class Selection:
    """Used in this order: `tests`, then `demos`."""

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
