"""Adapters, remote code, encoder-decoders, and models that cannot be had."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import transformers

from evalray.errors import EvalrayError, InputError
from evalray.models import Decoding, GenerateRequest, ScoreRequest
from tests import tiny
from tests.models.contract import reference, zoo


def test_facts_say_what_ran(backend, load):
    facts = load("llama").model.facts

    assert (facts["backend"], facts["device"]) == (backend.name, backend.device)
    assert facts["dtype"] == "float32"


def test_an_adapter_is_applied(backend, load):
    from peft import PeftModel

    half = backend.name == "vllm" and backend.device == "cuda"
    subject = load("adapter", dtype="bfloat16") if half else load("adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained(Path(subject.folder, "base"))
    request = subject.request(tiny.prose(0, 20), ignore_end=True)
    ids = request.prompt.ids
    unadapted = reference.logits_after(base, ids[:1], ids[1:-1]).log_softmax(1)
    adapted = PeftModel.from_pretrained(base, subject.folder).eval()

    (result,), (score,) = (
        subject.model.generate([request]),
        subject.model.score([ScoreRequest(ids)]),
    )

    def distance(logprobs):
        return (logprobs[range(len(ids) - 1), ids[1:]] - torch.tensor(score.logprobs)).abs().mean()

    wanted = reference.logits_after(adapted, ids[:1], ids[1:-1]).log_softmax(1)
    assert distance(wanted) < distance(unadapted) / 4
    if not half:
        reference.assert_greedy(adapted, subject.tokenizer, request, result)
        reference.assert_score(adapted, ScoreRequest(ids), score)


def test_remote_code_runs_only_when_trusted(backend, load, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)
    zoo.remote_code(tmp_path)
    usual = load("llama")
    request = usual.request(tiny.prose(0, 9), count=4)

    with pytest.raises(InputError, match="--trust-remote-code"):
        backend.load(tmp_path)
    assert not (tmp_path / "ran").exists()

    with backend.load(tmp_path, trust_remote_code=True)[0] as model:
        usual.assert_greedy([request], model.generate([request]))
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["model.layers.1.mlp.down_proj.weight", "lm_head.weight"])
def test_missing_weights_are_not_made_up(backend, tmp_path, name):
    zoo.llama(tmp_path)
    with zoo.weights_of(tmp_path) as weights:
        del weights[name]

    with pytest.raises(EvalrayError, match=name):
        backend.load(tmp_path)


@pytest.mark.parametrize("form", ["declared", "sidecar"])
def test_scales_are_never_dropped(backend, tmp_path, form):
    if (backend.name, backend.device) == ("vllm", "cuda"):
        pytest.skip("vLLM may apply them")
    zoo.llama(tmp_path)
    with zoo.weights_of(tmp_path) as weights:
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            scale = weights[f"{name}_scale"] = weights[name].abs().max() / 448
            weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    if form == "declared":
        method = {"quant_method": "modelopt", "quant_algo": "FP8"}
        zoo.update_json(tmp_path / "config.json", quantization_config=method)

    with pytest.raises(EvalrayError, match=r"weight_scale|modelopt"):
        backend.load(tmp_path)


@pytest.mark.parametrize("name", ["layers.2.mlp.up_proj.weight", "layers.0.self_attn.q_proj.bias"])
def test_weights_are_not_left_over(backend, tmp_path, name):
    zoo.llama(tmp_path)
    with zoo.weights_of(tmp_path) as weights:
        weights[f"model.{name}"] = torch.ones(128)

    with pytest.raises(EvalrayError, match=name[:8]):
        backend.load(tmp_path)


def test_a_saved_head_is_used_though_the_config_says_tied(backend, load, tmp_path):
    zoo.llama(tmp_path)
    zoo.update_json(tmp_path / "config.json", tie_word_embeddings=True)
    request = ScoreRequest(tuple(range(4, 20)))

    with backend.load(tmp_path)[0] as model:
        reference.assert_score(load("llama").network, request, model.score([request])[0])


def test_an_encoder_decoder_judges_on_torch_and_is_refused_by_vllm(backend, load):
    if backend.name == "vllm":
        with pytest.raises(InputError, match=r"encoder-decoder.*--backend torch"):
            load("t5")
        return
    subject = load("t5")
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(subject.folder).eval()
    prompts = [subject.tokenizer.plain(tiny.prose(seed, 5 + 20 * seed)) for seed in range(2)]
    verdict = tuple(subject.tokenizer.encode_texts([" seven pears"])[0])

    results = subject.model.generate([GenerateRequest(prompt, Decoding(5)) for prompt in prompts])
    scores = subject.model.score([ScoreRequest(p.ids + verdict, len(p.ids)) for p in prompts])

    for prompt, result, score in zip(prompts, results, scores, strict=True):
        ids = torch.tensor([prompt.ids])
        wanted = stock.generate(ids, max_new_tokens=5, do_sample=False)[0, 1:].tolist()
        assert list(result.token_ids) == [token for token in wanted if token != 1]
        logprobs = stock(ids, labels=torch.tensor([verdict])).logits[0].log_softmax(1)
        own = logprobs[range(len(verdict)), verdict].tolist()
        assert score.logprobs == pytest.approx(own, abs=reference.TOLERANCE)


class Hub(BaseHTTPRequestHandler):
    """Answers as the Hugging Face hub answers someone who has not logged in."""

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "/gated/" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


# In a process of its own, since the hub's address is read on import.
LOAD = """
import sys
from evalray.errors import InputError
from evalray.models import ModelSettings, load_model

for name in ("harbour/gated", "harbour/mispelt"):
    try:
        load_model(ModelSettings(model=name, backend=sys.argv[1], device=sys.argv[2]))
    except InputError as error:
        print(error)
"""


def test_a_gated_or_misspelt_model_gets_one_clear_line(backend, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path}
        command = [sys.executable, "-c", LOAD, backend.name, backend.device]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        hub.shutdown()

    assert (done.returncode, done.stderr) == (0, "")
    gated, misspelt = done.stdout.splitlines()
    assert "'harbour/gated' is gated" in gated
    assert "hf auth login" in gated
    assert "'harbour/mispelt'" in misspelt
    assert "spelling" in misspelt
