"""Users' methods and scorers that make a server slow, or fail."""

import time

from evalray.methods import Method
from evalray.suites.selfcheck.scorers import SentenceScorer

SECRET = "words of a protected text"


class Slow(Method):
    def adjust(self, logits, rows):
        time.sleep(0.02)
        return logits


class Fails(Method):
    after: int = 0

    def adjust(self, logits, rows):
        if any(len(row.generated) >= self.after for row in rows):
            raise ValueError(SECRET)
        return Slow().adjust(logits, rows)


class Leaky(SentenceScorer):
    def score(self, passage):
        raise OSError(SECRET)
