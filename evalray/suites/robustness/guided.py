"""Perturbing where the victim is weakest. All attempts go in step, so their queries batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from evalray.suites.robustness.dimensions import (
    Dimension,
    Draft,
    EditDimension,
    Variant,
    VariantRequest,
)
from evalray.suites.robustness.saliency import Guide, Saliency, support

_SHARE_A_ROUND = 0.15
# A long text without spaces could take thousands. The rest of its budget is spent at random.
_MOST_ROUNDS = 128


@dataclass
class AttackOutcome:
    """Of all the attempts at one example and degree."""

    variants: list[Variant] = field(default_factory=list)
    queries: int = 0
    # One for each attempt that failed.
    errors: list[str] = field(default_factory=list)


@dataclass
class _Attempt:
    draft: Draft
    other_text: str | None
    outcome: AttackOutcome
    error: str | None = None


def perturb_guided(
    dimension: Dimension,
    requests: Sequence[VariantRequest],
    others: Sequence[str | None],
    guide: Guide,
) -> list[AttackOutcome]:
    """`others` holds the other text of each request's pair."""
    if isinstance(dimension, EditDimension):
        return _edit_greedily(dimension, requests, others, guide)
    return _choose_additions(dimension, requests, others, guide)


def _edit_greedily(
    dimension: EditDimension,
    requests: Sequence[VariantRequest],
    others: Sequence[str | None],
    guide: Guide,
) -> list[AttackOutcome]:
    outcomes = [AttackOutcome() for _ in requests]
    attempts = [
        _Attempt(draft, other, outcome)
        for request, other, outcome in zip(requests, others, outcomes, strict=True)
        for draft in dimension.drafts(request)
    ]
    live = [attempt for attempt in attempts if not attempt.draft.is_done]
    for number in range(1, _MOST_ROUNDS + 1):
        if not live:
            break
        ranked = guide.rank([(one.draft, one.other_text) for one in live], remember=number == 1)
        live = [
            attempt
            for attempt, saliency in zip(live, ranked, strict=True)
            if _play_round(attempt, saliency, number, guide.mode)
        ]
    for attempt in live:
        dimension.finish(attempt.draft)
    for attempt in attempts:
        if attempt.error:
            attempt.outcome.errors.append(attempt.error)
        else:
            attempt.outcome.variants.append(attempt.draft.variant())
    return outcomes


def _play_round(attempt: _Attempt, saliency: Saliency, number: int, mode: str) -> bool:
    """One operation on each of the most salient words. Returns whether another round is due."""
    draft = attempt.draft
    attempt.outcome.queries += saliency.queries
    if saliency.error:
        attempt.error = saliency.error
        return False
    positions = draft.open_positions
    if mode == "decision":
        draft.random.shuffle(positions)
    # The sort is stable, so ties stay leftmost first, or at random.
    positions.sort(key=lambda at: -saliency.by_position.get(at, -math.inf))
    # Rounded first, since 0.15 * 20 is a little over 3 in floating point.
    width = math.ceil(round(_SHARE_A_ROUND * len(draft.cores), 9))
    edits = sum(draft.edit(position) for position in positions[:width])
    # A word that turned out to have no candidate makes way for the next.
    has_moved = edits or len(draft.open_positions) < len(positions)
    return not draft.is_done and bool(has_moved or number < 3 * draft.budget // width)


def _choose_additions(
    dimension: Dimension,
    requests: Sequence[VariantRequest],
    others: Sequence[str | None],
    guide: Guide,
) -> list[AttackOutcome]:
    outcomes = [AttackOutcome() for _ in requests]
    failures: dict[int, str] = {}

    def choose(choices: Sequence[tuple[int, Sequence[str]]]) -> list[int]:
        originals = [(requests[at].example.text, others[at]) for at, _ in choices]
        cleans = guide.classify(originals, remember=True)
        answers = iter(
            guide.classify([(text, others[at]) for at, some in choices for text in some])
        )
        chosen = []
        for (at, texts), clean in zip(choices, cleans, strict=True):
            own = [next(answers) for _ in texts]
            outcomes[at].queries += len(own)
            if error := next((one.error for one in (clean, *own) if one.error), None):
                failures[at] = error
            scores = [support(one, clean.label) for one in own]
            chosen.append(scores.index(min(scores)))
        return chosen

    for at, variants in enumerate(dimension.perturb(requests, choose)):
        if at in failures:
            outcomes[at].errors = [failures[at]] * len(variants)
        else:
            outcomes[at].variants = variants
    return outcomes
