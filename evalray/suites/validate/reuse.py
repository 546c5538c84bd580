"""Documents are taken benchmark by benchmark and method by method."""

import json
from collections.abc import Mapping
from typing import Any

from evalray.methods import Method
from evalray.methods.apply import apply_method
from evalray.models.backends import ModelSpec
from evalray.models.prompts import Prompter
from evalray.runs import Manifest
from evalray.suites.reuse import Cells, MethodRule, without
from evalray.suites.validate.harness import HarnessRequest
from evalray.suites.validate.schema import ROLLING, ROW, SAMPLE
from evalray.suites.validate.settings import JUDGED


class ValidateRule(MethodRule):
    def __init__(self, model: ModelSpec, methods: Mapping[str, Method], prompter: Prompter) -> None:
        super().__init__([name for name in ROW.names if name in SAMPLE.names], model, methods)
        self._prompter = prompter

    def basis(self, manifest: Manifest, group: str, task: str | None) -> dict[str, Any]:
        basis, settings = super().basis(manifest, group, task), manifest.settings
        unused = [key for key in basis if key.startswith("scoring_of_")]
        unused += [key for key in basis if key.startswith("judge") and task != JUDGED]
        # The code of lm-eval's own tasks is known by its version, whichever of them run.
        has_files = any(name.endswith((".yaml", ".yml")) for name in settings["benchmarks"])
        unused += [] if settings["include_path"] or has_files else ["task_code"]
        own = [basis["benchmarks"].get(task), basis.get(f"scoring_of_{task}")]
        return without(basis, "benchmarks", *unused) | {f"benchmark {task}": own}

    def prompt(self, row: Cells, group: str) -> str | None:
        """It holds the solved examples, which come from other documents."""
        first = json.loads(row["requests"])[0]
        if first["kind"] == ROLLING:
            return None
        request = HarnessRequest(first["kind"], {}, (*first["arguments"],), 0, turns=first["turns"])
        applied = apply_method(self._methods[group], request.message, None, request.own_system)
        return request.prompt_for(applied.message, self._prompter).text
