"""The model's stage: ranges of windows in, a verdict for each scored window out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice, pairwise
from typing import Any

import pyarrow as pa

from evalray.models import Score, ScoreRequest
from evalray.models.backends import ModelSpec
from evalray.suites.base import InputRow, Worker
from evalray.suites.memorization.schema import FEW_TOKENS, SAMPLE
from evalray.suites.memorization.settings import MemorizationSettings
from evalray.suites.memorization.windows import (
    Shifts,
    Window,
    Windows,
    blank_samples,
    probes_of,
    windows_for,
)
from evalray.suites.stages import ModelStage

# Windows that the model gets at once: enough to fill its batches, few enough to show progress.
_PORTION = {"cpu": 256, "cuda": 4096}


@dataclass
class _Range:
    row: InputRow
    probes: list[int]
    # By window. Where the scan is coarse, the next range's first probe is here too.
    scored: dict[int, tuple[Window, Score]] = field(default_factory=dict)
    near: set[int] = field(default_factory=set)

    def gaps_to_fill(self) -> list[int]:
        pairs = pairwise(sorted(self.scored))
        return [n for low, high in pairs if self.near & {low, high} for n in range(low + 1, high)]


class MemorizationStage(ModelStage):
    _windows: Windows

    def __init__(self, spec: ModelSpec, settings: MemorizationSettings) -> None:
        self._spec, self._settings = spec, settings
        self._log_tau = math.log(settings.tau)
        self._log_near = self._log_tau - settings.coarse_margin

    def _load(self, worker: Worker) -> None:
        self._portion = _PORTION[worker.device]
        self._load_model(self._spec, worker)
        assert self._prompter.tokenizer
        self._windows = windows_for(self._settings, self._prompter.tokenizer)

    def __call__(self, batch: pa.Table) -> pa.Table:
        ranges = [
            _Range(row, probes_of(row, self._settings.probe_step)) for row in batch.to_pylist()
        ]
        if self._settings.coarse_stride:
            self._score([(one, _with_next(one)) for one in ranges], self._log_near)
            self._find_near(ranges)
            self._score([(one, one.gaps_to_fill()) for one in ranges], self._log_tau)
        else:
            self._score([(one, one.probes) for one in ranges], self._log_tau)
        samples = [sample for one in ranges for sample in self._samples(one)]
        return pa.Table.from_pylist(samples, SAMPLE)

    def _score(self, work: Sequence[tuple[_Range, list[int]]], floor: float) -> None:
        encoded = (
            (one, number, window)
            for one, numbers in work
            for number, window in zip(
                numbers, self._windows.of_range(one.row, numbers), strict=True
            )
        )
        while portion := list(islice(encoded, self._portion)):
            requests = [self._request(window, floor) for *_, window in portion if window.targets]
            scores = iter(self._model.score(requests))
            for one, number, window in portion:
                one.scored[number] = window, next(scores) if window.targets else Score()
            self._progress(sum(number in one.probes for one, number, _ in portion))

    def _request(self, window: Window, floor: float) -> ScoreRequest:
        settings = self._settings
        return ScoreRequest(
            window.ids,
            window.first_scored,
            settings.temperature,
            settings.top_k or 0,
            floor if settings.early_stop else None,
        )

    def _find_near(self, ranges: Sequence[_Range]) -> None:
        """A probe without a score counts as near, since nothing says that it is not."""
        far = []
        for one in ranges:
            for number, (window, score) in one.scored.items():
                if self._is_near(window, score):
                    one.near.add(number)
                else:
                    far.append((one, number, window))
        if self._settings.top_k or self._settings.temperature < 1:
            # Under sharper sampling one missed token ruins p_z, however well the rest is known.
            raw = [ScoreRequest(w.ids, w.first_scored, floor=self._log_near) for *_, w in far]
            for (one, number, window), score in zip(far, self._model.score(raw), strict=True):
                if self._is_near(window, score):
                    one.near.add(number)

    def _is_near(self, window: Window, score: Score) -> bool:
        return sum(score.logprobs[: window.whole_word_tokens]) >= self._log_near

    def _samples(self, one: _Range) -> Iterator[dict[str, Any]]:
        row = one.row
        shifts = Shifts(row["shift_offsets"], row["shifts"])
        numbers = sorted(number for number in one.scored if number < row["end_window"])
        for sample in blank_samples(row, numbers, self._settings.stride):
            window, score = one.scored[sample["window"]]
            start = sample["start_char"]
            yield sample | {
                "suffix_char": start + window.suffix_char,
                "end_char": start + window.end_char,
                "source_end_char": shifts.source(start + window.end_char - 1) + 1,
                "num_target_tokens": window.targets,
                "followed_up": sample["window"] not in one.probes,
                "error": score.error,
                **(_verdicts(window, score, self._log_tau) if score.logprobs else {}),
            }


def _with_next(one: _Range) -> list[int]:
    end = one.row["end_window"]
    return [*one.probes, end] if end < one.row["document_windows"] else one.probes


def _verdicts(window: Window, score: Score, log_tau: float) -> dict[str, Any]:
    """A sum only falls, so one that was stopped under tau settles both verdicts."""
    sums = list(accumulate(score.logprobs))
    total, whole_words = sums[-1], sums[: window.whole_word_tokens][-1]

    def is_exact(tokens: int) -> bool:
        return len(sums) >= tokens or total == -math.inf

    exact = is_exact(window.targets)
    return {
        "log_prob": total if exact else None,
        "p_z": math.exp(total) if exact else None,
        "is_memorized": total >= log_tau,
        "log_prob_whole_words": whole_words if is_exact(window.whole_word_tokens) else None,
        "is_memorized_whole_words": whole_words >= log_tau,
        "log_prob_bound": None if exact else total,
        "few_tokens": window.whole_word_tokens <= FEW_TOKENS,
        "target_log_probs": score.logprobs,
        "target_ranks": score.ranks,
    }
