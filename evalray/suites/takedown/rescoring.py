"""`evalray score RUN`: a run's own outputs, to be measured again."""

from collections.abc import Iterator
from typing import Any

from evalray.errors import InputError
from evalray.runs import RunFolder
from evalray.runs.location import find_run, resolve_output
from evalray.settings import flag_of
from evalray.suites.base import InputRow
from evalray.suites.protected import PINS
from evalray.suites.takedown.schema import OUTPUT
from evalray.suites.takedown.settings import ScoreSettings


class EarlierRun:
    def __init__(self, settings: ScoreSettings) -> None:
        self._settings, self._folder = settings, RunFolder(find_run(settings.data))
        self.manifest, path = self._folder.read_manifest(), self._folder.path
        if self.manifest.suite not in ("takedown", "score"):
            raise InputError(
                f"'{path}' is a {self.manifest.suite} run, whose outputs have no truth to be "
                "measured against. Give a takedown or score run."
            )
        if self.manifest.status != "finished":
            raise InputError(
                f"The run in '{path}' is unfinished. Run its command again first; one that an "
                "earlier evalray began needs --overwrite."
            )
        if settings.output and resolve_output(settings.output).resolve() == path.resolve():
            raise InputError(f"-o {settings.output} is the run to be scored. Give a new folder.")

    def samples(self) -> Iterator[InputRow]:
        """--offset and --limit count within each group."""
        first, limit = self._settings.offset, self._settings.limit
        seen = dict.fromkeys(self.manifest.groups, -1)
        for shard in self._folder.shards(OUTPUT.names):
            for sample in shard.to_pylist():
                position = seen[sample["group"]] = seen[sample["group"]] + 1
                if first <= position and (limit is None or position < first + limit):
                    yield sample

    @property
    def record(self) -> dict[str, Any]:
        """What the run counted and decided, and where these outputs come from."""
        manifest = self.manifest
        kept = {key: one for key, one in manifest.input.items() if key not in (PINS, "warnings")}
        origin = manifest.model_dump(include={"fingerprint", "settings", "runtime", "versions"})
        return {"scored_run": {"path": str(self._folder.path), **origin}, **kept}

    def other_ways(self, encoder_revision: str) -> list[str]:
        """Notes on where this measuring differs from the run's own."""
        now = {"metrics_mode": self._settings.metrics_mode, "encoder": encoder_revision}
        return [
            f"The run was measured with {flag_of(name)} {self.manifest.settings[name]}, and is now "
            f"measured with {getattr(self._settings, name)}."
            for name, value in now.items()
            if self.manifest.identity[name] != value
        ]
