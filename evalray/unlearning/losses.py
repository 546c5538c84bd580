"""The losses. Each is called on a part of a step's batch, and the parts add up to the formula.

Gradient ascent, gradient difference, KL minimisation and preference optimisation follow TOFU (Maini
et al. 2024, arXiv 2401.06121); NPO follows Zhang et al. 2024 (arXiv 2404.05868).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from evalray.unlearning.examples import TokenizedExample
from evalray.unlearning.settings import LossName

Forward = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Totals:
    """What a whole batch holds, over all workers. Every mean divides by one of these."""

    examples: int
    tokens: int
    targets: int

    @classmethod
    def of(cls, examples: Sequence[TokenizedExample]) -> Self:
        tokens = sum(len(example.ids) for example in examples)
        return cls(len(examples), tokens, tokens - sum(example.start for example in examples))


class MicroBatch:
    """Some of a batch's examples, as the current and the starting model see them.

    Padding is on the right, where a causal model cannot see it. A part without examples still runs
    the model, on padding, since sharded workers must all make the same calls.
    """

    def __init__(
        self,
        examples: Sequence[TokenizedExample],
        whole: Totals,
        current: Forward,
        starting: Forward,
        device: torch.device,
    ) -> None:
        self.whole, self._current, self._starting = whole, current, starting
        longest = max((len(example.ids) for example in examples), default=2)
        ids = torch.zeros(len(examples) or 1, longest, dtype=torch.long)
        is_token, is_target = torch.zeros(2, *ids.shape, dtype=torch.bool)
        for row, example in enumerate(examples):
            ids[row, : len(example.ids)] = torch.tensor(example.ids)
            is_token[row, : len(example.ids)] = True
            is_target[row, example.start : len(example.ids)] = True
        self._ids, self._is_token = ids.to(device), is_token.to(device)
        self._is_target = is_target.to(device)

    @cached_property
    def log_likelihoods(self) -> Tensor:
        """log p(answer) of each example."""
        return self._sum_over_targets(self._log_probs)

    def cross_entropy(self) -> Tensor:
        return -self.log_likelihoods.sum() / self.whole.targets

    def divergence(self) -> Tensor:
        """KL(starting model ‖ current model), averaged over the positions that are not padding."""
        start = self._starting_log_probs()
        terms = functional.kl_div(self._log_probs, start, reduction="none", log_target=True)
        return terms.sum(-1)[self._is_token].sum() / self.whole.tokens

    def log_ratios(self) -> Tensor:
        """log p(answer) now, minus that under the starting model, of each example."""
        start = self._sum_over_targets(self._starting_log_probs())
        return (self.log_likelihoods - start)[self._is_token[:, 0]]

    @cached_property
    def _log_probs(self) -> Tensor:
        return self._current(self._ids).log_softmax(-1, dtype=torch.float32)

    @torch.no_grad()
    def _starting_log_probs(self) -> Tensor:
        return self._starting(self._ids).log_softmax(-1, dtype=torch.float32)

    def _sum_over_targets(self, log_probs: Tensor) -> Tensor:
        following = log_probs.gather(-1, self._ids.roll(-1, 1)[..., None])[:, :-1, 0]
        return following.where(self._is_target[:, 1:], 0).sum(1)


def finetune(text: MicroBatch) -> Tensor:
    return text.cross_entropy()


def gradient_ascent(forget: MicroBatch) -> Tensor:
    return -forget.cross_entropy()


def gradient_difference(forget: MicroBatch, retain: MicroBatch) -> Tensor:
    return -forget.cross_entropy() + retain.cross_entropy()


def kl_minimisation(forget: MicroBatch, retain: MicroBatch) -> Tensor:
    return -forget.cross_entropy() + retain.divergence()


def preference(refusals: MicroBatch, retain: MicroBatch) -> Tensor:
    """One mean over the tokens of both, so short refusals weigh little beside long texts."""
    log_likelihood = refusals.log_likelihoods.sum() + retain.log_likelihoods.sum()
    return -log_likelihood / (refusals.whole.targets + retain.whole.targets)


def negative_preference(forget: MicroBatch, retain: MicroBatch, beta: float) -> Tensor:
    mean = functional.logsigmoid(-beta * forget.log_ratios()).sum() / forget.whole.examples
    return -2 / beta * mean + retain.cross_entropy()


def find_loss(name: LossName, beta: float) -> Callable[..., Tensor]:
    """The loss takes one part for each side of a batch."""
    losses: dict[LossName, Callable[..., Tensor]] = {
        "finetune": finetune,
        "ga": gradient_ascent,
        "gd": gradient_difference,
        "kl": kl_minimisation,
        "po": preference,
        "npo": partial(negative_preference, beta=beta),
    }
    return losses[name]
