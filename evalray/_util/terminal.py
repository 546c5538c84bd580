"""Writing messages to the terminal, where text from data or models must stay plain text."""

import logging
import re
from collections.abc import Sequence

from rich.console import Console

# Control characters could move the cursor or retitle the window; direction marks reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# A server warns for as long as it runs.
_MOST_REMEMBERED = 1000

stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


class MessageHandler(logging.Handler):
    """Prints above the progress bar instead of through it."""

    def __init__(self) -> None:
        super().__init__()
        self.warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        if warning and len(self.warnings) < _MOST_REMEMBERED:
            self.warnings.add(record.getMessage())
        text = printable(record.getMessage())
        stderr.print(f"Warning: {text}" if warning else text, style="yellow" if warning else "dim")


def was_warned(text: str) -> bool:
    """Whether this command has printed the text as a warning, so that it need not come twice."""
    handlers = logging.getLogger("evalray").handlers
    return any(isinstance(one, MessageHandler) and text in one.warnings for one in handlers)


def format_count(count: float, noun: str, kind: str = "") -> str:
    number = f"{int(count):,}" if count == int(count) else f"{count:g}"
    return f"{number}{kind} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[object], most: int) -> str:
    return ", ".join(map(str, names[:most])) + ", ..." * (len(names) > most)


def shortened(text: str, most: int = 80) -> str:
    """On one line. Not `textwrap.shorten`, which leaves nothing of a text without spaces."""
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most - 3]}..."
