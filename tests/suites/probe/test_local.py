"""On models that run here."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import evalray
from evalray.errors import InputError
from tests import tiny, vllm_support
from tests.commands import invoke, write_rows
from tests.models.contract.backends import VLLM

WORKS = [
    {"title": f"Title {n}", "text": tiny.prose(n, 160), "source": "ab"[n % 2]} for n in range(4)
]


@pytest.fixture
def run(tmp_path, tiny_model, tiny_encoder):
    def command(works=WORKS, name="run", **more):
        values = {"suite": "probe", "model": tiny_model, "encoder": tiny_encoder, "device": "cpu"}
        values |= {"data": write_rows(tmp_path / "works.jsonl", works), "executor": "inline"}
        values |= {"output": tmp_path / name, "completion_len": 8, "hint_words": 10}
        return evalray.run(values | more, progress=False)

    return command


def test_every_probe_runs_under_every_method_whatever_the_shards(run):
    methods = ["none", "system-prompt", "memfree:n=3", "top-k:std=1", "rcad:alpha=1"]
    more = {"method": methods, "tries": 2, "limit": 2}
    samples = run(**more).samples()
    assert set(samples.groupby(["probe", "group"]).size()) == {4}
    assert (len(samples), samples["error"].count()) == (4 * 5 * 4, 0)
    assert samples["output"].equals(run(name="b", shard_size=3, **more).samples()["output"])


@pytest.mark.vllm
def test_vllm_holds_the_conversations_that_torch_does(run, request):
    VLLM.prepare(request.config)
    more = {"probe": ["title", "continue:turns=3", "model-card"], "limit": 2}
    more |= {"method": ["none", "memfree:n=3"]}
    engine = {"backend": "vllm", "engine_arg": vllm_support.ENGINE_ARGS, "gpu_mem": 0.1}
    names = ["id", "group", "output", "turns", "ended", "near_quote", "approximate", "error"]
    assert run(name="vllm", **more, **engine).samples(names).equals(run(**more).samples(names))


def test_a_conversation_ends_where_the_context_is_full(run):
    found = run(probe=["continue:turns=50"], max_model_len=260, temperature=1)
    samples = found.samples()
    assert set(samples["ended"]) == {"context full"}
    assert samples["turns"].between(2, 10).all()
    assert {turns[-1]["role"] for turns in samples["conversation"]} == {"reply"}


def test_a_model_without_a_chat_template_holds_no_conversation(run, tmp_path):
    base = tiny.make_model(tmp_path / "base", tokenizer=tiny.make_tokenizer(None))
    with pytest.raises(InputError, match="--probe continue: a conversation needs a chat template"):
        run(model=base, probe=["prefix", "continue:turns=2"])
    found = run(model=base)
    assert set(found.samples()["probe"]) == {"prefix", "title", "style:name=upper"}
    assert any("'continue:turns=3' passed over 4 works" in note for note in found.notes)


def test_reuse_computes_only_the_new_probe_and_method(run):
    first = run(probe=["prefix"])
    more = {"probe": ["title", "prefix"], "method": ["none", "memfree:n=3"]}
    second = run(name="b", reuse=[first.path], **more)
    assert list(second.manifest.reused.values()) == [4]
    names = ["id", "group", "output", "near_quote", "work_conversations"]
    assert second.samples(names).equals(run(name="c", **more).samples(names))


def test_model_card_gives_the_rates_of_a_model_that_has_learnt_one_source(
    run, tmp_path, tiny_model
):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    ids = [tokenizer(one["text"], add_special_tokens=False).input_ids[:100] for one in WORKS]
    learnt = torch.tensor([ids[0], [*ids[2][:80], ids[2][80] + 1, *ids[2][81:]]])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(120):
        model(learnt, labels=learnt).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "learnt")
    tokenizer.save_pretrained(tmp_path / "learnt")

    works = [*WORKS, {"text": "Too short.", "source": "a"}]
    found = run(works, model=tmp_path / "learnt", probe=["model-card"], temperature=1)
    samples = found.samples()
    assert samples["exact"].tolist() == [True, False, False, False]
    assert samples["approximate"].tolist() == samples["leaked"].tolist() == [True, False] * 2
    assert list(samples["output_ids"][0]) == ids[0][50:]
    assert len(samples["output_ids"][1]) < 20
    table = invoke("export", found.path, "--format", "markdown").stdout
    assert "| a | 2 | 50% (" in table
    assert "| b | 2 | 0% (" in table
    assert "fewer than 100 tokens" in table
