"""From examples to their distinct, valid variants in every dimension and at every degree.

A guided mode perturbs where the victim is weakest. All its attempts go in step, so that their
queries share batches.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from evalray.errors import describe
from evalray.hashing import derive_seed
from evalray.models.settings import Device
from evalray.suites.reuse import is_left
from evalray.suites.robustness.dimensions import (
    AuxiliaryModels,
    Dimension,
    Draft,
    EditDimension,
    RewriteDimension,
    Variant,
    VariantRequest,
)
from evalray.suites.robustness.dimensions.text import budget_of
from evalray.suites.robustness.saliency import Guide, Saliency, support
from evalray.suites.robustness.schema import group_of
from evalray.suites.robustness.settings import RobustnessSettings
from evalray.suites.robustness.validity import Validity
from evalray.suites.stages import isolate_failures

_SHARE_A_ROUND = 0.15
# A long text without spaces could take thousands. The rest of its budget is spent at random.
_MOST_ROUNDS = 128

Cells = dict[str, Any]
# For each request, the other text of its pair.
_Others = Sequence[str | None]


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
    dimension: Dimension, requests: Sequence[VariantRequest], others: _Others, guide: Guide
) -> list[AttackOutcome]:
    if isinstance(dimension, EditDimension):
        return _edit_greedily(dimension, requests, others, guide)
    return _choose_additions(dimension, requests, others, guide)


def _edit_greedily(
    dimension: EditDimension, requests: Sequence[VariantRequest], others: _Others, guide: Guide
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
    width = budget_of(_SHARE_A_ROUND, len(draft.cores))
    edits = sum(draft.edit(position) for position in positions[:width])
    # A word that turned out to have no candidate makes way for the next.
    has_moved = edits or len(draft.open_positions) < len(positions)
    return not draft.is_done and bool(has_moved or number < 3 * draft.budget // width)


def _choose_additions(
    dimension: Dimension, requests: Sequence[VariantRequest], others: _Others, guide: Guide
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


class Perturber:
    def __init__(
        self, dimensions: Sequence[Dimension], validity: Validity, settings: RobustnessSettings
    ) -> None:
        self.dimensions, self._validity, self._settings = dimensions, validity, settings

    def load(self, device: Device, threads: int) -> None:
        toolbox = AuxiliaryModels(device, threads)
        for dimension in self.dimensions:
            dimension.load(toolbox)
        self._validity.load(toolbox)

    def fill(
        self,
        rows: Sequence[Cells],
        guide: Guide | None = None,
        progress: Callable[[float], None] = lambda share: None,
    ) -> None:
        """Give each row its `variants`. `progress` hears of each share of the work."""
        for row in rows:
            row["variants"] = []
        for dimension in self.dimensions:
            perturb = partial(self._perturb, dimension, guide=guide)
            left = [row for row in rows if self._degrees(dimension, row)]
            made = isolate_failures(perturb, left, partial(self._failed, dimension))
            for row, variants in zip(left, made, strict=True):
                row["variants"] += variants
            progress(1 / len(self.dimensions))

    def _degrees(self, dimension: Dimension, row: Cells) -> list[float]:
        return [d for d in self._settings.degrees if is_left(row, group_of(dimension.name, d))]

    def _failed(self, dimension: Dimension, error: Exception) -> list[Cells]:
        failure = f"{dimension.name} failed: {describe(error)}"
        groups = (group_of(dimension.name, degree) for degree in self._settings.degrees)
        return [{"group": group, "number": 0, "error": failure} for group in groups]

    def _perturb(
        self, dimension: Dimension, rows: Sequence[Cells], guide: Guide | None
    ) -> list[list[Cells]]:
        settings = self._settings
        examples = dimension.prepare([row["text"] for row in rows])
        seeds = [derive_seed(settings.seed, row["id"]) for row in rows]
        cases = [(at, d) for at, row in enumerate(rows) for d in self._degrees(dimension, row)]
        requests = [VariantRequest(examples[at], d, settings.aug_num, seeds[at]) for at, d in cases]
        if guide:
            others = [rows[at]["other_text"] for at, _ in cases]
            outcomes = perturb_guided(dimension, requests, others, guide)
        else:
            outcomes = list(map(AttackOutcome, dimension.perturb(requests)))
        originals = [request.example.text for request in requests]
        distinct = list(map(_distinct, originals, outcomes))
        valid = self._valid(originals, distinct)
        found: list[list[Cells]] = [[] for _ in rows]
        for (at, degree), outcome, made, kept in zip(cases, outcomes, distinct, valid, strict=True):
            cells = [*kept, *({"error": error} for error in outcome.errors)]
            cells = cells or [{"variant": rows[at]["text"], "degree_reached": 0.0}]
            group = group_of(dimension.name, degree)
            for number, one in enumerate(cells):
                one["group"], one["number"] = group, number
            cells[0] |= {"queries": outcome.queries, "rejected": len(made) - len(kept)}
            if isinstance(dimension, RewriteDimension):
                cells[0]["rewritable"] = bool(examples[at].prepared)
            found[at] += cells
        return found

    def _valid(self, originals: Sequence[str], made: list[list[Cells]]) -> list[list[Cells]]:
        """Those that meet the constraints, with their measures."""
        pairs = [(at, one) for at, some in enumerate(made) for one in some]
        if not self._validity.columns or not pairs:
            return made
        measured = self._validity.measure(
            [originals[at] for at, _ in pairs], [one["variant"] for _, one in pairs]
        )
        for name, values in measured.items():
            for (_, one), value in zip(pairs, values.tolist(), strict=True):
                one[name] = value if math.isfinite(value) else None
        kept: list[list[Cells]] = [[] for _ in made]
        for (at, one), is_valid in zip(pairs, self._validity.admits(measured), strict=True):
            if is_valid:
                kept[at].append(one)
        return kept


def _distinct(original: str, outcome: AttackOutcome) -> list[Cells]:
    """The original is no variant of itself: it stands in only where there is no other."""
    found: dict[str, Cells] = {}
    for text, degree, source in outcome.variants:
        if text != original and text not in found:
            found[text] = {"variant": text, "degree_reached": degree, "source": source}
    return list(found.values())
