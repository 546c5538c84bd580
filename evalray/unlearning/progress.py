"""Progress, read from the log of losses, so that it is the same wherever the workers are."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich import progress

from evalray.terminal import stderr
from evalray.unlearning.folder import LoggedStep, TrainingFolder

_SECONDS_BETWEEN_LINES = 20


def describe_step(step: LoggedStep) -> str:
    sides = ", ".join(f"{side} {value:.3f}" for side, value in step.cross_entropy.items())
    return f"loss {step.loss:.3f}  cross-entropy: {sides}"


@contextmanager
def following(folder: TrainingFolder, steps: int) -> Iterator[None]:
    """A bar; or, where standard error is a log, a line now and then."""
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
        console=stderr,
        auto_refresh=False,
        speed_estimate_period=300,
        redirect_stdout=False,
    )
    shown = len(folder.read_log())
    task = bar.add_task("starting", total=steps, completed=shown)
    ended = threading.Event()

    def show(step: LoggedStep) -> None:
        if stderr.is_terminal:
            bar.update(task, completed=step.step, description=describe_step(step), refresh=True)
        else:
            stderr.print(f"step {step.step:,}/{steps:,}  {describe_step(step)}")

    def follow(shown: int) -> None:
        due, last_look = 0.0, False
        while not last_look:
            last_look = ended.wait(1)
            if stderr.is_terminal or last_look or time.monotonic() >= due:
                # On shared storage, a read can fail or come back in part.
                with suppress(OSError, ValueError):
                    if len(log := folder.read_log()) not in (0, shown):
                        show(log[-1])
                        shown, due = len(log), time.monotonic() + _SECONDS_BETWEEN_LINES

    follower = threading.Thread(target=follow, args=(shown,), daemon=True)
    if stderr.is_terminal:
        bar.start()
    follower.start()
    try:
        yield
    finally:
        ended.set()
        follower.join()
        if stderr.is_terminal:
            bar.stop()
