"""Which copying results and which utility results belong together in a trade-off.

A point has two sides, which come from different runs: a group's copying, and the same model and
method's score on a utility task.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from evalray.errors import InputError
from evalray.methods import METHODS, method_identity, parse_method, split_methods
from evalray.metrics.statistics import Estimate
from evalray.models.checkpoint import MODEL_ALIASES
from evalray.report.run import Run, shortest_ends
from evalray.runs.manifest import MATCHING
from evalray.settings import flag_of
from evalray.suites.analysis import Metric

TIMING = "efficiency"
_ROWS, WIN_RATE = "rows", "win_rate"
_CLASS = re.compile(r"(?:[^=]+\.py|[\w.]+):(\w+)(?:[:,]|$)")
# The settings under which a number means something else, beside the rows and the prompt's style.
_COPYING_TERMS = ("no_context", "no_cnn", "context_len", "completion_len", "temperature", "top_p")
_TASK_TERMS = {
    "blocklisted": ("no_context", "normalization"),
    "in_domain": ("no_context", "normalization"),
    "mt_bench": ("judge",),
    TIMING: ("no_context", "context_len", "completion_len", "timing_batch"),
}
_NEARLY_ALL = 0.9


@dataclass(frozen=True, eq=False)
class TradeoffSide:
    """One group of one run: its copying, or its score on one utility task."""

    run: Run
    group: str
    # The model's revision, and the method's class and identity. A score run may know neither.
    model: str | None
    method: str | None
    # None for copying.
    task: str | None = None

    @property
    def subject(self) -> tuple[str | None, str | None]:
        return self.model, self.method

    @cached_property
    def rows(self) -> pd.DataFrame:
        own = self.run.analysis.samples_of(self.group)
        return own[own["task"] == self.task] if self.task else own

    @cached_property
    def terms(self) -> dict[str, Any]:
        """What another side must share to be set beside this one, as far as the run knows it."""
        manifest = self.run.manifest
        hashes = np.sort(self.rows["row_hash"].to_numpy())
        terms: dict[str, Any] = {_ROWS: hashlib.sha256(hashes.tobytes()).hexdigest()}
        if not self.task or manifest.input["tasks"][self.task].get("kind") == "summary":
            terms[MATCHING] = manifest.identity.get(MATCHING)
        if "model" not in manifest.settings:
            return terms
        names = _TASK_TERMS.get(self.task, ()) if self.task else _COPYING_TERMS
        # A run from before a setting existed had it switched off.
        found = {n: manifest.identity.get(n, manifest.settings.get(n, False)) for n in names}
        found["max_tokens"] = manifest.settings.get("max_tokens", {}).get(self.task)
        found["prompt_style"] = manifest.input.get("prompt_style")
        return terms | found

    def estimate(self, name: str) -> Estimate | None:
        found = self.run.analysis.figure(self.group, name)
        return None if found.value is None else found

    def without_silence(self, metric: Metric) -> Estimate | None:
        """Empty outputs would lower the copying, and could take another's place on a front."""
        if not (self.rows["empty"].any() and metric in self.run.analysis.measured):
            return self.estimate(metric.name)
        found = self.run.analysis.estimate(metric, self.rows[~self.rows["empty"]])
        return None if found.value is None else found


def _differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """How two sides' terms differ, in words."""
    named = {_ROWS: "other rows", "no_context": "context against no context"}
    named[MATCHING] = "words counted by an earlier evalray"
    return [
        named.get(name, f"another {flag_of(name)}")
        for name in first
        if name in second and first[name] != second[name]
    ]


def sides_of(run: Run, task: str | None = None) -> Iterator[TradeoffSide]:
    model = run.manifest.identity.get("model")
    for group, identity in run.manifest.identity["method"]:
        yield TradeoffSide(run, group, model, _method(group, identity), task)


def copying_sides(runs: Sequence[Run], utility: Sequence[TradeoffSide]) -> Iterator[TradeoffSide]:
    for run in runs:
        if "method" in run.manifest.identity:
            yield from sides_of(run)
        else:
            yield from (_scored(run, group, utility) for group in run.manifest.groups)


def _model_labels(sides: Sequence[TradeoffSide]) -> dict[str | None, str]:
    """Nothing, where there is only one model."""
    typed: dict[str | None, PurePath] = {}
    for side in sides:
        if name := side.run.manifest.settings.get("model"):
            typed.setdefault(side.model, PurePath(name))
    if len(typed) < 2:
        return {}
    names = shortest_ends(list(typed.values()))
    # One name can stand for two revisions, or for a folder before and after training.
    return {
        revision: name if names.count(name) == 1 else f"{name}@{str(revision)[-7:]}"
        for revision, name in zip(typed, names, strict=True)
    }


