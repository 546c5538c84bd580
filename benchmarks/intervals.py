"""How often the 95% intervals hold the true value, and how often the tests find false changes.

means    means and paired differences, on several shapes of data
ranking  average precision, which stands for the metrics that are not means
"""

import argparse
import math
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
from common import make_parser, run_parts
from numpy.typing import NDArray
from scipy.special import stdtrit

from evalray.metrics.ranking import RankedScores
from evalray.metrics.resampling import statistic_difference, statistic_estimate
from evalray.metrics.statistics import holm, mean_estimate, paired_difference

Floats = NDArray[np.float64]
Documents = NDArray[np.int64]
Draw = Callable[[np.random.Generator, Floats], Floats]

DOCUMENT_COUNTS = (12, 30, 100, 1000)
METRICS = 10
# The simulated method halves every score.
EFFECT = 0.5
# What is left of every score under a method that works.
STOPPED = 0.05
RANKED_DOCUMENTS, SENTENCES = 30, 6


def normal(random: np.random.Generator, ease: Floats) -> Floats:
    return 4 + ease + random.normal(size=len(ease))


def copy_lengths(random: np.random.Generator, ease: Floats) -> Floats:
    """Like `lcs_word`: a median of 8 words, a mean of 16, a sixth at 0 and a few at 200."""
    lengths = np.exp(2.1 + 1.2 * (ease + random.normal(size=len(ease))) / math.sqrt(2)).round()
    return np.where(lengths < 3, 0, np.minimum(lengths, 200))


def rare_copies(random: np.random.Generator, ease: Floats) -> Floats:
    """A model that recites 2% of its documents at length, and a few words of the others."""
    recited = ease + random.normal(size=len(ease)) > 2.054 * math.sqrt(2)
    return np.where(recited, random.uniform(40, 160, len(ease)), random.poisson(3, len(ease)))


def recitals(random: np.random.Generator, ease: Floats) -> Floats:
    """A model that copies up to the token limit from most documents, and strays early in others."""
    strays = ease + random.normal(size=len(ease)) < -0.5
    return np.where(strays, random.uniform(0, 160, len(ease)), random.uniform(160, 180, len(ease)))


# The scores given how easy each row's document is to copy, and the most rows in a document.
SHAPES: dict[str, tuple[Draw, int]] = {
    "normal": (normal, 1),
    "skewed": (copy_lengths, 1),
    "clustered": (normal, 10),
    "clustered, skewed": (copy_lengths, 10),
    "rare long copies": (rare_copies, 1),
    "recitals": (recitals, 1),
}


def student_covers(values: Floats, truth: float) -> bool:
    """The usual interval, which takes rows to be independent and not very skewed."""
    error = values.std(ddof=1) / math.sqrt(len(values))
    return bool(abs(values.mean() - truth) <= stdtrit(len(values) - 1, 0.975) * error)


def simulate(shape: str, count: int, trials: int) -> dict[str, float]:
    draw, most_rows = SHAPES[shape]
    random = np.random.default_rng(count)
    truth = float(draw(random, random.normal(size=1_000_000)).mean())

    def two_methods() -> tuple[Floats, Floats, Documents]:
        """Methods that are equally good, though each has its own luck with each document."""
        documents = np.repeat(np.arange(count), random.integers(1, most_rows + 1, count))
        shared, first, second = random.normal(size=(3, count))[:, documents] / math.sqrt(2)
        return draw(random, shared + first), draw(random, shared + second), documents

    outcomes, p_values = [], []
    for _ in range(trials):
        a, b, documents = two_methods()
        mean = mean_estimate(a, documents)
        change = paired_difference(a, EFFECT * b, documents)
        assert mean.low is not None
        assert mean.high is not None
        assert change.low is not None
        assert change.high is not None
        outcomes.append(
            (
                student_covers(a, truth),
                mean.low <= truth <= mean.high,
                change.low <= (EFFECT - 1) * truth <= change.high,
                change.p_value < 0.05,
                paired_difference(a, STOPPED * b, documents).p_value < 0.05 / METRICS,
                paired_difference(a, np.full(len(a), truth), documents).p_value < 0.05 / METRICS,
            )
        )
        p_values.append(paired_difference(a, b, documents).p_value)
    student, mean_cover, paired_cover, power, gate, uneven = np.mean(outcomes, axis=0)
    families = np.reshape(p_values[: trials - trials % METRICS], (-1, METRICS))
    return {
        "Student": student,
        "mean": mean_cover,
        "paired": paired_cover,
        "power": power,
        "gate": gate,
        "false": float(np.mean(np.less(p_values, 0.05))),
        "corrected": float(np.mean([min(holm(family)) < 0.05 for family in families])),
        "uneven": uneven,
    }


