"""The one progress bar. Where standard error is a log, a line now and then."""

import time
from typing import Self

from rich import progress

from evalray.terminal import stderr

_SECONDS_BETWEEN_LINES = 20


class ProgressBar:
    """Counts samples. Workers report parts of samples, so it moves long before a shard is saved."""

    def __init__(self, title: str, total: int, saved: int, visible: bool = True) -> None:
        self._title, self._total, self._saved = title, total, saved
        self._worked = float(saved)
        self._next_line = 0.0 if visible and not stderr.is_terminal else float("inf")
        self._bar = progress.Progress(
            progress.TextColumn(title),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=stderr,
            refresh_per_second=2,
            speed_estimate_period=120,
            redirect_stdout=False,
            disable=not (visible and stderr.is_terminal),
        )
        self._task = self._bar.add_task("starting workers", total=total, completed=saved)

    def advance(self, worked: float = 0.0, saved: int = 0) -> None:
        self._worked += worked
        self._saved += saved
        # A shard that is computed again reports twice, so only saving completes the bar.
        done = max(self._saved, min(self._worked, 0.99 * self._total))
        status = f"{self._saved:,}/{self._total:,} saved"
        self._bar.update(self._task, completed=done, description=status)
        last = self._saved == self._total and self._next_line < float("inf")
        if last or time.monotonic() >= self._next_line:
            stderr.print(f"{self._title} {done / self._total:4.0%}  {status}")
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        elif self._next_line == 0:
            stderr.print(f"{self._title} starting workers for {self._total:,} samples")
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
