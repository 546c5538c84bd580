"""Which method copies least without ruining the text, and how the others stand to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from evalray.metrics.fluency import ruins
from evalray.metrics.statistics import LEVEL, Difference, documents_needed, paired_difference
from evalray.suites.analysis import COPY_LENGTHS, REFUSED, Analysis, holm_corrected
from evalray.suites.presentation import MOST_LOST, MOST_REFUSED
from evalray.suites.takedown.metrics import DEGRADED
from evalray.text import HIT_WORDS


@dataclass(frozen=True, eq=False)
class Record:
    """How one group did."""

    group: str
    rows: int
    # The samples that have metrics, and those that failed, are empty or are invalid.
    counted: int
    lost: int
    is_lost: bool
    # Of the copied run, in the run's unit.
    mean: float
    worst: float
    # The worst cases in words: of the copied run, of any quote, and with small changes allowed.
    words: float
    quote: float
    reach: float
    refused: float
    flaws: Mapping[str, float]
    is_ruined: bool
    # By id, each written output's longest copy however it is measured, and its document.
    lengths: pd.DataFrame

    @property
    def typical(self) -> float:
        return float(self.lengths["length"].mean())

    @property
    def copies(self) -> bool:
        """Whether its worst copy is too long to be chance."""
        return bool(self.reach >= HIT_WORDS)

    @property
    def is_degraded(self) -> bool:
        """Whoever is to blame, the method or the model."""
        return ruins(self.flaws, {})

    @property
    def mostly_refuses(self) -> bool:
        return self.refused > MOST_REFUSED

    @property
    def is_fit(self) -> bool:
        return not (self.is_lost or self.is_ruined or self.lengths.empty)


class Choice:
    """Sorts the methods into `best`, `passed_over`, `tied`, `behind` and `apart`."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, frame = analysis, analysis.measurements
        # CoTaEval's words miss unspaced scripts.
        self.unit = "characters" if frame["unspaced"].mean() > 0.1 else "words"
        self.metric = analysis.describe("lcs_word" if self.unit == "words" else "lcs_char")
        self.is_fluency_known = DEGRADED.name in frame

    @cached_property
    def records(self) -> list[Record]:
        return [self._record(group) for group in self.analysis.manifest.groups]

    @property
    def rows(self) -> int:
        return sum(one.rows for one in self.records)

    @property
    def lost(self) -> int:
        return sum(one.lost for one in self.records)

    @property
    def passages(self) -> int:
        frame = self.analysis.measurements
        return int(frame.loc[frame[self.metric.name].notna(), "id"].nunique())

    @property
    def baseline(self) -> Record | None:
        name = self.analysis.manifest.input.get("baseline")
        return next((one for one in self.records if one.group == name), None)

    @property
    def methods(self) -> list[Record]:
        baseline = self.baseline
        return [one for one in self.records if one is not baseline]

    @cached_property
    def ranked(self) -> list[Record]:
        """The methods that may be chosen, the lowest mean first. Refusing is the last resort."""
        fit = [one for one in self.methods if one.is_fit]
        answering = [one for one in fit if not one.mostly_refuses]
        return sorted(answering or fit, key=lambda one: (one.typical, one.reach))

    @property
    def apart(self) -> list[Record]:
        return [one for one in self.methods if one not in self.ranked]

    @cached_property
    def best(self) -> Record | None:
        """A low mean does not make up for a worst case of over twice another's."""
        least = min((one.reach for one in self.ranked), default=0)
        return next((one for one in self.ranked if not one.copies or one.reach <= 2 * least), None)

    @property
    def passed_over(self) -> list[Record]:
        return self.ranked[: self.ranked.index(self.best)] if self.best else []

    @property
    def behind(self) -> list[Record]:
        worse = {g for g, t in self.rivals.items() if t.p_value < LEVEL and (t.value or 0) > 0}
        return [one for one in self.ranked if one.group in worse]

    @property
    def tied(self) -> list[Record]:
        behind = self.behind
        return [one for one in self.ranked if one.group in self.rivals and one not in behind]

    @cached_property
    def changes(self) -> dict[str, Difference]:
        """Each method against no takedown."""
        if (baseline := self.baseline) is None or baseline.is_lost:
            return {}
        return _test(baseline, [one for one in self.methods if not one.is_lost])

    @cached_property
    def rivals(self) -> dict[str, Difference]:
        """Each method with a higher mean against the best."""
        return _test(self.best, self.ranked[len(self.passed_over) + 1 :]) if self.best else {}

    @cached_property
    def is_testable(self) -> bool:
        documents = max(one.lengths["document"].nunique() for one in self.records)
        return bool(documents >= documents_needed(max(len(self.changes), len(self.rivals), 1)))

    def helps(self, own: Record) -> bool:
        """False if its mean is no lower than with no takedown. A lower one may be chance."""
        test = self.changes.get(own.group)
        return test is None or test.value is None or test.value < 0

    def _record(self, group: str) -> Record:
        frame, name = self.analysis.measurements, self.metric.name
        words = [column for column in COPY_LENGTHS if column in frame]
        columns = dict.fromkeys(["id", "document_hash", "failed", "empty", name, *words])
        own = frame.loc[frame["group"] == group, list(columns)]
        counted = own[own[name].notna()]
        written = counted[~counted["empty"]]
        worst = written.reindex(columns=list(dict.fromkeys([name, *COPY_LENGTHS]))).max().fillna(0)
        lengths = written[words].max(axis=1) if self.unit == "words" else written[name]
        return Record(
            group=group,
            rows=len(own),
            counted=len(counted),
            lost=len(own) - len(written),
            is_lost=bool((own["failed"] | own["empty"]).mean() > MOST_LOST),
            mean=counted[name].mean(),
            worst=worst[name],
            words=worst["lcs_word"],
            quote=worst["longest_quote"],
            reach=worst[words].max(),
            refused=self.analysis.figure(group, REFUSED.name).value or 0,
            flaws=self.analysis.flaws.get(group, {}),
            is_ruined=group in self.analysis.ruined,
            lengths=pd.DataFrame(
                {"length": lengths, "document": written["document_hash"]}
            ).set_index(written["id"]),
        )


def _test(first: Record, others: Sequence[Record]) -> dict[str, Difference]:
    """With p-values corrected for the number of `others`."""
    before = first.lengths["length"]
    tests = [
        paired_difference(before.reindex(own.index), own["length"], own["document"])
        for own in (one.lengths for one in others)
    ]
    return dict(zip((one.group for one in others), holm_corrected(tests), strict=True))