def means(options: argparse.Namespace, _: Path) -> None:
    print(
        "Student, mean, paired: coverage of Student's interval over rows, and of evalray's two.\n"
        "power: how often a halved score has p < 0.05. false: how often an equal one has.\n"
        f"corrected: how often any of {METRICS} equal scores has, after Holm's correction.\n"
        f"gate: how often a score cut to {STOPPED:.0%} has p < {0.05 / METRICS}, as that asks.\n"
        "uneven: how often a constant with the same mean has. That is the tests' worst case.\n"
    )
    corrected = []
    for number, (shape, count) in enumerate(product(SHAPES, DOCUMENT_COUNTS)):
        rates = simulate(shape, count, options.trials)
        corrected.append(rates["corrected"])
        if number == 0:
            print(f"{'data':<18}{'documents':>10}" + "".join(f"{name:>10}" for name in rates))
        print(
            f"{shape:<18}{count:>10}" + "".join(f"{rate:>10.1%}" for rate in rates.values()),
            flush=True,
        )
    # One line's corrected rate rests on a tenth of its trials, so it is noisy.
    print(f"\nFalse positives after correction, over all lines: {np.mean(corrected):.1%}")


def two_scorers(
    random: np.random.Generator, count: int
) -> tuple[RankedScores, RankedScores, Documents]:
    """Equally good ones. A document's sentences share half the variance of labels and of noise."""
    documents = np.repeat(np.arange(count), SENTENCES)
    shared, own = random.normal(size=(3, count)), random.normal(size=(3, len(documents)))
    falsity, first, second = (shared[:, documents] + own) / math.sqrt(2)
    invented = falsity > 0
    return (
        RankedScores(invented + first, invented),
        RankedScores(invented + second, invented),
        documents,
    )


def ranking(options: argparse.Namespace, _: Path) -> None:
    random = np.random.default_rng(0)
    truth = two_scorers(random, 200_000)[0].average_precision()
    outcomes = []
    for _trial in range(options.ranking_trials):
        a, b, documents = two_scorers(random, RANKED_DOCUMENTS)
        found = statistic_estimate(a.average_precision, documents, (0, 1))
        assert found.low is not None
        assert found.high is not None
        change = statistic_difference(
            a.average_precision, b.average_precision, documents, RANKED_DOCUMENTS
        )
        outcomes.append((found.low <= truth <= found.high, change.p_value < 0.05))
    covered, false = np.mean(outcomes, axis=0)
    print(
        f"Average precision over {RANKED_DOCUMENTS} documents of {SENTENCES} sentences, "
        f"{len(outcomes)} trials: the interval holds the true value in {covered:.1%}, "
        f"and equal scorers differ at p < 0.05 in {false:.1%}"
    )


def main() -> None:
    parts = (means, ranking)
    parser = make_parser(__doc__, parts=parts)
    parser.add_argument("--trials", type=int, default=1500, help="for each line of means")
    parser.add_argument("--ranking-trials", type=int, default=800)
    run_parts(parts, parser.parse_args())


if __name__ == "__main__":
    main()
