import math

from evalray.methods import Method


class BanToken(Method):
    token: int = 0

    def adjust(self, logits, rows):
        logits[:, self.token] = -math.inf
        return logits
