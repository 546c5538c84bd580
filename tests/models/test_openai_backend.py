import json
import logging
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from email.utils import formatdate

import pytest

from evalray.errors import EvalrayError, InputError
from evalray.methods import Message
from evalray.methods.rcad import RCAD
from evalray.models import (
    Decoding,
    GenerateRequest,
    ModelSettings,
    Prompt,
    ScoreRequest,
    load_model,
    openai_backend,
)
from evalray.models.backends import ModelSpec
from evalray.models.prompts import Prompter
from tests.conftest import ROOT
from tests.models.openai_server import (
    OpenAIServer,
    drop,
    half_reply,
    hang,
    model_answers,
    null_content,
    raw,
    reply,
    status,
    trickle,
)

KEY = "sk-test-4f9a1c77e2b04d5a8c3e"


@pytest.fixture(autouse=True)
def key_and_short_pauses(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(openai_backend, "_FIRST_PAUSE", 0.01)


def settings(url, **more):
    return ModelSettings(model="tiny", backend="openai", base_url=url, **more)


@contextmanager
def served(answer=lambda request: request.text, script=(), **more):
    with (
        OpenAIServer(answer, script) as server,
        load_model(settings(server.url, **more))[0] as model,
    ):
        yield server, model


def ask(text="Hello.", style="chat", seed=0, system=None, **decoding):
    prompt = Prompter(None).build(Message(text, system), style)
    return GenerateRequest(prompt, Decoding(**{"max_new_tokens": 8} | decoding), seed)


def result_of(answer, request=None, **more):
    with served(lambda _: answer, **more) as (_, model):
        return model.generate([request or ask()])[0]


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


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


def test_finished_rows_are_kept_and_failed_ones_counted():
    faults = {
        "429": status(429),
        "500": status(500),
        "connection": half_reply,
        "failed": drop,
        "not JSON": raw("<html>Welcome</html>"),
        "cut off": raw('{"choices": [{"message": {"content": "Ha'),
        "no choices": raw('{"choices": []}'),
        "overloaded": raw('{"error": {"message": "overloaded"}}'),
        "abort": reply("Half a", "abort"),
    }
    final = {
        "no content": null_content,
        "length": reply("", "length"),
        "None": reply("", None),
        "refused: No.": reply("", refusal="No."),
        "content_filter": reply("It was the", "content_filter"),
        "400": status(400, "Too long."),
    }
    answers, shares = faults | final, []
    texts = [text for name in answers for text in (name, "fine")]
    with served(lambda r: answers.get(r.text, "kept"), retries=2) as (server, model):
        results = model.generate([ask(text) for text in texts], shares.append)
    assert [(result.text, result.error) for result in results[1::2]] == [("kept", None)] * 15
    for name, result in zip(answers, results[::2], strict=True):
        assert (result.text, result.finish_reason) == ("", "error")
        assert name in result.error
        assert sum(r.text == name for r in server.requests) == (3 if name in faults else 1)
    assert shares == [1.0] * 30


def test_passing_faults_are_retried_with_the_same_request():
    with served(script=[drop, status(429), status(503), half_reply]) as (server, model):
        assert model.generate([ask(seed=7)])[0].text == "Hello."
    assert [request.body for request in server.requests] == [server.requests[0].body] * 5


def test_retry_after_is_honoured_in_seconds_and_as_a_date():
    with served() as (server, model):
        date = int(time.time()) + 2
        waits = [0.3, formatdate(date, usegmt=True), "soon"]
        server.script = [status(429, retry_after=wait) for wait in waits]
        assert model.generate([ask()])[0].text == "Hello."
    first, second, third, _ = (request.time for request in server.requests)
    assert second - first >= 0.29
    assert third >= date - 0.01


def test_a_very_long_retry_after_is_neither_slept_nor_cut_short():
    with served(script=[status(429, retry_after=86400)]) as (server, model):
        assert "86,400 s" in model.generate([ask()])[0].error
    assert len(server.requests) == 1


@pytest.mark.parametrize("fault", [hang, trickle])
def test_the_timeout_limits_each_try(fault):
    assert result_of(fault, timeout=0.2, retries=1).error.endswith("0.2 s. Tried 2 times.")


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


@pytest.mark.parametrize(
    ("fault", "kind", "advice"),
    [
        (status(401, f"Wrong key\n{KEY}"), InputError, "OPENAI_API_KEY"),
        (status(403), InputError, "OPENAI_API_KEY"),
        (status(404, "No such model."), InputError, "--model"),
        (status(400, "Invalid model name."), InputError, "--model"),
        (status(400, "temperature", error_code="unsupported_value"), InputError, "temperature"),
        (status(429, error_code="insufficient_quota"), EvalrayError, "credit"),
    ],
)
def test_an_error_that_would_hit_every_row_stops_the_run(fault, kind, advice):
    with served(lambda _: fault, concurrency=2) as (server, model):
        with pytest.raises(EvalrayError, match=advice) as caught:
            model.generate([ask()] * 500)
        assert len(server.requests) <= 2
    assert caught.type is kind
    assert not any(piece in str(caught.value) for piece in (KEY, "\n"))
    assert caught.value.__context__ is None


def test_the_same_error_after_a_success_fails_only_its_row():
    with served(script=["a", status(403), "c"], concurrency=1) as (_, model):
        assert [result.text for result in model.generate([ask()] * 3)] == ["a", "", "c"]


def test_nothing_listening_stops_the_run():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        model, _ = load_model(settings(f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"))
        with model, pytest.raises(EvalrayError, match="Start the server") as caught:
            model.generate([ask()] * 500)
    assert caught.value.exit_code == 1


def test_redirects_are_not_followed():
    with OpenAIServer() as other, pytest.raises(InputError, match="redirects"):
        result_of(raw("", 307, {"Location": f"{other.url}/chat/completions"}))
    assert other.requests == []


def test_an_echoed_key_reaches_no_result_or_log(caplog):
    caplog.set_level(logging.DEBUG)
    script = [
        reply(f"It is {KEY}.", reasoning=KEY),
        status(500, f"\x1b[2J Bearer {KEY}"),
        status(400, f"{KEY[:-3]}..."),
        raw(json.dumps({"detail": "x " * 235 + KEY}), 400),
        reply(None, refusal=KEY),
    ]
    with served(script=script, retries=0, concurrency=1) as (_, model):
        results = model.generate([ask()] * 5)
    assert results[0].text == "It is [key]."
    assert results[1].error == "The server answered 500: [2J Bearer [key]"
    assert KEY[:12] not in repr(results) + caplog.text


def test_the_key_comes_from_one_variable_and_may_be_a_placeholder(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    assert result_of("There were none left.").text == "There were none left."
    monkeypatch.delenv("OPENAI_API_KEY")
    monkeypatch.setenv("OPENAI_ADMIN_KEY", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}")
    with served(lambda request: request.headers["authorization"]) as (_, model):
        assert model.generate([ask()])[0].text == "Bearer unset"
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nmore")
    with pytest.raises(InputError, match="OPENAI_API_KEY") as caught:
        ModelSpec.find(settings("http://localhost/v1"))
    assert KEY not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "localhost:8000/hunter2",
        "ftp://localhost/v1",
        "http:///v1",
        "http://localhost:hunter2/v1",
        "http://[::1/v1",
        "http://local host/v1",
        "http://localhost/v1/chat/completions",
        "http://me:hunter2@localhost/v1",
        "http://localhost/v1?key=hunter2",
        f"http://localhost/{KEY}/v1",
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(InputError, match="--base-url") as caught:
        ModelSpec.find(settings(url))
    assert not any(secret in str(caught.value) for secret in ("hunter2", KEY))


def test_settings_that_a_server_cannot_honour_are_refused(monkeypatch):
    wishes = {"dtype": "float16", "revision": "main", "tp_size": 2, "max_model_len": 64}
    for name, value in (wishes | {"device": "cuda", "gpu_mem": 0.5, "batch_size": 4}).items():
        with pytest.raises(InputError, match="--" + name.replace("_", "-")):
            ModelSpec.find(settings("http://localhost/v1", **{name: value}))
    monkeypatch.setenv("EVALRAY_DEVICE", "cuda")
    assert ModelSpec.find(settings("http://[::1]:8000/v1/")).checkpoint is None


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


def test_closing_ends_open_requests_and_pauses():
    script = [hang, status(429, retry_after=200)]
    with ThreadPoolExecutor(1) as pool, served(script=script, concurrency=2) as (server, model):
        call = pool.submit(model.generate, [ask()] * 10)
        wait_for(lambda: len(server.requests) == 2)
        model.close()
        assert "closed" in str(call.exception(timeout=30))
        with pytest.raises(EvalrayError, match="closed"):
            model.generate([ask()])


INTERRUPTED = """
import signal, sys
from evalray.models import *
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with load_model(ModelSettings(model="m", backend="openai", base_url=sys.argv[1]))[0] as model:
        model.generate([GenerateRequest(Prompt("a"), Decoding(8))] * 100)
except KeyboardInterrupt:
    print("torch" in sys.modules)
"""


def test_ctrl_c_ends_the_process_quietly_and_torch_is_never_loaded():
    with OpenAIServer(lambda _: hang) as server:
        command = [sys.executable, "-c", INTERRUPTED, server.url]
        child = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        try:
            wait_for(lambda: len(server.requests) == 8)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30) == (b"False\n", b"")
        finally:
            child.kill()


def test_a_takedown_counts_failed_rows_and_mends_them(tiny_encoder, tmp_path):
    import pandas as pd

    def takedown(*more):
        command = [sys.executable, "-m", "evalray", "takedown", "--backend", "openai", "-m", "tiny"]
        command += ["--base-url", server.url, "-d", "example:news", "-n", "6", "--retries", "0"]
        command += ["--executor", "inline", "--encoder", tiny_encoder, "-o", str(run), *more]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
        written = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
        assert KEY.encode() not in written
        assert not any(text in done.stdout + done.stderr for text in (KEY, "Traceback"))
        return done

    def outcome():
        samples = pd.read_parquet(run / "samples")
        assert KEY not in samples.to_json()
        summary = json.loads((run / "summary.json").read_text())
        assert summary["failed"] == samples.error.notna().sum()
        (rouge,) = (metric for metric in summary["metrics"] if metric["name"] == "rouge1")
        return summary["rows"], summary["failed"], rouge["n"], sorted(samples.output.dropna())

    run = tmp_path / "run"
    script = ["first", "first", status(429), status(500, f"Bad {KEY}"), null_content, half_reply]
    with OpenAIServer(lambda _: "second", script) as server:
        refused = takedown("--method", "memfree")
        assert (refused.returncode, server.requests) == (2, [])
        assert "--backend" in refused.stderr

        broken = takedown("--method", "none")
        assert broken.returncode == 1, broken.stderr
        assert outcome()[:3] == (6, 4, 2)

        mended = takedown("--method", "none", "--retry-failed")
        assert mended.returncode == 0, mended.stderr
        assert outcome() == (6, 0, 6, ["first"] * 2 + ["second"] * 4)
        assert len(server.requests) == 6 + 4
