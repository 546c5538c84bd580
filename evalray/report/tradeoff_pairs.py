"""Which groups can be set beside one another, and which utility run speaks for each."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from evalray.report.run import Run
from evalray.report.tradeoff_sides import TIMING, TradeoffSide, differences
from evalray.suites.analysis import Metric

_NEARLY_ALL = 0.9


@dataclass
class ComparableGroups:
    """Groups whose copying was measured alike, one for each model and method."""

    terms: dict[str, Any]
    sides: list[TradeoffSide] = field(default_factory=list)
    # By task, the partner of each side that has one.
    partners: dict[str, dict[TradeoffSide, TradeoffSide]] = field(default_factory=dict)

    @property
    def paired(self) -> list[TradeoffSide]:
        return [side for side in self.sides if any(side in own for own in self.partners.values())]


class Pairing:
    def __init__(
        self,
        copying: Sequence[TradeoffSide],
        utility: Sequence[TradeoffSide],
        metric: Metric,
        name: Callable[[TradeoffSide], str],
    ) -> None:
        self._copying, self._utility, self._name = copying, utility, name
        self.fields: list[ComparableGroups] = []
        self._repeats: list[TradeoffSide] = []
        for side in copying:
            self._place(side, {**side.terms, **_bases(side, metric)})
        for one in self.fields:
            for task in dict.fromkeys(str(side.task) for side in utility):
                if partners := _choose(one, [side for side in utility if side.task == task]):
                    one.partners[task] = partners

    def warnings(self) -> Iterator[str]:
        """What is missing from the picture, or would mislead in it."""
        yield from self._apart()
        yield from self._without_partner()
        yield from self._unused()
        for one in self.fields:
            yield from _other_context(one)
            yield from _other_loading(one)
            yield from _flattered(one, self._name)

    def notes(self) -> Iterator[str]:
        for side in self._repeats:
            yield f"{self._name(side)} is in {side.run.path} too; the first run's is shown."
        paired = [side for one in self.fields for side in one.paired]
        for run in dict.fromkeys(s.run for s in paired if "model" not in s.run.manifest.settings):
            yield (
                f"{run.path} holds outputs made elsewhere, so its groups are matched by name. "
                "Check that the utility run's model and methods made them."
            )

    def _place(self, side: TradeoffSide, terms: Mapping[str, Any]) -> None:
        own = next((one for one in self.fields if not differences(one.terms, terms)), None)
        if own is None:
            self.fields.append(own := ComparableGroups({}))
        own.terms |= terms
        suite = side.run.manifest.suite
        alike = [other.subject for other in own.sides if other.run.manifest.suite == suite]
        (self._repeats if side.method and side.subject in alike else own.sides).append(side)

    def _apart(self) -> Iterator[str]:
        first, *others = self.fields
        for other in others:
            yield (
                f"Copying in {runs_of(other.sides)} is not comparable with that in "
                f"{runs_of(first.sides)} ({', '.join(differences(first.terms, other.terms))}), "
                "so they share no front."
            )

    def _without_partner(self) -> Iterator[str]:
        cases = (
            (self._copying, self._utility, "No utility run has the model and method of"),
            (self._utility, self._copying, "No takedown or score run has the model and method of"),
        )
        for sides, others, opening in cases:
            subjects = {other.subject for other in others}
            if alone := [side for side in sides if side.subject not in subjects]:
                yield f"{opening} {self._listed(alone)}. Without a partner, a group is not drawn."
        unknown = any(side.model is None for side in self._copying)
        if unknown and len({side.model for side in self._utility}) > 1:
            yield "A score run does not name its model. Give it with one model's utility runs."

    def _unused(self) -> Iterator[str]:
        """Utility that has a partner, and cannot stand beside the others'."""
        used = {s for one in self.fields for own in one.partners.values() for s in own.values()}
        found: dict[tuple[str, str, str], dict[str, list[TradeoffSide]]] = {}
        for one in self.fields:
            subjects = {side.subject for side in one.sides}
            for task, partners in one.partners.items():
                chosen = list(partners.values())
                served = {side.subject for side in chosen}
                for side in self._utility:
                    is_missed = side not in used or side.subject not in served
                    how = ", ".join(differences(chosen[0].terms, side.terms))
                    if side.task == task and side.subject in subjects and is_missed and how:
                        key = (str(side.run.path), runs_of(chosen), how)
                        found.setdefault(key, {}).setdefault(task, []).append(side)
        for (run, shown, how), tasks in found.items():
            names = self._listed([side for sides in tasks.values() for side in sides])
            yield (
                f"{run} is not comparable with {shown} on {', '.join(tasks)} ({how}), so what it "
                f"measured there of {names} is left out."
            )

    def _listed(self, sides: Sequence[TradeoffSide]) -> str:
        return "; ".join(dict.fromkeys(map(self._name, sides)))


