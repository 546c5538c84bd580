"""The one progress bar. Where standard error is a log, a line now and then."""

import time
from collections import deque
from datetime import timedelta
from typing import Self

from rich import progress

from evalray._util.terminal import printable, stderr

_SECONDS_BETWEEN_LINES = 20
_SECONDS_OF_HISTORY = 300


class ProgressBar:
    """Counts samples. Workers report parts of samples, so it moves long before a shard is saved."""

    def __init__(self, title: str, total: int, saved: int, visible: bool = True) -> None:
        self._title, self._total, self._saved = title, total, saved
        self._worked, self._visible = float(saved), visible
        # Times and amounts done, from the first news on, so that loading does not lower the rate.
        self._history: deque[tuple[float, float]] = deque()
        self._next_line = 0.0 if visible and not stderr.is_terminal else float("inf")
        self._bar = progress.Progress(
            progress.TextColumn(title),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeElapsedColumn(),
            console=stderr,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (visible and stderr.is_terminal),
        )
        self._task = self._bar.add_task("starting workers", total=total, completed=saved)

    def announce(self, text: str) -> None:
        if self._visible:
            stderr.print(printable(f"{self._title} {text}"), style="dim")

    def advance(self, worked: float = 0.0, saved: int = 0) -> None:
        self._worked += worked
        self._saved += saved
        # A shard that is computed again reports twice, so only saving completes the bar.
        done = max(self._saved, min(self._worked, 0.99 * self._total))
        status = f"{self._saved:,}/{self._total:,} saved{self._pace(done)}"
        self._bar.update(self._task, completed=done, description=status)
        last = self._saved == self._total and self._next_line < float("inf")
        if last or time.monotonic() >= self._next_line:
            stderr.print(f"{self._title} {done / self._total:4.0%}  {status}")
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def _pace(self, done: float) -> str:
        now, history = time.monotonic(), self._history
        if not history or now - history[-1][0] >= 1:
            history.append((now, done))
        while len(history) > 2 and now - history[1][0] > _SECONDS_OF_HISTORY:
            history.popleft()
        then, before = history[0]
        if done <= before or now - then < 1:
            return ""
        rate = (done - before) / (now - then)
        left = timedelta(seconds=round((self._total - done) / rate))
        speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        return f", {speed} samples/s" + (f", {left} left" if self._saved < self._total else "")

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        elif self._next_line == 0:
            stderr.print(f"{self._title} starting workers for {self._total:,} samples")
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
