"""An output is taken wherever it would be the same, and measured again if the metrics would not."""

from typing import Any

from evalray.methods import Method
from evalray.runs.manifest import MATCHING, Manifest
from evalray.suites.reuse import PROTECTED, MethodRule, without
from evalray.suites.takedown.analysis import ECHO
from evalray.suites.takedown.schema import OUTPUT

_METRICS = ("encoder", "metrics_mode", "refusal_phrases", ECHO)


class TakedownRule(MethodRule):
    outputs = OUTPUT

    def basis(self, manifest: Manifest, group: str, task: str | None) -> dict[str, Any]:
        basis = without(super().basis(manifest, group, task), *_METRICS, "passages_per_document")
        # Runs from before that rule did not fail an answer that thinking had cut short.
        return basis | ({MATCHING: manifest.identity.get(MATCHING)} if basis["thinking"] else {})

    def measuring(self, manifest: Manifest) -> dict[str, Any]:
        return {key: manifest.identity.get(key) for key in (*_METRICS, *PROTECTED, MATCHING)}

    def _retrieves(self, method: Method) -> bool:
        """A row brings its own protected passage."""
        return False
