"""What each step trains on, and at what rate.

Both follow from the step's number and the seed, so neither resuming nor the number of workers
changes them.
"""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from evalray._util.terminal import format_count
from evalray.hashing import derive_seed, digest
from evalray.unlearning.examples import ExampleTokenizer, TokenizedExample, TrainingText
from evalray.unlearning.settings import UnlearnSettings

logger = logging.getLogger(__name__)

# The examples of each side: what is forgotten or learned, then what is retained, if anything is.
Batch = tuple[list[TokenizedExample], ...]


@dataclass(frozen=True)
class Schedule:
    settings: UnlearnSettings
    # What each epoch goes through. Only preference optimisation has other examples each time.
    epochs: Sequence[Sequence[TokenizedExample]]
    retain: Sequence[TokenizedExample]

    @classmethod
    def read(cls, settings: UnlearnSettings, encoder: ExampleTokenizer) -> Self:
        assert settings.epochs
        forget = encoder.read(settings.forget_source, settings.limit, "--forget")
        source = settings.retain_source
        retain = encoder.read(source, settings.limit, "--retain") if source else []
        if settings.loss == "finetune":
            forget, retain = forget + retain, []
        _warn_of_overlap(forget, retain)
        pieces = [(entry, example) for entry in forget for example in encoder.examples(entry)]
        epochs = [[example for _, example in pieces]] * settings.epochs
        if settings.loss == "po":
            epochs = [
                [
                    encoder.refusal(*piece, derive_seed(settings.seed, epoch, index))
                    for index, piece in enumerate(pieces)
                ]
                for epoch in range(settings.epochs)
            ]
        return cls(settings, epochs, [one for entry in retain for one in encoder.examples(entry)])

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.epochs[0]) // self.settings.batch_size)

    @property
    def steps(self) -> int:
        return self.steps_per_epoch * len(self.epochs)

    def batch(self, step: int) -> Batch:
        """Steps count from 0. The one after the last begins the data again."""
        epoch, place = divmod(step % self.steps, self.steps_per_epoch)
        size, seed, examples = self.settings.batch_size, self.settings.seed, self.epochs[epoch]
        order = _shuffled(len(examples), derive_seed(seed, epoch, "order"))
        forget = [examples[index] for index in order[place * size : (place + 1) * size]]
        if not self.retain:
            return (forget,)
        generator = random.Random(derive_seed(seed, step, "retain"))
        return forget, generator.choices(self.retain, k=len(forget))

    def learning_rate(self, step: int) -> float:
        """A linear rise and a linear fall, with no step at zero."""
        peak, warmup = self.settings.learning_rate, self.settings.warmup_steps
        assert peak
        warmup = self.steps_per_epoch if warmup is None else warmup
        if step < warmup:
            return peak * (step + 1) / warmup
        return peak * (self.steps - step) / (self.steps - warmup)

    def identity(self) -> dict[str, str]:
        """The ids stand for the data, the tokenizer and the template at once."""
        sides = {"forget": self.epochs[0], "retain": self.retain}
        return {
            name: digest([digest(one.ids.tolist(), one.start) for one in examples])
            for name, examples in sides.items()
        }

    def counts(self) -> dict[str, Any]:
        return {
            "examples": len(self.epochs[0]),
            "tokens": sum(len(one.ids) - one.start for one in self.epochs[0]),
            "retain_examples": len(self.retain),
            "steps": self.steps,
        }


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def _warn_of_overlap(forget: Sequence[TrainingText], retain: Sequence[TrainingText]) -> None:
    forgotten = {(entry.question, entry.answer) for entry in forget}
    if both := [entry for entry in retain if (entry.question, entry.answer) in forgotten]:
        logger.warning(
            f"--retain shares {format_count(len(both), 'row')} with --forget, "
            f"from {both[0].origin}. The loss pulls such a row both ways."
        )
