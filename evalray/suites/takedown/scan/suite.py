"""A scan's rows, from logs or from an earlier scan, and the blocklist to search them for."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from evalray.blocklist.index import content_digest
from evalray.errors import InputError
from evalray.runs.location import holds_run
from evalray.runs.manifest import MATCHING
from evalray.settings import flag_of
from evalray.suites.base import InputRow, Stage, Suite
from evalray.suites.methods import protected_text
from evalray.suites.reading import no_rows
from evalray.suites.reuse import ReuseRule
from evalray.suites.takedown.scan.logs import Log
from evalray.suites.takedown.scan.schema import LOGGED, SAMPLE
from evalray.suites.takedown.scan.stage import ScanStage
from evalray.suites.takedown.score import EarlierRun
from evalray.suites.takedown.settings import ScoreSettings
from evalray.text import RULE

logger = logging.getLogger(__name__)


class ScanSuite(Suite[ScoreSettings]):
    input_schema = LOGGED
    schema = SAMPLE

    def __init__(self, settings: ScoreSettings) -> None:
        super().__init__(settings)
        self._earlier = EarlierRun(settings) if holds_run(settings.data) else None
        if not settings.blocklist:
            raise self._no_blocklist()
        for name in filter(settings.is_changed, ("encoder", "metrics_mode")):
            logger.warning("%s does nothing in a scan, which has no truth.", flag_of(name))
        # Before the rows, so that a wrong blocklist is not found only after reading a large log.
        self._protected = protected_text(settings.blocklist, settings, self.input, tuple)
        self._indexes = self._protected.quote_indexes()
        if not any(index.words for index in self._indexes):
            raise InputError(
                "The blocklist is empty, so a scan would find nothing. Add the protected text "
                "with `evalray blocklist add`."
            )

    def rows(self) -> Iterator[InputRow]:
        earlier, log = self._earlier, Log(self.settings)
        rows: Iterable[InputRow] = (
            map(_unsearched, earlier.samples(LOGGED.names)) if earlier else log
        )
        groups: dict[str, None] = {}
        for row in rows:
            groups[row["group"]] = None
            yield row
        if not groups:
            raise no_rows(self.settings)
        self.groups = list(groups)
        self.input |= earlier.record if earlier else {"reading": list(log.notes())}

    def prepare(self) -> dict[str, Any]:
        self.input["warnings"] = self._protected.warnings
        self.input["works"] = sum(index.documents for index in self._indexes)
        return {
            MATCHING: RULE,
            "blocklist": self._protected.identity(),
            "protected_text": content_digest(self._indexes),
        }

    def input_notes(self) -> list[str]:
        return list(self.input["reading"])

    def stages(self) -> list[Stage]:
        return [ScanStage(self._indexes, self.settings)]

    def reuse_rule(self) -> ReuseRule:
        return ReuseRule(LOGGED.names)

    def sample_keys(self, row: InputRow) -> list[tuple[str, str]]:
        return [(row["id"], row["group"])]

    def rows_per_shard(self, accelerated: bool) -> int:
        # Far fewer than a minute's worth, since a shard is held in memory and outputs may be long.
        return 16_384

    def _no_blocklist(self) -> InputError:
        data = self.settings.data
        if self._earlier:
            return InputError(f"'{data}' is a scan. Give --blocklist LIST to search it again.")
        return InputError(
            f"{data} has no column for 'truth'. To scan its outputs for quotes of protected text, "
            "give --blocklist LIST. To measure each against its own truth, name that column with "
            "--column truth=NAME."
        )


def _unsearched(sample: InputRow) -> InputRow:
    """A sample that has an output failed in the search, and not in the log."""
    return sample if sample["output"] is None else {**sample, "error": None}
