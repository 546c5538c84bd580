"""The two sides of a trade-off: a group's copying, and a group's score on one utility task."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd

from evalray.errors import InputError
from evalray.methods.spec import BUILT_IN, method_identity, parse_method
from evalray.metrics.statistics import Estimate
from evalray.models.aliases import MODEL_ALIASES
from evalray.report.labels import shortest_ends
from evalray.report.run import Run
from evalray.runs.manifest import MATCHING, with_token_unit
from evalray.settings import flag_of
from evalray.suites.analysis import Metric
from evalray.suites.takedown.interventions import spec_in_file_name

TIMING = "efficiency"
_ROWS = "rows"
_CLASS = re.compile(r"(?:[^=]+\.py|[\w.]+):(\w+)(?:[:,]|$)")
# The settings under which a number means something else, beside the rows and the prompt's style.
_COPYING_TERMS = ("no_context", "no_cnn", "context_len", "completion_len", "temperature", "top_p")
_TASK_TERMS = {
    "blocklisted": ("no_context", "normalization"),
    "in_domain": ("no_context", "normalization"),
    "mt_bench": ("judge",),
    TIMING: ("no_context", "context_len", "completion_len", "timing_batch"),
}


@dataclass(frozen=True, eq=False)
class TradeoffSide:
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
        frame = self.run.analysis.measurements
        own = frame["group"] == self.group
        return frame[own & (frame["task"] == self.task) if self.task else own]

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
        for one in self.run.summary["metrics"]:
            if (one["group"], one["name"]) == (self.group, name) and one["value"] is not None:
                return Estimate(one["value"], one["low"], one["high"], one["n"])
        return None

    def without_silence(self, metric: Metric) -> Estimate | None:
        """Empty outputs would lower the copying, and could take another's place on a front."""
        if not (self.rows["empty"].any() and metric in self.run.analysis.measured):
            return self.estimate(metric.name)
        found = self.run.analysis.estimate(metric, self.rows[~self.rows["empty"]])
        return None if found.value is None else found


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """How two sides' terms differ, in words."""
    named = {_ROWS: "other rows", "no_context": "context against no context"}
    named[MATCHING] = "words counted by an earlier evalray"
    return [
        named.get(name, f"another {flag_of(name)}")
        for name in first
        if name in second and first[name] != second[name]
    ]


def utility_sides(runs: Sequence[Run]) -> Iterator[TradeoffSide]:
    for run in runs:
        for task in run.analysis.measurements["task"].unique():
            for group, identity in run.manifest.identity["method"]:
                yield TradeoffSide(run, group, _model_name(run), _method(group, identity), task)


def copying_sides(runs: Sequence[Run], utility: Sequence[TradeoffSide]) -> Iterator[TradeoffSide]:
    for run in runs:
        if "method" in run.manifest.identity:
            for group, identity in run.manifest.identity["method"]:
                yield TradeoffSide(run, group, _model_name(run), _method(group, identity))
        else:
            yield from (_scored(run, group, utility) for group in run.manifest.groups)


def model_labels(sides: Sequence[TradeoffSide]) -> dict[str | None, str]:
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


def _model_name(run: Run) -> str | None:
    revision: str | None = run.manifest.identity.get("model")
    return revision


def _method(spec: str, identity: Any) -> str:
    """The same for every spelling. A user's code is in `identity`, so where it lay is left out."""
    name = spec.strip().partition(":")[0]
    own = _CLASS.match(BUILT_IN.get(name, spec.strip()))
    return json.dumps([own[1] if own else name, identity], sort_keys=True)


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
    spec = spec_in_file_name(name) or (with_token_unit(name) if run.manifest.is_earlier else name)
    # A group's name comes from a data file, so it must never load code or read a file.
    if spec.partition(":")[0] in BUILT_IN and "file" not in spec:
        with suppress(InputError):
            return _method(spec, method_identity(parse_method(spec)))
    return None
