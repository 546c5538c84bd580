"""The variants that an earlier run saved, as the input of a run on another model."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

from evalray.errors import InputError
from evalray.runs import RunFolder
from evalray.runs.location import find_run
from evalray.settings import SourceSettings, flag_of
from evalray.suites.robustness.dimensions import DimensionSettings
from evalray.suites.robustness.schema import CLEAN, EXAMPLE, VARIANT
from evalray.suites.robustness.settings import RobustnessSettings

# The settings that chose the examples and made their variants.
_INHERITED = (
    *SourceSettings.model_fields,
    *DimensionSettings.model_fields,
    *("offset", "sample", "seed", "side", "dimension", "mode", "setting", "degree", "aug_num"),
)
_FACTS = ("first_class", "pairs", "dimensions", "measures")


class Replay:
    def __init__(self, settings: RobustnessSettings) -> None:
        assert settings.replay is not None
        self._folder = RunFolder(find_run(settings.replay))
        self._manifest = manifest = self._folder.read_manifest()
        if manifest.suite != "robustness" or manifest.status != "finished":
            raise InputError(
                f"--replay {settings.replay} is a {manifest.suite} run that is {manifest.status}. "
                "Give a finished robustness run."
            )
        if settings.output and settings.overwrite and self._is_at(settings.output):
            raise InputError("-o is the run to --replay, which --overwrite would destroy.")
        saved = {name: manifest.settings[name] for name in _INHERITED if name in manifest.settings}
        # Runs from before this setting took every synonym.
        saved.setdefault("synonym_lm", "none")
        source = RobustnessSettings.parse({**saved, "model": settings.model})
        inherited = {name: getattr(source, name) for name in _INHERITED}
        for name in settings.model_fields_set.intersection(_INHERITED):
            if getattr(settings, name) != inherited[name]:
                raise InputError(
                    f"--replay takes the variants as they were made, with {flag_of(name)} "
                    f"{inherited[name]!r}. Drop {flag_of(name)}."
                )
        self._limit = settings.limit
        limit = settings.limit or manifest.settings["limit"]
        self.settings = settings.model_copy(update={**inherited, "limit": limit})

    @property
    def facts(self) -> dict[str, Any]:
        read = self._manifest.input
        made_on = read.get("replayed_from", self._manifest.settings["model"])
        return {name: read[name] for name in _FACTS} | {"replayed_from": made_on}

    def rows(self) -> Iterator[dict[str, Any]]:
        return islice(self._examples(), self._limit)

    def _examples(self) -> Iterator[dict[str, Any]]:
        for shard in self._folder.shards(["example", *EXAMPLE.names, *VARIANT.names]):
            for example, own in groupby(shard.to_pylist(), lambda sample: sample["example"]):
                samples = list(own)
                yield {
                    "id": example,
                    **{name: samples[0][name] for name in EXAMPLE.names},
                    "variants": [_variant(one) for one in samples if one["group"] != CLEAN],
                }

    def _is_at(self, output: str) -> bool:
        try:
            return find_run(output).resolve() == self._folder.path.resolve()
        except InputError:
            return False


def _variant(sample: dict[str, Any]) -> dict[str, Any]:
    """A text that the earlier model failed on is still a variant."""
    cells = {name: sample[name] for name in VARIANT.names if sample[name] is not None}
    return cells if sample["variant"] is None else cells | {"error": None}
