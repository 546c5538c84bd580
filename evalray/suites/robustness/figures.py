"""A run's summary, by group and metric, for the finding and the charts."""

from typing import Any

from evalray.metrics.statistics import Estimate
from evalray.suites.robustness.analysis import RobustnessAnalysis

_MISSING = Estimate(None, None, None, 0)


class Figures:
    def __init__(self, analysis: RobustnessAnalysis, summary: dict[str, Any]) -> None:
        self.analysis, self.summary = analysis, summary
        self._estimates = {
            (one["group"], one["name"]): Estimate(one["value"], one["low"], one["high"], one["n"])
            for one in summary["metrics"]
        }

    def of(self, group: str, name: str) -> Estimate:
        return self._estimates.get((group, name), _MISSING)

    def most_unchanged(self, dimension: str) -> float | None:
        """The largest share of examples that any degree leaves unchanged."""
        shares = (self.of(group, "unchanged").value for group in self.analysis.groups_of(dimension))
        return max((share for share in shares if share is not None), default=None)

    def weakest_first(self) -> list[str]:
        """The dimensions that have a final score."""
        scores = {name: self.of(name, "average").value for name in self.analysis.dimensions}
        return sorted(
            (name for name in scores if scores[name] is not None),
            key=lambda name: scores[name] or 0,
        )
