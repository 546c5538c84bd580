"""Each loss against arithmetic done by hand, on two models that are tables of probabilities."""

from array import array
from math import exp, log

import pytest
import torch

from evalray.unlearning.examples import TokenizedExample
from evalray.unlearning.losses import MicroBatch, Totals, find_loss

# Row: the last token. Column: the next. Token 0 is also what pads.
NOW = [[0.2, 0.5, 0.3], [0.1, 0.6, 0.3], [0.25, 0.25, 0.5]]
START = [[0.7, 0.2, 0.1], [0.4, 0.4, 0.2], [0.1, 0.8, 0.1]]

# The first has a prompt of two tokens.
FORGET = [TokenizedExample(array("i", [1, 2, 1, 0, 2]), 2), TokenizedExample(array("i", [1, 1]), 1)]
RETAIN = [TokenizedExample(array("i", [2, 0]), 1), TokenizedExample(array("i", [1, 2, 2]), 1)]

FORGET_NOW = [log(0.25 * 0.1 * 0.3), log(0.6)]
FORGET_START = [log(0.8 * 0.4 * 0.1), log(0.4)]
RETAIN_NOW = [log(0.25), log(0.3 * 0.5)]
L_FORGET, L_RETAIN = -sum(FORGET_NOW) / 4, -sum(RETAIN_NOW) / 3
KL = [sum(p * log(p / q) for p, q in zip(START[last], NOW[last], strict=True)) for last in range(3)]
BETA = 0.5
SIGMOIDS = [1 / (1 + exp(BETA * (a - b))) for a, b in zip(FORGET_NOW, FORGET_START, strict=True)]

EXPECTED = {
    "finetune": L_FORGET,
    "ga": -L_FORGET,
    "gd": -L_FORGET + L_RETAIN,
    "kl": -L_FORGET + (KL[2] + KL[0] + KL[1] + KL[2] + KL[2]) / 5,
    "po": -(sum(FORGET_NOW) + sum(RETAIN_NOW)) / 7,
    "npo": -2 / BETA * (log(SIGMOIDS[0]) + log(SIGMOIDS[1])) / 2 + L_RETAIN,
}


def loss_of(name, rows, now, start):
    sides = [FORGET] if name in ("finetune", "ga") else [FORGET, RETAIN]
    models = (now.__getitem__, start.__getitem__)
    parts = [
        MicroBatch(side[rows], Totals.of(side), *models, torch.device("cpu")) for side in sides
    ]
    return find_loss(name, BETA)(*parts)


@pytest.fixture
def tables():
    # Logits are log-probabilities only up to a constant.
    return [(torch.tensor(table).log() + 3).requires_grad_() for table in (NOW, START)]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_padded_batch_gives_the_formula(name, tables):
    assert loss_of(name, slice(None), *tables).item() == pytest.approx(EXPECTED[name], abs=1e-5)


@pytest.mark.parametrize("name", EXPECTED)
def test_parts_add_up_to_the_batch_and_an_empty_one_adds_nothing(name, tables):
    now, start = tables
    (gradient,) = torch.autograd.grad(loss_of(name, slice(None), now, start), now)
    parts = [loss_of(name, slice(row, row + 1), now, start) for row in range(3)]
    sum(parts).backward()

    assert parts[2].item() == 0
    assert sum(parts).item() == pytest.approx(EXPECTED[name], abs=1e-5)
    torch.testing.assert_close(now.grad, gradient)
    assert start.grad is None