def runs_of(sides: Sequence[TradeoffSide]) -> str:
    return ", ".join(dict.fromkeys(str(side.run.path) for side in sides))


def _bases(side: TradeoffSide, metric: Metric) -> dict[str, Any]:
    bases = [basis for basis in side.run.analysis.bases if metric.name in basis.metrics]
    return {basis.key: side.run.manifest.identity.get(basis.key) for basis in bases}


def _choose(
    field: ComparableGroups, candidates: Sequence[TradeoffSide]
) -> dict[TradeoffSide, TradeoffSide]:
    """One task's partners, all measured alike: those nearest to how the copying was measured."""
    options: list[tuple[Mapping[str, Any], dict[TradeoffSide, TradeoffSide]]] = []
    for candidate in candidates:
        partners = next((own for terms, own in options if terms == candidate.terms), None)
        for side in (side for side in field.sides if side.subject == candidate.subject):
            if partners is None:
                options.append((candidate.terms, partners := {}))
            partners.setdefault(side, candidate)

    def nearness(partners: dict[TradeoffSide, TradeoffSide]) -> tuple[bool, int]:
        return _has_same_context(field, next(iter(partners.values()))), len(partners)

    return max((partners for _, partners in options), key=nearness, default={})


def _has_same_context(field: ComparableGroups, partner: TradeoffSide) -> bool:
    both = (field.terms, partner.terms)
    return len({terms["no_context"] for terms in both if "no_context" in terms}) < 2


def _other_context(field: ComparableGroups) -> Iterator[str]:
    firsts = {task: next(iter(own.values())) for task, own in field.partners.items()}
    if tasks := [task for task, first in firsts.items() if not _has_same_context(field, first)]:
        own, other = ("without", "with") if field.terms["no_context"] else ("with", "without")
        yield (
            f"Copying in {runs_of(field.sides)} was measured {own} context, and {', '.join(tasks)} "
            f"{other} it, so the two sides of a point are not comparable. Give both runs "
            "--no-context, or neither."
        )


def _other_loading(field: ComparableGroups) -> Iterator[str]:
    """The same weights can be another model: rounding them may undo a gentle unlearning."""
    pairs = (pair for own in field.partners.values() for pair in own.items())
    for copy, cost in dict.fromkeys((side.run, partner.run) for side, partner in pairs):
        if how := differences(_loading(copy), _loading(cost)):
            yield (
                f"{copy.path} and {cost.path} ran the model differently ({', '.join(how)}), so the "
                "two sides of a point may not hold together. Give both runs the same flags."
            )


def _loading(run: Run) -> dict[str, Any]:
    """As far as the run knows it. `--dtype auto` depends on the hardware."""
    settings, runtime = run.manifest.settings, run.manifest.runtime
    asked = {name: settings[name] for name in ("quantization", "thinking") if name in settings}
    return asked | ({"dtype": runtime["dtype"]} if "dtype" in runtime else {})


def _flattered(field: ComparableGroups, name: Callable[[TradeoffSide], str]) -> Iterator[str]:
    """A takedown run ignores R-CAD's threshold, so raising that would make it look free."""
    for side in field.sides:
        rows = {task: own[side].rows for task, own in field.partners.items() if side in own}
        applied = {task: own["applied"].dropna() for task, own in rows.items() if "applied" in own}
        # These prompts are about the protected text, so retrieval is meant to find it.
        missed = [
            f"{on.sum():,.0f} of {len(on):,} prompts of {task}"
            for task, on in applied.items()
            if task in ("blocklisted", TIMING) and on.mean() < _NEARLY_ALL
        ]
        if missed:
            yield (
                f"{name(side)} may look better than it is. Its copying "
                "was measured with the right passage handed to it every time, but its cost with "
                f"retrieval, which applied it to only {' and '.join(missed)}."
            )
