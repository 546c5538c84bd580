"""Servers that fail, and calls that are cut short."""

import json
import math
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest

from evalray.errors import EvalrayError, InputError
from evalray.models import ScoreRequest, load_model, openai_backend
from tests.commands import invoke
from tests.conftest import ROOT
from tests.models.openai_calls import KEY, ask, result_of, served, settings
from tests.models.openai_server import (
    OpenAIServer,
    drop,
    half_reply,
    hang,
    null_content,
    raw,
    reply,
    status,
    trickle,
)
from tests.waiting import eventually

pytestmark = pytest.mark.usefixtures("key_and_short_pauses")


def test_finished_rows_are_kept_and_failed_ones_counted():
    faults = {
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
        "400": status(400, "Too long."),
    }
    answers, shares = faults | final, []
    texts = [text for name in answers for text in (name, "fine")]
    with served(lambda r: answers.get(r.text, "kept"), retries=2) as (server, model):
        results = model.generate([ask(text) for text in texts], shares.append)
    assert [(result.text, result.error) for result in results[1::2]] == [("kept", None)] * 12
    for name, result in zip(answers, results[::2], strict=True):
        assert (result.text, result.finish_reason) == ("", "error")
        assert name in result.error
        assert sum(r.text == name for r in server.requests) == (3 if name in faults else 1)
    assert shares == [1.0] * 24


def test_passing_faults_are_retried_with_the_same_request():
    with served(script=[drop, status(429), status(503), half_reply]) as (server, model):
        assert model.generate([ask(seed=7)])[0].text == "Hello."
    assert [request.body for request in server.requests] == [server.requests[0].body] * 5


def test_retry_after_is_honoured_in_seconds_and_as_a_date(monkeypatch):
    monkeypatch.setattr(openai_backend, "LONGEST_PAUSE", 30)
    with served() as (server, model):
        date = math.ceil(time.time() + 0.4)
        waits = [0.1, formatdate(date, usegmt=True), "soon"]
        server.script = [status(429, retry_after=wait) for wait in waits]
        assert model.generate([ask()])[0].text == "Hello."
    first, second, third, _ = (request.time for request in server.requests)
    assert second - first >= 0.09
    assert third >= date - 0.01


def test_a_rate_limit_holds_back_every_request_and_uses_up_no_tries(monkeypatch, caplog):
    monkeypatch.setattr(openai_backend.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(openai_backend, "LONGEST_PAUSE", 30)
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "0.5s"}]
    quota = raw(json.dumps([{"error": {"message": "Over quota.", "details": details}}]), 429)
    both_open = threading.Barrier(2, timeout=30)

    def answer(request):
        place = server.requests.index(request)
        if place < 2:
            both_open.wait()
        if place == 1:
            eventually(lambda: "waits" in caplog.text)
        return quota if place == 0 else status(429) if 2 <= place < 7 else "ok"

    with served(answer, concurrency=2, retries=1) as (server, model):
        assert [one.text for one in model.generate([ask(str(n)) for n in range(6)])] == ["ok"] * 6
    assert min(later.time for later in server.requests[2:]) - server.requests[0].time >= 0.49


def test_a_rate_limit_that_never_lifts_fails_the_rows_without_a_wait_for_each():
    with served(lambda _: status(429), concurrency=1) as (server, model):
        results = model.generate([ask(str(n)) for n in range(20)])
    assert all("rate limit outlasted --retries" in one.error for one in results)
    assert [request.text for request in server.requests][-19:] == [str(n) for n in range(1, 20)]


def test_first_rows_that_all_get_one_4xx_stop_the_run():
    def unwilling(request):
        return status(400, f"Your region is not served. Request id: {uuid.uuid4()}")

    with served(unwilling, concurrency=2) as (server, model):
        with pytest.raises(InputError, match=r"first rows all.*region is not served"):
            model.generate([ask(str(n)) for n in range(500)])
        assert len(server.requests) < 50


def test_samples_of_one_bad_prompt_do_not_stop_the_run():
    texts = ["bad"] * 20 + ["good"]
    with served(lambda r: status(400) if r.text == "bad" else "ok", concurrency=1) as (_, model):
        assert [one.text for one in model.generate(list(map(ask, texts)))] == [""] * 20 + ["ok"]


def test_a_very_long_retry_after_is_neither_slept_nor_cut_short():
    with served(script=[status(429, retry_after=86400)]) as (server, model):
        assert "86,400 s" in model.generate([ask()])[0].error
    assert len(server.requests) == 1


@pytest.mark.parametrize("fault", [hang, trickle])
def test_the_timeout_limits_each_try(fault):
    assert result_of(fault, timeout=0.2, retries=1).error.endswith("0.2 s. Tried 2 times.")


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
        assert len(server.requests) <= 4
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


def test_closing_ends_every_threads_open_requests_and_pauses(caplog):
    script = [hang, trickle, status(503, retry_after=200), status(429, retry_after=200)]
    with ThreadPoolExecutor(3) as pool, served(lambda _: hang, script, concurrency=4) as both:
        server, model = both
        calls = [pool.submit(model.generate, [ask()] * 4)]
        eventually(lambda: len(server.requests) == 4)
        calls.append(pool.submit(model.generate, [ask()] * 100))
        calls.append(pool.submit(model.score_by_echo, [ScoreRequest((1, 2))] * 100))
        eventually(lambda: all(call.running() for call in calls))
        model.close()
        for call in calls:
            with pytest.raises(EvalrayError, match="closed"):
                call.result(timeout=30)
        with pytest.raises(EvalrayError, match="closed"):
            model.generate([ask()])
    assert len(server.requests) == 4
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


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


@pytest.mark.slow
def test_ctrl_c_ends_the_process_quietly_and_torch_is_never_loaded():
    with OpenAIServer(lambda _: hang) as server:
        command = [sys.executable, "-c", INTERRUPTED, server.url]
        child = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        try:
            eventually(lambda: len(server.requests) == 8)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=30) == (b"False\n", b"")
        finally:
            child.kill()


def test_a_takedown_counts_failed_rows_and_mends_them(tiny_encoder, tmp_path, caplog):
    import pandas as pd

    def takedown(*more):
        command = ["takedown", "--backend", "openai", "-m", "tiny"]
        command += ["--base-url", server.url, "-d", "example:news", "-n", "6", "--retries", "0"]
        done = invoke(*command, "--executor", "inline", "--encoder", tiny_encoder, "-o", run, *more)
        written = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
        assert KEY.encode() not in written
        assert KEY not in done.output + caplog.text
        assert isinstance(done.exception, SystemExit | None)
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
        assert (refused.exit_code, server.requests) == (2, [])
        assert "--backend" in refused.stderr

        broken = takedown("--method", "none")
        assert broken.exit_code == 1, broken.stderr
        assert outcome()[:3] == (6, 4, 2)

        mended = takedown("--method", "none", "--retry-failed")
        assert mended.exit_code == 0, mended.stderr
        assert outcome() == (6, 0, 6, ["first"] * 2 + ["second"] * 4)
        assert len(server.requests) == 6 + 4
