"""Warnings about the input."""

import logging
from functools import lru_cache


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """A run reads its source several times, but should say each thing once."""
    logging.getLogger("evalray.data").warning(message)
