"""What the suites' stages share."""

import pytest

from evalray.errors import InputError
from evalray.models.backends import ModelSpec
from evalray.models.settings import ModelSettings
from evalray.suites.base import Worker
from evalray.suites.stages import ModelStage, isolate_failures, leave_room


def test_only_the_items_that_raise_fail():
    def invert(numbers):
        return [1 / number for number in numbers]

    found = isolate_failures(invert, [1, 0, 2, 4, 0], lambda error: type(error).__name__)
    assert found == [1, "ZeroDivisionError", 0.5, 0.25, "ZeroDivisionError"]


def test_bad_input_is_no_failure_of_an_item():
    def refuse(items):
        raise InputError("Mend the flag.")

    with pytest.raises(InputError, match="Mend the flag"):
        isolate_failures(refuse, [1, 2], str)


def test_the_model_gets_what_the_others_leave_of_a_gpu(tiny_model):
    spec = ModelSpec.find(ModelSettings(model=str(tiny_model), gpu_mem=0.75))
    shares = {"--judge-gpu-mem": 0.25, "--classifier-gpu-mem": 0.125}
    assert leave_room(spec, "cuda", shares).settings.gpu_mem == 0.375
    assert leave_room(spec, "cpu", shares).settings.gpu_mem == 0.75
    with pytest.raises(InputError, match=r"^--judge-gpu-mem leaves the model nothing"):
        leave_room(spec, "cuda", {"--judge-gpu-mem": 0.75, "--classifier-gpu-mem": 0})


def test_a_failed_load_closes_what_came_before():
    closed = []

    class Failing(ModelStage):
        def _load(self, worker):
            self._loaded.callback(closed.append, "judge")
            raise InputError("No such model.")

        def __call__(self, batch):
            return batch

    with pytest.raises(InputError):
        Failing().load(Worker("cpu", 1, lambda done: None))
    assert closed == ["judge"]
