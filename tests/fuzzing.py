"""Seeded mutation of sound input. EVALRAY_FUZZ=50 makes every fuzzer run 50 times as long."""

import os
import random

from evalray.errors import InputError

SCALE = int(os.environ.get("EVALRAY_FUZZ", "1"))


def mutants(seeds, pieces, count):
    """Texts or bytes: a seed with a few stretches cut, doubled or replaced by one of `pieces`."""
    rng = random.Random(0)
    for _ in range(count * SCALE):
        text = rng.choice(seeds)
        for _ in range(rng.randint(1, 3)):
            start = rng.randint(0, len(text))
            end = start + rng.choice((0, 0, 1, 1, 2, 8, len(text)))
            middle = rng.choice((text[:0], text[start:end] * 2, *rng.choices(pieces, k=4)))
            text = text[:start] + middle + text[end:]
        yield text


def accepted(parse, inputs):
    """Each input that parses, with its result. The others must raise InputError, and some must."""
    results, refused = [], 0
    for one in inputs:
        try:
            results.append((one, parse(one)))
        except InputError:
            refused += 1
        except Exception as error:
            error.add_note(f"The input: {one!r:.2000}")
            raise
    assert results
    assert refused
    return results
