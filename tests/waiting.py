import time


def eventually(condition, seconds=90):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the wait timed out"
        time.sleep(0.02)
    return found
