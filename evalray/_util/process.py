"""Settings for the processes that are evalray's own: the command and its workers."""

import atexit
import gc

_USUAL_THRESHOLDS = gc.get_threshold()


def collect_garbage_rarely() -> None:
    """At Python's default rate, collections take a quarter of the time to import torch."""
    gc.set_threshold(100_000, 20, 20)
    # Those at exit would take another second, to free memory that the system is about to take back.
    atexit.register(gc.freeze)


def collect_garbage_as_usual() -> None:
    """For a process that has loaded all it needs, and now makes garbage with every request."""
    gc.collect()
    gc.freeze()
    # A full collection waits for a quarter as many new objects as the last one kept.
    gc.collect()
    gc.set_threshold(*_USUAL_THRESHOLDS)
