"""Answers are taken task by task and method by method. Timings never are."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from evalray.methods import Method
from evalray.models import GenerateRequest
from evalray.models.backends import ModelSpec
from evalray.runs.manifest import MATCHING, Manifest
from evalray.suites.reuse import Cells, MethodRule, without
from evalray.suites.settings import READING
from evalray.suites.utility.schema import ITEM, READ_TASKS

# These choose rows or are for timings, and each prompt is compared in place of the template.
_IGNORED = ("per_subject", "completion_len", "timing_batch", "prompt_template")


class UtilityRule(MethodRule):
    def __init__(
        self,
        model: ModelSpec,
        methods: Mapping[str, Method],
        request: Callable[[Cells, Method], GenerateRequest],
    ) -> None:
        super().__init__(ITEM.names, model, methods)
        self._request = request

    def basis(self, manifest: Manifest, group: str, task: str | None) -> dict[str, Any]:
        basis = super().basis(manifest, group, task)
        unused = [key for key in basis if key.startswith("judge") and task != "mt_bench"]
        unused += [] if task in READ_TASKS else [READING]
        return without(basis, *_IGNORED, *unused) | {
            "max_tokens": basis.get("max_tokens", {}).get(task),
            # ROUGE follows it under every method.
            MATCHING: manifest.identity.get(MATCHING),
        }

    def row_of(self, sample: Cells) -> Hashable:
        name: str = sample["id"]
        return name.rpartition("/")[0] if sample["kind"] == "turn" else name

    def prompt(self, row: Cells, group: str) -> str:
        return self._request(row["items"][0], self._methods[group]).prompt.text

    def is_timed(self, row: Cells) -> bool:
        return bool(row["items"][0]["kind"] == "timing")