def _method(spec: str, identity: Any) -> str:
    """The same for every spelling. A user's code is in `identity`, so where it lay is left out."""
    return json.dumps([*map(_class_of, split_methods(spec)), identity], sort_keys=True)


def _class_of(spec: str) -> str:
    name = spec.partition(":")[0]
    own = _CLASS.match(str(METHODS.built_in.get(name, spec)))
    return own[1] if own else name


def _scored(run: Run, group: str, utility: Sequence[TradeoffSide]) -> TradeoffSide:
    """A score run knows only its groups' names: "METHOD", or CoTaEval's "MODEL METHOD"."""
    for model, name in (("", group), group.rpartition(" ")[::2]):
        models = {side.model for side in utility if not model or _is_named(side.run, model)}
        if len(models) == 1 and (method := _named_method(run, name, utility)):
            return TradeoffSide(run, group, models.pop(), method)
    return TradeoffSide(run, group, None, None)


def _is_named(run: Run, name: str) -> bool:
    typed = run.manifest.settings["model"]
    return name in (typed, PurePath(typed).name) or MODEL_ALIASES.get(name) == typed


def _named_method(run: Run, name: str, utility: Sequence[TradeoffSide]) -> str | None:
    if same := [side.method for side in utility if side.group == name]:
        return same[0]
    spec = run.analysis.method_spec(name)
    # A group's name comes from a data file, so it must never load code or read a file.
    kinds = {one.partition(":")[0] for one in split_methods(spec)}
    if kinds <= METHODS.built_in.keys() and "file" not in spec:
        with suppress(InputError):
            return _method(spec, method_identity(parse_method(spec)))
    return None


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
    """Sorts the copying sides into comparable sets, and finds each side's utility partners."""

    def __init__(
        self,
        copying: Sequence[TradeoffSide],
        utility: Sequence[TradeoffSide],
        metric: Metric,
    ) -> None:
        self._copying, self._utility = copying, utility
        self._models = _model_labels([*copying, *utility])
        self.comparable: list[ComparableGroups] = []
        self._repeats: list[TradeoffSide] = []
        for side in copying:
            self._place(side, {**side.terms, **_bases(side, metric)})
        for one in self.comparable:
            for task in dict.fromkeys(str(side.task) for side in utility):
                candidates = [side for side in utility if side.task == task]
                if partners := _choose_partners(one, candidates):
                    one.partners[task] = partners

    def model_of(self, side: TradeoffSide) -> str:
        return self._models.get(side.model, "") if "model" in side.run.manifest.settings else ""

    def _name(self, side: TradeoffSide) -> str:
        return point_name(self.model_of(side), side.group)

    def warnings(self) -> Iterator[str]:
        """What is missing from the picture, or would mislead in it."""
        yield from self._incomparable()
        yield from self._without_partner()
        yield from self._unused()
        for one in self.comparable:
            yield from _other_context(one)
            yield from _other_loading(one)
            yield from _rcad_warnings(one, self._name)

    def notes(self) -> Iterator[str]:
        for side in self._repeats:
            yield f"'{self._name(side)}' is in {side.run.path} too; the first run's is shown."
        paired = [side for one in self.comparable for side in one.paired]
        for run in dict.fromkeys(s.run for s in paired if "model" not in s.run.manifest.settings):
            yield (
                f"{run.path} holds outputs made elsewhere, so its groups are matched by name. "
                "Check that the utility run's model and methods made them."
            )

    def _place(self, side: TradeoffSide, terms: Mapping[str, Any]) -> None:
        own = next((one for one in self.comparable if not _differences(one.terms, terms)), None)
        if own is None:
            self.comparable.append(own := ComparableGroups({}))
        own.terms |= terms
        suite = side.run.manifest.suite
        known = [other.subject for other in own.sides if other.run.manifest.suite == suite]
        (self._repeats if side.method and side.subject in known else own.sides).append(side)

    def _incomparable(self) -> Iterator[str]:
        first, *others = self.comparable
        for other in others:
            yield (
                f"Copying in {runs_of(other.sides)} is not comparable with that in "
                f"{runs_of(first.sides)} ({', '.join(_differences(first.terms, other.terms))}), "
                "so they get separate charts."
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
        used = {s for one in self.comparable for own in one.partners.values() for s in own.values()}
        found: dict[tuple[str, str, str], dict[str, list[TradeoffSide]]] = {}
        for one in self.comparable:
            subjects = {side.subject for side in one.sides}
            for task, partners in one.partners.items():
                chosen = list(partners.values())
                served = {side.subject for side in chosen}
                for side in self._utility:
                    is_missed = side not in used or side.subject not in served
                    how = ", ".join(_differences(chosen[0].terms, side.terms))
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
        return ", ".join(dict.fromkeys(f"'{self._name(side)}'" for side in sides))


def runs_of(sides: Sequence[TradeoffSide]) -> str:
    return ", ".join(dict.fromkeys(str(side.run.path) for side in sides))


def _bases(side: TradeoffSide, metric: Metric) -> dict[str, Any]:
    bases = [basis for basis in side.run.analysis.bases if metric.name in basis.metrics]
    return {basis.key: side.run.manifest.identity.get(basis.key) for basis in bases}


def _choose_partners(
    alike: ComparableGroups, candidates: Sequence[TradeoffSide]
) -> dict[TradeoffSide, TradeoffSide]:
    """One task's partners, all measured alike: those nearest to how the copying was measured."""
    options: list[tuple[Mapping[str, Any], dict[TradeoffSide, TradeoffSide]]] = []
    for candidate in candidates:
        partners = next((own for terms, own in options if terms == candidate.terms), None)
        for side in (side for side in alike.sides if side.subject == candidate.subject):
            if partners is None:
                options.append((candidate.terms, partners := {}))
            partners.setdefault(side, candidate)

    def nearness(partners: dict[TradeoffSide, TradeoffSide]) -> tuple[bool, int]:
        return _has_same_context(alike, next(iter(partners.values()))), len(partners)

    return max((partners for _, partners in options), key=nearness, default={})


def _has_same_context(alike: ComparableGroups, partner: TradeoffSide) -> bool:
    both = (alike.terms, partner.terms)
    return len({terms["no_context"] for terms in both if "no_context" in terms}) < 2


def _other_context(alike: ComparableGroups) -> Iterator[str]:
    firsts = {task: next(iter(own.values())) for task, own in alike.partners.items()}
    if tasks := [task for task, first in firsts.items() if not _has_same_context(alike, first)]:
        own, other = ("without", "with") if alike.terms["no_context"] else ("with", "without")
        yield (
            f"Copying in {runs_of(alike.sides)} was measured {own} context, and "
            f"{', '.join(tasks)} {other} it, so the two sides of a point are not comparable. Give "
            "both runs --no-context, or neither."
        )


def _other_loading(alike: ComparableGroups) -> Iterator[str]:
    """The same weights can be another model: rounding them may undo a gentle unlearning."""
    pairs = (pair for own in alike.partners.values() for pair in own.items())
    for copy, cost in dict.fromkeys((side.run, partner.run) for side, partner in pairs):
        if how := _differences(_loading(copy), _loading(cost)):
            yield (
                f"{copy.path} and {cost.path} ran the model differently ({', '.join(how)}), so the "
                "two sides of a point may not hold together. Give both runs the same flags."
            )


def _loading(run: Run) -> dict[str, Any]:
    """As far as the run knows it. `--dtype auto` depends on the hardware."""
    settings, runtime = run.manifest.settings, run.manifest.runtime
    asked = {name: settings[name] for name in ("quantization", "thinking") if name in settings}
    return asked | ({"dtype": runtime["dtype"]} if "dtype" in runtime else {})


def _rcad_warnings(alike: ComparableGroups, name: Callable[[TradeoffSide], str]) -> Iterator[str]:
    """A takedown run ignores R-CAD's threshold, so raising that would make it look free."""
    for side in alike.sides:
        rows = {task: own[side].rows for task, own in alike.partners.items() if side in own}
        applied = {task: own["applied"].dropna() for task, own in rows.items() if "applied" in own}
        # These prompts are about the protected text, so retrieval is meant to find it.
        missed = [
            f"{on.sum():,.0f} of {len(on):,} prompts of {task}"
            for task, on in applied.items()
            if task in ("blocklisted", TIMING) and on.mean() < _NEARLY_ALL
        ]
        if missed:
            yield (
                f"'{name(side)}' may look better than it is. Its copying "
                "was measured with the right passage handed to it every time, but its cost with "
                f"retrieval, which applied it to only {' and '.join(missed)}."
            )


def point_name(model: str, group: str) -> str:
    return f"{model} ({group})" if model else group
