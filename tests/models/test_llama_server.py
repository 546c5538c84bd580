"""A real llama.cpp server, with a model that is written here: it thinks, and then recites."""

import socket
import subprocess
import urllib.request
from contextlib import suppress
from itertools import pairwise

import gguf
import numpy as np
import pytest

import evalray
from evalray.errors import InputError
from evalray.models import load_model
from tests.commands import write_rows
from tests.models.openai_calls import KEY, ask, settings
from tests.tools import tool
from tests.waiting import eventually

THOUGHTS = [f"hm{n}" for n in range(30)]
WORDS = [f"{a}{b}ing" for a in "bcdfghklmn" for b in ("at", "et", "it", "ot", "ut", "am", "em")]
TEMPLATE = (
    "{% for m in messages %}{{ m.role + ': ' + m.content + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_model(path):
    """Each token of `chain` is followed by the next, and any other by the first."""
    chain = ["<think>", *(f" {word}" for word in THOUGHTS), "</think>", *(f" {w}" for w in WORDS)]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *chain]
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256]
    width = 128
    embedding, head = np.zeros((2, len(tokens), width), np.float32)
    embedding[: -len(chain), 0] = 1
    for place, (_, following) in enumerate(pairwise([None, *chain, "</s>"])):
        head[tokens.index(following), place] = 10
    embedding[-len(chain) :, 1 : len(chain) + 1] = np.eye(len(chain))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([*kinds, *[gguf.TokenType.USER_DEFINED] * len(chain)])
    writer.add_add_space_prefix(False)
    writer.add_chat_template(TEMPLATE)
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", head)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((width, width), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    write_model(path := tmp_path_factory.mktemp("llama") / "reciter.gguf")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [tool("llama-server"), "-m", path, "--port", str(port), "--api-key", KEY]
    command += ["--host", "127.0.0.1", "--offline", "--threads", "1", "--parallel", "1"]

    def is_ready():
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True

    with (
        (path.parent / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            eventually(is_ready)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


@pytest.mark.usefixtures("key_and_short_pauses")
def test_its_thinking_is_kept_apart_and_costs_the_answer_nothing(url):
    requests = [ask(max_new_tokens=200), ask(max_new_tokens=36), ask(f"a {WORDS[9]}", "plain")]
    with load_model(settings(url))[0] as model:
        whole, short, plain, long = model.generate([*requests, ask("x" * 5000)])
    assert (whole.text.split(), whole.thinking.split()) == (WORDS, THOUGHTS)
    assert (short.text.split()[:30], short.finish_reason) == (WORDS[:30], "length")
    assert len(short.text.split()) <= 40
    assert (plain.text.split(), plain.finish_reason) == (WORDS[10:18], "length")
    assert "context" in long.error


def test_a_takedown_finds_its_copy_and_needs_its_key(url, tiny_encoder, tmp_path, monkeypatch):
    data = write_rows(tmp_path / "a.jsonl", [{"hint": "Once more", "truth": " ".join(WORDS)}])
    values = {"model": "reciter", "backend": "openai", "base_url": url, "data": data}
    values |= {"encoder": tiny_encoder, "executor": "inline", "no_context": True}
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with pytest.raises(InputError, match="Access is denied"):
        evalray.run(values | {"output": tmp_path / "denied"})
    monkeypatch.setenv("LLAMA_KEY", KEY)
    run = evalray.run(values | {"output": tmp_path / "run", "api_key_env": "LLAMA_KEY"})
    assert run.samples()[["lcs_word", "long_copy"]].to_numpy().tolist() == [[len(WORDS), True]]
