"""Variants are taken example by example and, in rule mode, by dimension and degree as well."""

from typing import Any

from evalray.models.backends import ModelSpec
from evalray.runs import Manifest
from evalray.suites.reuse import ReuseRule, without
from evalray.suites.robustness.schema import EXAMPLE


class RobustnessRule(ReuseRule):
    def __init__(self, model: ModelSpec, mode: str) -> None:
        super().__init__(EXAMPLE.names, model)
        # A guided mode remembers answers from one dimension to the next, and counts its queries.
        self.by_group = mode == "rule"

    def basis(self, manifest: Manifest, group: str, task: str | None) -> dict[str, Any]:
        basis = without(super().basis(manifest, group, task), "sample")
        # With nothing left to compute, the model is not checked again.
        basis["no_chance_check"] = manifest.settings.get("no_chance_check")
        if not self.by_group:
            return basis
        name = group.rpartition("@")[0]
        specs = dict(zip(manifest.input["dimensions"], basis["dimension"], strict=False))
        others = {key for key in basis if key.startswith("dimension_")} - {f"dimension_{name}"}
        return without(basis, "degree", *others) | {"dimension": specs.get(name)}
