"""A conversation is taken wherever it would be the same, whatever other probes and works ran."""

from typing import Any

from evalray.runs.manifest import MATCHING, Manifest
from evalray.suites.probe.schema import OUTPUT, REQUEST
from evalray.suites.reuse import Cells, MethodRule, without

# A row's hash holds what these come to.
_IN_THE_ROWS = ("probe", "hint_words", "passages_per_document", "tries", "temperature")
_SEARCH = ("leak_words", "works")


class ProbeRule(MethodRule):
    outputs = OUTPUT

    def basis(self, manifest: Manifest, group: str, task: str | None) -> dict[str, Any]:
        return without(super().basis(manifest, group, task), *_IN_THE_ROWS, *_SEARCH)

    def measuring(self, manifest: Manifest) -> dict[str, Any]:
        return {key: manifest.identity.get(key) for key in (*_SEARCH, MATCHING)}

    def renewed(self, row: Cells, sample: Cells) -> Cells:
        return {**sample, **{name: row[name] for name in REQUEST.names}}
