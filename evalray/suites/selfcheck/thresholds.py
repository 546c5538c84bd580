"""The scores above which sentences are flagged: typed, or fitted by an earlier run."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass

from evalray.errors import InputError
from evalray.runs import RunFolder
from evalray.runs.location import find_run
from evalray.suites.selfcheck.scorers import Scorer, kind_of
from evalray.suites.selfcheck.settings import ScorerSettings
from evalray.suites.selfcheck.verdicts import depends_on_samples

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Threshold:
    value: float
    # The number of samples that it was fitted with, for a score that depends on that number.
    samples: int | None = None
    # The digest of the data that it was fitted on.
    data: str | None = None

    def holds_for(self, samples: int) -> bool:
        return self.samples in (None, samples)


def find_thresholds(
    settings: ScorerSettings, scorers: Mapping[str, Scorer]
) -> dict[str, Threshold]:
    """By group, for scorers that are past `find`. A typed threshold wins."""
    typed: dict[str, Threshold] = {}
    for text in settings.threshold:
        group, value = _parse(text, scorers)
        if group in typed:
            raise InputError(f"--threshold is given twice for {group}. Keep one.")
        typed[group] = Threshold(value)
    if not settings.threshold_from:
        return typed
    found = _fitted(settings.threshold_from, scorers) | typed
    for group in scorers.keys() - found.keys():
        logger.warning("--threshold-from has none for %s, whose sentences are not flagged.", group)
    return found


def _parse(text: str, scorers: Mapping[str, Scorer]) -> tuple[str, float]:
    name, _, number = (part.strip() for part in text.rpartition("="))
    try:
        value = float(number)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(
            f"--threshold {text}: give a number, as in 0.5 or nli=0.5. "
            "The thresholds of a run come with --threshold-from RUN."
        )
    named = [group for group in scorers if name in ("", kind_of(group))]
    if name not in scorers and len(named) != 1:
        raise InputError(
            f"--threshold {text} must name one scorer, since each has a scale of its own. "
            f"Write SCORER={number}, with one of: {'; '.join(scorers)}."
        )
    group = name if name in scorers else named[0]
    low, high = scorers[group].range
    if value < low or (high is not None and value >= high):
        scale = f"{low:g} up" if high is None else f"{low:g} to {high:g}"
        raise InputError(f"--threshold {text} is off the scale of {group}, from {scale}.")
    return group, value


def _fitted(run: str, scorers: Mapping[str, Scorer]) -> dict[str, Threshold]:
    folder = RunFolder(find_run(run))
    try:
        manifest = folder.read_manifest()
        is_ready = manifest.suite == "selfcheck" and manifest.status == "finished"
        fits = folder.read_summary()["thresholds"] if is_ready else []
    except InputError as error:
        raise InputError(f"--threshold-from: {error}") from None
    if not fits:
        raise InputError(
            f"--threshold-from {run} has no thresholds. They are fitted by a finished selfcheck "
            "run on several answers whose sentences have labels of both kinds."
        )
    found = {}
    for group, scorer in scorers.items():
        is_bound = depends_on_samples(scorer.identity())
        for fit in fits:
            if manifest.identity["scorers"][fit["group"]] == scorer.identity():
                samples = manifest.identity["samples_per_answer"] if is_bound else None
                found[group] = Threshold(fit["value"], samples, manifest.identity["data"])
    if not found:
        raise InputError(
            f"--threshold-from {run} was fitted for {'; '.join(fit['group'] for fit in fits)}. "
            "A threshold holds only for the same scorer, settings and model, so give that --scorer."
        )
    return found
