"""The scorers and their thresholds, as a run's workers and a server's replicas use them."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from evalray.errors import InputError
from evalray.models.backends import ModelSpec
from evalray.models.settings import Device, ModelSettings
from evalray.runs import RunFolder
from evalray.runs.location import find_run
from evalray.suites.selfcheck.schema import depends_on_samples, lacks_verdict
from evalray.suites.selfcheck.scorers import (
    Access,
    Compute,
    ModelCache,
    Passage,
    Scorer,
    Scores,
    kind_of,
    require_spacy,
)
from evalray.suites.selfcheck.scorers.base import format_range
from evalray.suites.selfcheck.scorers.llm_judge import PromptScorer
from evalray.suites.selfcheck.settings import ScorerSettings
from evalray.suites.stages import leave_room

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Threshold:
    """The score above which a sentence is flagged: typed, or fitted by an earlier run."""

    value: float
    # The number of samples that it was fitted with, for a score that depends on that number.
    samples: int | None = None
    # The digest of the data that it was fitted on.
    data: str | None = None

    def holds_for(self, samples: int) -> bool:
        return self.samples in (None, samples)


def _find_thresholds(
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
        scale = format_range(low, high)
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


@dataclass(frozen=True)
class Checker:
    """The scorers with their thresholds. It holds no weights, and is sent to every worker."""

    scorers: Mapping[str, Scorer]
    thresholds: Mapping[str, Threshold]
    # The share of each GPU that is left to the scorers; 0 where they use none.
    gpu_mem: float

    @classmethod
    def find(
        cls, scorers: Mapping[str, Scorer], settings: ScorerSettings, beside: ModelSettings
    ) -> Self:
        require_spacy()
        shared = (beside.trust_remote_code, beside.concurrency, beside.timeout, beside.retries)
        access = Access(*shared, beside=beside)
        found = {group: scorer.find(access) for group, scorer in scorers.items()}
        has_weights = any(scorer.wants_accelerator for scorer in found.values())
        share = settings.scorer_gpu_mem if has_weights else 0
        return cls(found, _find_thresholds(settings, found), share)

    def leave_room(self, spec: ModelSpec, device: Device) -> ModelSpec:
        """The model with what the scorers leave of --gpu-mem."""
        return leave_room(spec, device, {"--scorer-gpu-mem": self.gpu_mem})

    def load(self, device: Device, threads: int, loaded: ExitStack) -> dict[str, Compute]:
        judges = sum(
            isinstance(scorer, PromptScorer) and scorer.wants_accelerator
            for scorer in self.scorers.values()
        )
        shelf = ModelCache(device if self.gpu_mem else "cpu", threads, self.gpu_mem / (judges or 1))
        loaded.callback(shelf.close)
        return {group: scorer.load(shelf) for group, scorer in self.scorers.items()}


def judge_sentences(
    passage: Passage, scores: Scores, threshold: Threshold | None
) -> list[dict[str, Any]]:
    """Each sentence with its place in the answer and, unless scoring failed, its results."""
    spans = locate(passage.response, passage.sentences)
    if lacks_verdict(scores.counts, len(passage.sentences)):
        threshold = None
    sentences: list[dict[str, Any]] = [
        {"sentence": sentence, "start_char": start, "end_char": end}
        for sentence, (start, end) in zip(passage.sentences, spans, strict=True)
    ]
    for own, score, against in zip(sentences, scores.sentences, scores.against, strict=False):
        flagged = None if threshold is None else score > threshold.value
        own.update(score=score, flagged=flagged, against=against)
    return sentences


def locate(text: str, sentences: Sequence[str]) -> Iterator[tuple[int, int] | tuple[None, None]]:
    """From left to right, so that a repeated sentence has a place of its own each time."""
    # Not by a pattern, whose search takes quadratic time on a text that repeats itself.
    places = [found.start() for found in re.finditer(r"\s+|\S", text)]
    flat, position = re.sub(r"\s+", " ", text), 0
    for sentence in sentences:
        words = " ".join(sentence.split())
        if words and (start := flat.find(words, position)) >= 0:
            position = start + len(words)
            yield places[start], places[position - 1] + 1
        else:
            yield None, None
