"""The windows of a document are taken while its text is the same."""

from collections.abc import Hashable

from evalray.models.backends import ModelSpec
from evalray.suites.memorization.schema import DOCUMENT
from evalray.suites.memorization.windows import PROBES_PER_RANGE, Shifts
from evalray.suites.reuse import Cells, ReuseRule


class MemorizationRule(ReuseRule):
    def __init__(self, model: ModelSpec, probe_step: int) -> None:
        super().__init__(DOCUMENT.names, model)
        self._windows_a_row = PROBES_PER_RANGE * probe_step

    def row_of(self, sample: Cells) -> Hashable:
        return sample["document"], sample["window"] // self._windows_a_row

    def renewed(self, row: Cells, sample: Cells) -> Cells:
        """Texts that differ only in white space are the same once that is collapsed."""
        shifts = Shifts(row["shift_offsets"], row["shifts"])
        start, end = shifts.source(sample["start_char"]), shifts.source(sample["end_char"] - 1) + 1
        return {**sample, "source_start_char": start, "source_end_char": end}
