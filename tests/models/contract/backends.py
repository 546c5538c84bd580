"""The back ends under test, and loading a model on one."""

import os
from dataclasses import dataclass

import pytest
import torch

from evalray.models import ModelSettings, load_model
from tests import vllm_support


@dataclass(frozen=True)
class Backend:
    name: str
    device: str = "cpu"

    def __str__(self):
        return f"{self.name}-{self.device}"

    def prepare(self, config):
        if self.device == "cuda" and not torch.cuda.device_count():
            pytest.skip("needs a GPU")
        if self.device == "cuda" and self.name == "vllm":
            pytest.importorskip("vllm")
        if self == VLLM:
            # The stand-ins hide the GPUs from the whole process.
            if "vllm" not in config.option.markexpr:
                pytest.skip("run with `make test-vllm`")
            os.environ.update(vllm_support.ENVIRONMENT)
        return self

    def load(self, folder, engine_arg=None, **settings):
        return load_model(self.settings(folder, engine_arg, **settings))

    def settings(self, folder, engine_arg=None, **settings):
        if self.name == "vllm":
            usual = vllm_support.ENGINE_ARGS if self == VLLM else vllm_support.GPU_ENGINE_ARGS
            # Many engines share the device, and each checks that its share is free.
            settings |= {"engine_arg": usual | (engine_arg or {}), "gpu_mem": 0.1}
        chosen = {"backend": self.name, "device": self.device, "dtype": "float32"}
        return ModelSettings(model=str(folder), **chosen | settings)


TORCH, VLLM = Backend("torch"), Backend("vllm")
VLLM_BACKENDS = [
    pytest.param(VLLM, marks=pytest.mark.vllm),
    pytest.param(Backend("vllm", "cuda"), marks=pytest.mark.cuda),
]
LOCAL_BACKENDS = [TORCH, pytest.param(Backend("torch", "cuda"), marks=pytest.mark.cuda)]
LOCAL_BACKENDS += VLLM_BACKENDS
