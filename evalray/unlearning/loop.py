"""The training loop. It is the same for one worker in this process and for each of Ray Train's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import torch

from evalray.errors import EvalrayError
from evalray.unlearning.folder import LoggedStep
from evalray.unlearning.job import TrainingJob
from evalray.unlearning.learner import Learner
from evalray.unlearning.losses import MicroBatch, Totals, find_loss
from evalray.unlearning.process_group import ProcessGroup
from evalray.unlearning.saver import Saver

_MOST_GROWTH = 100
_SIDES = {"finetune": ("text",), "ga": ("forget",), "po": ("refusal", "retain")}


@dataclass(frozen=True)
class Measures:
    loss: float
    cross_entropy: dict[str, float]


def train(job: TrainingJob, group: ProcessGroup) -> None:
    try:
        _Loop(job, group).run()
    except torch.OutOfMemoryError:
        raise EvalrayError(
            "The training does not fit in GPU memory. Lower --micro-batch-size or --max-length, "
            "or add --gradient-checkpointing, --lora-rank 16, or --shard with several workers."
        ) from None


class _Loop:
    """Weights count as good once the next batch has been measured on them, and only then saved."""

    def __init__(self, job: TrainingJob, group: ProcessGroup) -> None:
        self._job, self._group, self._settings = job, group, job.schedule.settings
        self._saved = max(job.folder.saved_steps(), default=0)
        log = job.folder.read_log()
        self._first: Mapping[str, float] | None = log[0].cross_entropy if log else None
        self._loss = find_loss(self._settings.loss, self._settings.beta)
        self._learner = Learner(job.source, self._settings, group)
        self._starting_length = self._learner.length()
        self._saver = Saver(self._learner, job.folder, group)

    def run(self) -> None:
        job, schedule = self._job, self._job.schedule
        if self._group.is_first:
            # Ray Train starts the loop again by itself when a node is preempted.
            job.folder.rewind_log()
        if self._saved:
            self._saver.load_checkpoint(self._saved)
        interval = self._settings.save_every or -(-schedule.steps // 10)
        for done in range(self._saved, schedule.steps):
            measures = self._measure(done)
            norm = self._learner.gather_gradient()
            self._check(done, measures, norm)
            if done - self._saved >= interval:
                self._saver.save_checkpoint(done)
                self._saved = done
            rate = schedule.learning_rate(done)
            self._learner.step(rate)
            if self._group.is_first:
                step = LoggedStep(done + 1, rate, measures.loss, norm, measures.cross_entropy)
                job.folder.append_to_log(step)
        with torch.no_grad():
            self._check(schedule.steps, self._measure(schedule.steps))
        self._saver.save_model(job.source, self._settings, job.folder.path)

    def _measure(self, step: int) -> Measures:
        """The loss on a step's batch, and its gradient unless gradients are off."""
        learner, group = self._learner, self._group
        batch = self._job.schedule.batch(step)
        totals = [Totals.of(side) for side in batch]
        sums = torch.zeros(1 + len(batch), device=group.device)
        shares = [group.parts(side, self._settings.micro_batch_size) for side in batch]
        for sides in zip(*shares, strict=True):
            parts = [
                MicroBatch(examples, whole, learner.logits, learner.starting_logits, group.device)
                for examples, whole in zip(sides, totals, strict=True)
            ]
            loss = self._loss(*parts)
            sums += torch.stack([loss, *(part.cross_entropy() for part in parts)]).detach()
            if torch.is_grad_enabled():
                learner.backward(loss)
        group.all_reduce([sums])
        total, *entropies = sums.tolist()
        names = _SIDES.get(self._settings.loss, ("forget", "retain"))
        return Measures(total, dict(zip(names, entropies, strict=True)))

    def _check(self, done: int, measures: Measures, norm: float = 0.0) -> None:
        """All workers hold the same numbers here, so they all stop or all go on."""
        if not all(map(math.isfinite, (measures.loss, norm, *measures.cross_entropy.values()))):
            self._stop(done, "the loss or its gradient is not a finite number", "")
        # Huge weights overflow inside a norm layer, which gives zeros and a modest loss.
        if not self._learner.length() <= _MOST_GROWTH * self._starting_length:
            self._stop(done, f"the weights have grown more than {_MOST_GROWTH} times", "")
        first = self._first = self._first or measures.cross_entropy
        for side, value in measures.cross_entropy.items():
            # Ascent is meant to raise the loss, but past blind guessing nothing is left to forget.
            limit = self._settings.max_loss or 2 * max(self._job.blind_guess, first[side])
            if value > limit:
                self._stop(
                    done,
                    f"the {side} cross-entropy is {value:.3g} nats a token, over the limit of "
                    f"{limit:.3g} (it began at {first[side]:.3g}, and guessing blindly gives "
                    f"{self._job.blind_guess:.3g})",
                    " To go on all the same, raise --max-loss.",
                )

    def _stop(self, done: int, cause: str, other_way: str) -> NoReturn:
        job = self._job
        if not done:
            raise EvalrayError(
                f"Before any training, {cause}.{other_way or ' Check the weights of the model.'}"
            )
        kept = "No checkpoint was due yet (--save-every), so the last good model is the source."
        if self._saved:
            self._saver.load_checkpoint(self._saved)
            self._saver.save_model(job.source, self._settings, job.folder.last_good)
            # The first worker to fail ends the others.
            self._group.barrier()
            kept = (
                f"The last good checkpoint, of step {self._saved:,}, is kept, and is a model that "
                f"-m accepts in {job.folder.last_good}."
            )
        raise EvalrayError(
            f"The training diverged after step {done:,} of {job.schedule.steps:,}: {cause}.\n"
            f"{kept}\n"
            f"Lower --learning-rate or --epochs, with another -o or with --overwrite.{other_way}"
        )
