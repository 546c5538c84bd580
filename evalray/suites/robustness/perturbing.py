"""From examples to their distinct, valid variants in every dimension and at every degree."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import pyarrow as pa

from evalray.errors import describe
from evalray.hashing import derive_seed
from evalray.models.settings import Device
from evalray.suites.base import Stage, Worker
from evalray.suites.robustness.dimensions import (
    AuxiliaryModels,
    Dimension,
    RewriteDimension,
    VariantRequest,
)
from evalray.suites.robustness.guided import AttackOutcome, perturb_guided
from evalray.suites.robustness.saliency import Guide
from evalray.suites.robustness.schema import ROW, group_of
from evalray.suites.robustness.settings import RobustnessSettings
from evalray.suites.robustness.validity import Validity
from evalray.suites.stages import isolate_failures

Cells = dict[str, Any]


class Perturber:
    def __init__(
        self, dimensions: Sequence[Dimension], validity: Validity, settings: RobustnessSettings
    ) -> None:
        self._dimensions, self._validity, self._settings = dimensions, validity, settings

    def load(self, device: Device, threads: int) -> None:
        toolbox = AuxiliaryModels(device, threads)
        for dimension in self._dimensions:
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
        for dimension in self._dimensions:
            perturb = partial(self._perturb, dimension, guide=guide)
            made = isolate_failures(perturb, rows, partial(self._failed, dimension))
            for row, variants in zip(rows, made, strict=True):
                row["variants"] += variants
            progress(1 / len(self._dimensions))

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
        cases = list(product(range(len(rows)), settings.degrees))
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


class PerturbStage(Stage):
    """Rule mode needs no victim, so it runs on CPUs of its own, ahead of the model."""

    def __init__(self, perturber: Perturber) -> None:
        self._perturber = perturber

    def load(self, worker: Worker) -> dict[str, str]:
        self._perturber.load(worker.device, worker.threads)
        return {}

    def __call__(self, batch: pa.Table) -> pa.Table:
        rows = batch.to_pylist()
        self._perturber.fill(rows)
        return pa.Table.from_pylist(rows, ROW)
