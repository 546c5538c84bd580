"""Scores are taken scorer by scorer, and a further scorer gets the same answers and samples."""

from collections.abc import Hashable, Sequence
from typing import Any

from evalray.models.backends import ModelSpec
from evalray.runs import Manifest
from evalray.suites.reuse import Cells, ReuseRule, without

_WRITTEN = ("response", "samples", "counts", "sent_prompt", "thinking", "finish_reason")


class SelfcheckRule(ReuseRule):
    def __init__(
        self, model: ModelSpec | None, generated: Sequence[str], reads_tokens: bool
    ) -> None:
        columns = ["prompt", "label", "document_hash", "row_hash"]
        columns += [] if "response" in generated else ["response", "sentence"]
        columns += [] if "samples" in generated else ["samples"]
        super().__init__(columns, model)
        # Log-probabilities are not saved with the samples.
        self._has_given_tokens = reads_tokens and "response" not in generated
        self.by_group = not (reads_tokens and "response" in generated)
        self.shared = _WRITTEN if generated else ()

    def basis(self, manifest: Manifest, group: str, task: str | None) -> dict[str, Any]:
        basis = without(super().basis(manifest, group, task), "scorer", "samples_per_answer")
        basis |= {key: basis[key].get(group) for key in ("scorers", "thresholds")}
        basis["generated_columns"] = manifest.input["generated"]
        return basis | ({"data": manifest.identity["data"]} if self._has_given_tokens else {})

    def row_of(self, sample: Cells) -> Hashable:
        return str(sample["passage"])
