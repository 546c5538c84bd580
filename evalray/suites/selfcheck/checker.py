"""The scorers and their thresholds, as a run's workers and a server's replicas use them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from evalray.models.backends import ModelSpec
from evalray.models.settings import Device, ModelSettings
from evalray.suites.selfcheck.scorers import (
    Access,
    Compute,
    ModelCache,
    Passage,
    Scorer,
    Scores,
    require_spacy,
)
from evalray.suites.selfcheck.settings import ScorerSettings
from evalray.suites.selfcheck.thresholds import Threshold, find_thresholds
from evalray.suites.selfcheck.verdicts import lacks_verdict
from evalray.suites.stages import leave_room


@dataclass(frozen=True)
class Checker:
    """Small, and sent to every worker."""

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
        return cls(found, find_thresholds(settings, found), share)

    def leave_room(self, spec: ModelSpec, device: Device) -> ModelSpec:
        """The model with what the scorers leave of --gpu-mem."""
        return leave_room(spec, device, {"--scorer-gpu-mem": self.gpu_mem})

    def load(self, device: Device, threads: int, loaded: ExitStack) -> dict[str, Compute]:
        shelf = ModelCache(device if self.gpu_mem else "cpu", threads)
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
