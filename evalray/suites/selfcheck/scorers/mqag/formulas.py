"""From the answers to one question to a score, and the distances between two answers."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

ScoringMethod = Literal["counting", "bayes", "bayes_with_alpha"]
UNDECIDED = 0.5


def evidence(answerability: ArrayLike, method: ScoringMethod, threshold: float) -> np.ndarray:
    """How much each sample's answer counts."""
    alphas = np.asarray(answerability, float)
    return alphas if method == "bayes_with_alpha" else (alphas >= threshold).astype(float)


def question_score(
    matches: ArrayLike,
    answerability: ArrayLike,
    own_answerability: float,
    method: ScoringMethod,
    threshold: float,
    beta1: float,
    beta2: float,
) -> float:
    """`matches` says which samples lead to the option that the passage itself leads to."""
    if method != "bayes_with_alpha" and own_answerability < threshold:
        return UNDECIDED
    weights, same = evidence(answerability, method, threshold), np.asarray(matches, bool)
    agree, differ = float(weights[same].sum()), float(weights[~same].sum())
    if method == "counting":
        return differ / (agree + differ) if agree + differ else UNDECIDED
    # In logarithms, since the powers overflow.
    odds = differ * math.log(beta1 / (1 - beta2)) - agree * math.log(beta2 / (1 - beta1))
    return float(np.exp(-np.logaddexp(0, -odds)))


def distances(first: ArrayLike, second: ArrayLike, as_reference: bool = False) -> dict[str, float]:
    """Under two of the names, the `selfcheckgpt` package computes other formulas."""
    p, q = np.asarray(first, float), np.asarray(second, float)
    smooth_p, smooth_q = ((one + 1e-12) / (one + 1e-12).sum() for one in (p, q))
    roots, gaps = float(((np.sqrt(p) - np.sqrt(q)) ** 2).sum()), np.abs(p - q)
    return {
        "kl_div": float(smooth_p @ np.log(smooth_p / smooth_q)),
        "counting": float(p.argmax() != q.argmax()),
        "hellinger": (roots if as_reference else math.sqrt(roots)) / math.sqrt(2),
        "total_variation": float(gaps.max() if as_reference else gaps.sum() / 2),
    }
