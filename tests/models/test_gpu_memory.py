"""What the torch back end decides for a GPU, whose memory is stood in for."""

import json
from contextlib import closing
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from evalray.errors import EvalrayError
from evalray.models import Decoding, GenerateRequest, ModelSettings, Prompt, backends
from evalray.models.backends import ModelSpec
from evalray.models.judge import JudgeSettings, JudgeSpec
from evalray.models.torch_backend import batched, loading
from evalray.suites.base import Worker
from evalray.suites.selfcheck.settings import SelfcheckSettings
from evalray.suites.selfcheck.suite import SelfcheckSuite
from evalray.suites.stages import leave_room
from tests import tiny

GIB = 2**30
# Llama 3 8B in bfloat16: its weights, and the shape of its cache.
WEIGHTS = 16_060_522_496
LLAMA = {"num_hidden_layers": 32, "num_key_value_heads": 8, "head_dim": 128}


class Gpus:
    """Equal cards, on which each model that is loaded takes the memory of an 8B Llama."""

    def __init__(self, monkeypatch, gib, family="llama"):
        self.total, self.allocated, self.family = int(gib * GIB), 0, family
        monkeypatch.setattr(backends, "local_gpus", lambda: 2)
        monkeypatch.setattr(loading, "load_network", self.load)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: self.allocated)
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: self.reserved)
        monkeypatch.setattr(
            torch.cuda, "mem_get_info", lambda _: (self.total - self.reserved, self.total)
        )

    @property
    def reserved(self):
        """torch keeps some memory that no tensor uses."""
        return self.allocated * 21 // 20

    def load(self, checkpoint, dtype, device, settings):
        self.allocated += WEIGHTS // settings.tp_size
        with torch.device("meta"):
            config = AutoConfig.for_model(self.family, **LLAMA)
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def cache_tokens(model):
    with closing(model):
        return model._engine.runner.budget.cache_tokens


def settings_for(folder, **settings):
    return ModelSettings(model=folder, backend="torch", **settings)


@pytest.mark.parametrize(
    ("gib", "settings", "for_judge", "for_model"),
    [
        # The judge's weights nearly fill its share, so it gets an eighth of that share.
        pytest.param(39.4, {}, 12_100, 29_100, id="A100-40"),
        pytest.param(44.4, {}, 17_200, 44_500, id="L40S"),
        pytest.param(79.2, {}, 102_700, 151_400, id="H100"),
        pytest.param(79.2, {"gpus_per_worker": 0.5}, 12_200, 29_700, id="half an H100"),
        pytest.param(39.4, {"tp_size": 2}, 101_800, 150_200, id="two A100-40"),
    ],
)
def test_an_8b_model_and_an_8b_judge_each_get_a_cache_from_their_own_share(
    tiny_model, monkeypatch, gib, settings, for_judge, for_model
):
    Gpus(monkeypatch, gib)
    beside = settings_for(tiny_model, **settings)
    judge = JudgeSpec.find(JudgeSettings(judge=tiny_model), beside)
    spec = leave_room(ModelSpec.find(beside), "cuda", {"--judge-gpu-mem": judge.gpu_mem})

    assert cache_tokens(judge.load("cuda", 1).model) == pytest.approx(for_judge, abs=100)
    assert cache_tokens(spec.load("cuda")[0]) == pytest.approx(for_model, abs=100)


@pytest.mark.parametrize(("gib", "share", "tokens"), [(22.5, 0.4, 6_900), (16, 0.9, 6_400)])
def test_weights_over_their_share_still_get_a_cache_within_the_free_memory(
    tiny_model, monkeypatch, gib, share, tokens
):
    Gpus(monkeypatch, gib)
    model, _ = ModelSpec.find(settings_for(tiny_model, gpu_mem=share)).load("cuda")
    assert cache_tokens(model) == pytest.approx(tokens, abs=100)


@pytest.mark.parametrize(("batch_size", "warnings"), [(None, 1), (2, 0)])
def test_a_cache_that_holds_few_rows_says_so_once(tiny_model, monkeypatch, batch_size, warnings):
    # Three rows of 64 tokens.
    monkeypatch.setattr(loading, "_CPU_CACHE_BYTES", 3 * 64 * 256)
    monkeypatch.setattr(batched.logger, "warning", warn := Mock())
    with ModelSpec.find(settings_for(tiny_model, batch_size=batch_size)).load("cpu")[0] as model:
        model.generate([GenerateRequest(Prompt("", (5 + k, 9)), Decoding(2)) for k in range(9)])
    assert ["only 3 at a time" in call.args[0] for call in warn.call_args_list] == [True] * warnings


def test_a_model_that_cannot_be_batched_says_so_on_a_gpu_alone(tmp_path, monkeypatch, caplog):
    Gpus(monkeypatch, 80, family="opt")
    monkeypatch.setattr(loading.logger, "handlers", [caplog.handler])
    spec = ModelSpec.find(settings_for(tiny.make_model(tmp_path)))
    spec.load("cpu")[0].close()
    assert not caplog.text
    spec.load("cuda")[0].close()
    assert "one row at a time" in caplog.text


@pytest.mark.parametrize(
    ("dtype", "has_bfloat16", "advice"),
    [
        ("float32", True, r"--dtype bfloat16\.$"),
        ("float32", False, "--dtype float16"),
        ("bfloat16", True, r"Raise --tp-size\.$"),
    ],
)
def test_a_model_that_does_not_fit_gets_advice_that_its_gpu_can_follow(
    tiny_model, monkeypatch, dtype, has_bfloat16, advice
):
    def run_out(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(backends, "local_gpus", lambda: 1)
    monkeypatch.setattr(loading, "read_weights", run_out)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    settings = settings_for(tiny_model, dtype=dtype)
    with pytest.raises(EvalrayError, match=advice):
        ModelSpec.find(settings).load("cuda")
    with pytest.raises(EvalrayError, match=r"--tp-size\. Or use CPUs, with --judge-gpu-mem 0\.$"):
        JudgeSpec.find(JudgeSettings(judge=tiny_model), settings).load("cuda", 1)


@pytest.mark.parametrize(
    ("data", "lengths", "settings", "share"),
    [
        pytest.param({}, [5], {}, 0.3, id="beside a model"),
        pytest.param({}, [5], {"gpus_per_worker": 0.5}, 0.15, id="on half a GPU"),
        pytest.param({}, [5, 9], {}, 0.15, id="beside another judge"),
        pytest.param({}, ["5,gpu_mem=0.2"], {}, 0.2, id="with a share of its own"),
        pytest.param({"response": "Yes.", "samples": ["No."]}, [5], {}, 0.9, id="alone"),
    ],
)
def test_a_selfcheck_judge_keeps_to_the_share_that_the_model_leaves(
    tiny_model, tmp_path, monkeypatch, data, lengths, settings, share
):
    Gpus(monkeypatch, 80)
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Who?"} | data))
    scorers = [f"prompt:model={tiny_model},max_tokens={length}" for length in lengths]
    given = {"model": tiny_model, "backend": "torch", "data": str(path), "scorer": scorers}
    suite = SelfcheckSuite(SelfcheckSettings.parse(given | settings))
    list(suite.rows())
    suite.prepare()
    (stage,) = suite.stages()
    monkeypatch.setattr(loading, "load_network", load := Mock(wraps=loading.load_network))

    stage.load(Worker("cuda", 1, print))
    stage.close()

    assert load.call_args_list[0].args[-1].gpu_mem == pytest.approx(share)
