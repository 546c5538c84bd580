"""Running `evalray unlearn`, and reading what it leaves."""

import pytest
import torch
from safetensors.torch import load_file

from evalray.settings import flag_of
from evalray.unlearning import unlearn
from evalray.unlearning.learner import Learner


def train(settings, **changes):
    return unlearn(settings | changes, progress=False)


def arguments(settings, **changes):
    words = ["unlearn"]
    for name, value in (settings | changes).items():
        if value is not None:
            words += [flag_of(name)] if value is True else [flag_of(name), str(value)]
    return words


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def interrupt(settings, after, **changes):
    """Press Ctrl-C once this many steps are done."""
    step, rates = Learner.step, []

    def counted(self, rate):
        if len(rates) == after:
            raise KeyboardInterrupt
        rates.append(rate)
        step(self, rate)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Learner, "step", counted)
        with pytest.raises(KeyboardInterrupt):
            train(settings, **changes)


def assert_same_training(one, other):
    """The gradient's length is compared too, since AdamW would hide a wrong scale."""
    for ours, theirs in zip(one.log, other.log, strict=True):
        assert ours.loss == pytest.approx(theirs.loss, rel=1e-4, abs=1e-4)
        assert ours.gradient_norm == pytest.approx(theirs.gradient_norm, rel=1e-4)
        assert ours.cross_entropy == pytest.approx(theirs.cross_entropy, rel=1e-5)
    # A twentieth of one step at the tests' rate.
    torch.testing.assert_close(weights(one.path), weights(other.path), rtol=0, atol=5e-5)
