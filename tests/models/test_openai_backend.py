import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from evalray.errors import InputError
from evalray.methods import Message
from evalray.methods.rcad import RCAD
from evalray.models import (
    Decoding,
    GenerateRequest,
    ModelSettings,
    Prompt,
    ScoreRequest,
    openai_backend,
)
from evalray.models.backends import ModelSpec
from tests.models.openai_calls import KEY, ask, result_of, served
from tests.models.openai_server import (
    model_answers,
    reply,
    status,
)

pytestmark = pytest.mark.usefixtures("key_and_short_pauses")


def test_every_decoding_value_is_sent():
    sampled = ask(system="Be brief.", seed=2**62 + 5, temperature=0.7, top_p=0.9, stop=("\n",))
    with served(concurrency=1) as (server, model):
        results = model.generate([sampled, ask("Once", "plain")])
        assert model.facts == {"backend": "openai"}
    assert [result.text for result in results] == ["Hello.", "Once"]
    chat, plain = server.requests
    common = {"model": "tiny", "max_tokens": 8, "repetition_penalty": 1}
    common |= {"frequency_penalty": 0, "presence_penalty": 0}
    assert chat.body == common | {
        "messages": list(sampled.prompt.turns),
        "chat_template_kwargs": {"enable_thinking": False},
        "reasoning_effort": "none",
        "temperature": 0.7,
        "top_p": 0.9,
        "top_k": -1,
        "min_p": 0,
        "seed": 5,
        "stop": ["\n"],
    }
    assert plain.body == common | {"prompt": "Once", "temperature": 0, "top_p": 1, "seed": 0}
    assert (chat.path, plain.path) == ("/v1/chat/completions", "/v1/completions")
    assert chat.headers["authorization"] == f"Bearer {KEY}"


def test_fields_that_a_server_rejects_are_learnt_once():
    def strict(request):
        for name in ("repetition_penalty", "chat_template_kwargs"):
            if name in request.body:
                return status(400, f"Unknown parameter: '{name}'.")
        if "max_tokens" in request.body:
            return status(400, "'max_tokens' is not supported. Use 'max_completion_tokens'.")
        return f"limit {request.body['max_completion_tokens']}"

    with served(strict, concurrency=1, retries=0) as (server, model):
        assert [result.text for result in model.generate([ask()] * 3)] == ["limit 8"] * 3
    assert len(server.requests) == 3 + 3


def test_a_field_that_is_left_out_is_named_once(caplog, monkeypatch):
    def seedless(request):
        return status(400, "Unknown fields: seed, stop.") if "seed" in request.body else "ok"

    monkeypatch.setattr(openai_backend.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(openai_backend.logger, "propagate", False)
    with served(seedless) as (_, model):
        results = model.generate([ask(temperature=1, stop=(".",))] * 20)
    assert [result.text for result in results] == ["ok"] * 20
    (warning,) = caplog.messages
    assert "rejects seed, so" in warning
    assert "--seed" in warning


def test_a_long_prompt_fails_alone_and_changes_no_other_request():
    complaint = status(400, "'max_tokens' or 'max_completion_tokens' is too large.")
    with served(lambda r: complaint if r.text == "long" else "ok", concurrency=1) as (
        server,
        model,
    ):
        long, short = model.generate([ask("long"), ask("short")])
    assert "too large" in long.error
    assert (short.text, server.requests[-1].body["max_tokens"]) == ("ok", 8)


def test_a_real_model_gives_its_own_greedy_text_and_seeded_samples(tiny_model):
    import torch
    from transformers import AutoModelForCausalLM

    local = ModelSpec.find(ModelSettings(model=tiny_model)).prompter()
    network = AutoModelForCausalLM.from_pretrained(tiny_model)
    with served(model_answers(tiny_model)) as (_, model):
        for style in ("chat", "plain"):
            ids = list(local.build(Message("the old ferry"), style).ids)
            for _ in range(8):
                ids.append(int(network(torch.tensor([ids])).logits[0, -1].argmax()))
            (result,) = model.generate([ask("the old ferry", style)])
            assert (result.text, result.finish_reason) == (
                local.tokenizer.decode(ids[-8:]),
                "length",
            )
        first, again, other = model.generate([ask(seed=s, temperature=1) for s in (1, 1, 2)])
    assert first.text == again.text != other.text


def test_concurrency_is_bounded_across_threads():
    together = threading.Barrier(3, timeout=30)

    def answer(request):
        together.wait()
        time.sleep(0.02)
        return request.text

    batches = [[f"{thread}.{row}" for row in range(6)] for thread in range(4)]
    with served(answer, concurrency=3) as (server, model), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda texts: model.generate([ask(t) for t in texts]), batches))
    assert [[result.text for result in batch] for batch in results] == batches
    assert server.peak == 3


HIDDEN = {"completion_tokens_details": {"reasoning_tokens": 8}}


@pytest.mark.parametrize(
    ("answer", "text", "thinking", "finish"),
    [
        (reply(""), "", None, "stop"),
        (reply(" a b", "length"), " a b", None, "length"),
        (reply("a", "eos_token"), "a", None, "stop"),
        (reply("a\ud83d"), "a\ufffd", None, "stop"),
        (reply([{"type": "text", "text": "a"}]), "a", None, "stop"),
        (reply("Yes", reasoning_content="Hm"), "Yes", "Hm", "stop"),
        (reply("Yes", reasoning="Hm"), "Yes", "Hm", "stop"),
        (reply("<think>Hm</think>\n\nYes"), "Yes", "Hm", "stop"),
        (reply("Hm</think>\n\nYes"), "Yes", "Hm", "stop"),
        (reply("Use <think>x</think>"), "Use <think>x</think>", None, "stop"),
        (reply("<think>Hm", "length"), "", "Hm", "unfinished_thinking"),
        (reply(None, "length", reasoning="Hm"), "", "Hm", "unfinished_thinking"),
        (reply("", "length", usage=HIDDEN), "", None, "unfinished_thinking"),
    ],
)
def test_replies_are_read(answer, text, thinking, finish):
    result = result_of(answer)
    assert (result.text, result.thinking, result.finish_reason) == (text, thinking, finish)
    assert bool(result.error) == (finish == "unfinished_thinking")


def test_stop_strings_apply_to_the_answer_only():
    with served(lambda _: reply("<think>a.b</think>c.d", "length"), thinking=True) as (
        server,
        model,
    ):
        (result,) = model.generate([ask(stop=(".",))])
    assert (result.text, result.thinking, result.finish_reason) == ("c", "a.b", "stop")
    assert "stop" not in server.requests[0].body
    assert result_of(reply("", reasoning="a"), ask(stop=(".",))).error


def test_what_needs_logits_is_refused_before_any_request():
    requests = [ask(ignore_end=True), ask(top_k=5), ask(logprobs=0)]
    requests += [GenerateRequest(Prompt("a"), Decoding(8), method=RCAD())]
    requests += [GenerateRequest(Prompt("a"), Decoding(8), second_prompt=Prompt("b"))]
    with served() as (server, model):
        for request in requests:
            with pytest.raises(InputError, match="--backend torch"):
                model.generate([ask(), request])
        with pytest.raises(InputError, match="--backend torch"):
            model.score([ScoreRequest((1, 2))])
    assert server.requests == []
