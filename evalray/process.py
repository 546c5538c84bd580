"""Settings for the processes that are evalray's own: the command and its workers."""

import gc


def collect_garbage_rarely() -> None:
    """At Python's default rate, collections take a quarter of the time to import torch."""
    gc.set_threshold(100_000, 20, 20)
