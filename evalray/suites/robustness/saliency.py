"""How much each word matters to the victim, by its labels, its scores or its gradients."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from evalray.errors import InputError
from evalray.suites.robustness.dimensions import Draft
from evalray.suites.robustness.victims.base import Prediction, Query, Victim, query_of

if TYPE_CHECKING:
    from evalray.suites.robustness.gradients import Gradients

# Only the start of a long text is ranked: most victims read no more, and each word costs a query.
MOST_WORDS, _MOST_CHARACTERS = 512, 20_000
_QUERIES_AT_ONCE = 8192
GRADIENT_PASSES = 51


@dataclass(frozen=True)
class Saliency:
    by_position: dict[int, float] = field(default_factory=dict)
    # What the method costs, though a text that was seen before is not computed again.
    queries: int = 0
    error: str | None = None


@dataclass(frozen=True)
class _Subject:
    """The start of a draft, and the words in it that may still change."""

    text: str
    other_text: str | None
    positions: tuple[int, ...]
    word_ends: tuple[int, ...]
    # The characters after `text`.
    unread: int
    draft: Draft = field(compare=False)

    @classmethod
    def of(cls, draft: Draft, other_text: str | None) -> "_Subject":
        ends = tuple(end for _, end in draft.spans[:MOST_WORDS] if end <= _MOST_CHARACTERS)
        positions = tuple(at for at in draft.open_positions if at < len(ends))
        text, end = draft.text, ends[-1] if ends else 0
        return cls(text[:end], other_text, positions, ends, len(text) - end, draft)

    def masked(self, mask: str) -> Iterator[str]:
        for position in self.positions:
            text = self.draft.masked(position, mask or None)
            yield text[: len(text) - self.unread]


class Guide:
    """Serves one shard. It remembers the originals, from which all attempts start."""

    def __init__(
        self, victim: Victim, mode: str, side: str, gradients: "Gradients | None" = None
    ) -> None:
        self.mode = mode
        self._victim, self._side, self._gradients = victim, side, gradients
        self._answers: dict[Query, Prediction] = {}
        self._shares: dict[Query, list[float]] = {}

    def classify(
        self, texts: Sequence[tuple[str, str | None]], remember: bool = False
    ) -> list[Prediction]:
        """Each text comes with the other text of its pair."""
        queries = [query_of(text, other, self._side) for text, other in texts]
        fresh = [query for query in dict.fromkeys(queries) if query not in self._answers]
        answers = dict(zip(fresh, self._victim.classify(fresh), strict=True))
        if remember:
            self._answers |= answers
        return [answers.get(query) or self._answers[query] for query in queries]

    def rank(
        self, drafts: Sequence[tuple[Draft, str | None]], remember: bool = False
    ) -> list[Saliency]:
        """The saliency of each draft's open words. Drafts that are alike are ranked once."""
        subjects = [_Subject.of(draft, other) for draft, other in drafts]
        found = dict.fromkeys(subjects, Saliency())
        measure = self._by_gradients if self._gradients else self._by_masking
        # A single word needs no ranking.
        for batch in _batches([one for one in found if len(one.positions) > 1]):
            found.update(zip(batch, measure(batch, remember), strict=True))
        return [found[subject] for subject in subjects]

    def _by_masking(self, subjects: Sequence[_Subject], remember: bool) -> Iterator[Saliency]:
        texts = [
            (text, subject.other_text)
            for subject in subjects
            for text in (subject.text, *subject.masked(self._victim.mask))
        ]
        answers = iter(self.classify(texts, remember))
        for subject in subjects:
            whole, *masked = own = [next(answers) for _ in range(len(subject.positions) + 1)]
            if error := next((one.error for one in own if one.error), None):
                yield Saliency({}, len(own), error)
                continue
            drops = [self._drop(whole, one) for one in masked]
            yield Saliency(dict(zip(subject.positions, drops, strict=True)), len(own))

    def _drop(self, whole: Prediction, masked: Prediction) -> float:
        if self.mode == "decision":
            return float(masked.label != whole.label)
        if not (whole.label and whole.scores and whole.label in (masked.scores or {})):
            raise InputError(
                "--mode score needs a score for every class, and the function returns none, or "
                "only some. Return them all, or use --mode decision."
            )
        return support(whole, whole.label) - support(masked, whole.label)

    def _by_gradients(self, subjects: Sequence[_Subject], remember: bool) -> Iterator[Saliency]:
        assert self._gradients is not None
        queries = [query_of(one.text, one.other_text, self._side) for one in subjects]
        ends = {q: s.word_ends for q, s in zip(queries, subjects, strict=True)}
        fresh = [query for query in ends if query not in self._shares]
        side = int(self._side == "second")
        found = self._gradients.of_words(fresh, side, [ends[q] for q in fresh]) if fresh else []
        shares = {query: words.tolist() for query, words in zip(fresh, found, strict=True)}
        if remember:
            self._shares |= shares
        for query, subject in zip(queries, subjects, strict=True):
            words = shares.get(query) or self._shares[query]
            yield Saliency({at: words[at] for at in subject.positions}, GRADIENT_PASSES + 1)


def support(answer: Prediction, label: str | None) -> float:
    """The class's score; from a victim that gives none, whether it chose the class."""
    if label and answer.scores and label in answer.scores:
        return answer.scores[label]
    return float(answer.label == label)


def _batches(subjects: Sequence[_Subject]) -> Iterator[list[_Subject]]:
    batch: list[_Subject] = []
    queries = 0
    for subject in subjects:
        batch.append(subject)
        queries += len(subject.positions) + 1
        if queries >= _QUERIES_AT_ONCE:
            yield batch
            batch, queries = [], 0
    if batch:
        yield batch
