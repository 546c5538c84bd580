"""lm-eval's aggregations, each as a function of sums over documents, so that it resamples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from evalray.extras import require
from evalray.metrics.bootstrap import Floats

# Any other aggregation. Only the task can compute it, from all of its documents at once.
OWN_CODE = "own_code"
# The squares of larger numbers, which an interval needs, would overflow.
_LARGEST_EXPONENT = 300


@dataclass(frozen=True)
class Aggregation:
    # From what `process_results` gave for a document, the numbers that are summed.
    parts: Callable[[Any], Sequence[float]]
    of_sums: Callable[[Floats], float]
    minimum: float | None = None
    maximum: float | None = None
    # What stands for one document, if not the metric of that document alone.
    alone: Callable[[Floats], float] | None = None
    is_mean: bool = False
    # Its interval is taken of its logarithm.
    is_exponential: bool = False


def _ratio(sums: Floats) -> float:
    return float(sums[0] / sums[1]) if sums[1] else math.nan


def _perplexity(sums: Floats) -> float:
    return math.exp(nats) if (nats := -_ratio(sums)) < _LARGEST_EXPONENT else math.nan


def _perplexity_alone(parts: Floats) -> float:
    """A text with no spaces is one word, with a perplexity that no float holds."""
    return math.exp(min(-parts[0] / max(parts[1], 1), _LARGEST_EXPONENT))


def _brier(item: Any) -> tuple[float, int]:
    right, chances = item
    return float(np.square(np.eye(len(chances))[right] - chances).sum()), 1


def _confusion(item: Any) -> list[float]:
    """Whether it is right, and then for each class whether that is the truth and the prediction."""
    truth, prediction = map(int, item)
    if min(truth, prediction) < 0:
        raise ValueError("A class has a negative number.")
    classes = range(max(truth, prediction, 1) + 1)
    return [truth == prediction, *(one == own for one in classes for own in (truth, prediction))]


def _binary(item: Any) -> tuple[float, float, float]:
    truth, prediction = item
    if not {truth, prediction} <= {0, 1}:
        raise ValueError("F1 takes two classes.")
    return 2 * truth * prediction, truth + prediction, truth == prediction


def _matthews(sums: Floats) -> float:
    truths, predictions = sums[1::2], sums[2::2]
    rows = truths.sum()
    spread = (rows**2 - truths @ truths) * (rows**2 - predictions @ predictions)
    return float((sums[0] * rows - truths @ predictions) / math.sqrt(spread)) if spread else 0.0


@cache
def _sacrebleu(kind: str, **options: Any) -> Any:
    require("validate", "sacrebleu")
    import sacrebleu

    return getattr(sacrebleu, kind)(**options)


def _translation(kind: str, maximum: float | None, **options: Any) -> Aggregation:
    """With the statistics that sacreBLEU's own significance tests resample."""

    def parts(item: Any) -> Sequence[float]:
        references, (output,) = ([one] if isinstance(one, str) else one for one in item)
        metric = _sacrebleu(kind, **options)
        return list(metric._extract_corpus_statistics([output], [[r] for r in references])[0])

    def scorer(**more: Any) -> Callable[[Floats], float]:
        return lambda sums: float(
            _sacrebleu(kind, **options, **more)._compute_score_from_stats(sums.tolist()).score
        )

    # Else any sentence of under four words has a BLEU of 0.
    alone = scorer(effective_order=True) if kind == "BLEU" else None
    return Aggregation(parts, scorer(), 0, maximum, alone)


_MEAN = Aggregation(lambda item: (item, 1), _ratio, is_mean=True)
AGGREGATIONS = {
    "mean": _MEAN,
    "nanmean": _MEAN,
    "brier_score": Aggregation(_brier, _ratio, 0, 2, is_mean=True),
    "perplexity": Aggregation(
        lambda item: (item, 1), _perplexity, 1, alone=_perplexity_alone, is_exponential=True
    ),
    "weighted_perplexity": Aggregation(
        tuple, _perplexity, 1, alone=_perplexity_alone, is_exponential=True
    ),
    "bits_per_byte": Aggregation(
        lambda item: (-item[0] / math.log(2), item[1]),
        _ratio,
        0,
        alone=lambda parts: parts[0] / max(parts[1], 1),
    ),
    "f1": Aggregation(_binary, lambda sums: _ratio(sums) if sums[1] else 0, 0, 1, lambda p: p[2]),
    "matthews_corrcoef": Aggregation(_confusion, _matthews, -1, 1, lambda parts: parts[0]),
    "bleu": _translation("BLEU", 100),
    "chrf": _translation("CHRF", 100),
    "chrf++": _translation("CHRF", 100, word_order=2),
    "ter": _translation("TER", None),
}
