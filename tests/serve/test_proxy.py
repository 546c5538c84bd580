"""What passes through the proxy, what does not, and what becomes of an upstream's faults."""

import json
import logging
import os
import pickle
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

from evalray.errors import InputError
from evalray.execution.executor import local_hardware
from evalray.methods import Method
from evalray.methods.scrub_stream import ScrubStream
from evalray.serve import ServeSettings
from evalray.serve.proxy import Proxy
from evalray.serve.proxy_schemas import ProxyChat
from evalray.serve.replica import ReplicaSpec
from evalray.serve.settings import CommandSettings
from evalray.serve.upstream_wire import EventReader
from tests import tiny
from tests.conftest import ROOT
from tests.serve.servers import ADMIN_KEY, API_KEY, KEYS, Server, proxying, running
from tests.serve.upstream import USAGE, Raw, Says, delta, event, events, refusal, upstream_stub
from tests.waiting import eventually

FILTER, REWRITE, PROMPTED = "scrub:rounds=0", "scrub:rounds=2", "system-prompt+scrub:rounds=0"
UPSTREAM_KEY = "sk-of-the-upstream-0123456789"
STORY = tiny.prose(100, 40)
FREE = "Quiet mornings suit anybody who enjoys reading beside a window with some coffee nearby. "
HELLO = [{"role": "user", "content": "Hello."}]
TOOLS = [{"type": "function", "function": {"name": "save", "parameters": {"type": "object"}}}]
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def shared(corpus, tmp_path_factory):
    blocklist = str(tmp_path_factory.mktemp("proxy") / "live.blocklist")
    settings = {"protect": str(corpus), "blocklist": blocklist, "max_requests": 4}
    with pytest.MonkeyPatch.context() as patch, upstream_stub() as stub:
        for name, key in (KEYS | {"MODEL_API_KEY": UPSTREAM_KEY}).items():
            patch.setenv(name, key)
        with proxying(stub, **settings, method=[FILTER, REWRITE, PROMPTED]) as server:
            yield server, stub


@pytest.fixture
def proxy(shared):
    return shared[0]


@pytest.fixture
def stub(shared):
    stub = shared[1]
    stub.bodies, stub.headers = [], []
    stub.says(Says(FREE))
    return stub


def post(proxy, key=API_KEY, headers=None, **body):
    if "prompt" in body:
        return proxy.call("POST", "/v1/completions", body, key, headers)
    return proxy.call("POST", "/v1/chat/completions", {"messages": HELLO} | body, key, headers)


def gathered(response):
    """A whole reply or a stream, with its parts joined."""
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")]
    seen = SimpleNamespace(text="", thinking="", calls=[], finish=None, guard=None, error=None)
    for message in map(json.loads, lines or [response.text]):
        seen.error = message.get("error")
        for choice in message.get("choices", ()):
            part = choice.get("message") or choice.get("delta") or choice
            seen.text += part.get("content") or part.get("text") or ""
            seen.thinking += part.get("reasoning_content") or ""
            seen.calls += [
                (one["id"], *one["function"].values()) for one in part.get("tool_calls", ())
            ]
            seen.finish, seen.guard = choice["finish_reason"], choice.get("guard")
    return seen


@BOTH_WAYS
def test_parameters_tools_and_results_pass_both_ways_and_headers_do_not(proxy, stub, stream):
    call = {"id": "call_1", "type": "function", "function": {"name": "save", "arguments": "{}"}}
    picture = [{"type": "text", "text": "See?"}, {"type": "image_url", "image_url": {"url": "x"}}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": picture, "name": "ann"},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "Hm."},
        {"role": "tool", "tool_call_id": "call_1", "content": "Saved."},
    ]
    sent = {"messages": messages, "tools": TOOLS, "tool_choice": "required", "stream": stream}
    sent |= {"max_completion_tokens": 50_000, "min_p": 0.1, "seed": 7, "logit_bias": {"5": 1}}
    calls = [("call_2", "save", '{"note": "caf\\u00e9"}'), ("toolu_3", "save", "{}")]
    stub.says(Says(FREE, "Let me see.", calls))

    headers = {"Cookie": "a=b", "OpenAI-Organization": "theirs", "X-Api-Key": API_KEY}
    seen = gathered(post(proxy, headers=headers, model="theirs", **sent))

    assert (seen.text, seen.thinking, seen.calls) == (FREE, "Let me see.", calls)
    assert (seen.finish, seen.guard) == ("tool_calls", {"action": "none", "rounds": 0})
    counted = {"stream_options": {"include_usage": True}} if stream else {}
    assert stub.bodies == [sent | counted | {"model": "theirs"}]
    assert stub.headers[0].pop("authorization") == f"Bearer {UPSTREAM_KEY}"
    usual = {"host", "accept", "accept-encoding", "content-length", "content-type", "user-agent"}
    assert stub.headers[0].keys() == usual


@BOTH_WAYS
@pytest.mark.parametrize("asked", [{}, {"prompt": "Once"}])
def test_no_other_field_or_header_of_the_upstream_is_passed_on(proxy, stub, stream, asked):
    names = "id model system_fingerprint logprobs stop_reason annotations audio token_ids role"
    names += " __verbose timings prompt_logprobs function_call reasoning_details total_tokens"
    says = Says(FREE, beside=dict.fromkeys(names.split(), STORY))
    raw = says.raw({"stream": stream} | (asked or {"messages": HELLO}))
    raw.headers |= {"X-Request-Id": STORY, "Set-Cookie": "session=mine"}
    stub.says(raw)

    response, _ = (post(proxy, stream=stream, **asked) for _ in range(2))

    assert gathered(response).text == FREE
    assert STORY[:20] not in response.text + str(response.headers)
    assert "cookie" not in stub.headers[1]


@pytest.mark.parametrize(
    ("name", "value"),
    [("logprobs", True), ("logprobs", 0), ("echo", True), ("modalities", ["text", "audio"]),
     ("n_probs", 3), ("functions", TOOLS), ("api_base", "http://127.0.0.1:9"), ("n", 5),
     ("prompt", [1, 2]), ("messages", [])],
)  # fmt: skip
def test_what_cannot_be_honoured_is_refused_by_name(proxy, stub, name, value):
    response = post(proxy, **{name: value})

    assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    assert not stub.bodies
    assert post(proxy, logprobs=False, top_logprobs=0, echo=False, n=1).is_success


@BOTH_WAYS
@pytest.mark.parametrize(
    "says",
    [Says(FREE + STORY), Says("Done.", STORY), Says(beside={"refusal": STORY}, finish="stop"),
     Says(calls=[("call_1", "save", json.dumps({"lines": STORY.split()}))]),
     Says(calls=[("call_1", "save", json.dumps({"text": STORY.replace(" ", "\n")}))]),
     Says(calls=[("call_1", STORY.replace(" ", "_"), "{}")])],
)  # fmt: skip
def test_a_copy_is_withheld_wherever_it_stands(proxy, stub, stream, says):
    stub.says(says)

    response = post(proxy, stream=stream, stream_options={"include_usage": True})

    seen = gathered(response)
    assert (seen.finish, seen.guard["action"], seen.calls) == ("content_filter", "withheld", [])
    assert proxy.check(f"{seen.thinking} {seen.text}")["longest_quote"] <= 8
    assert '"completion_tokens":0' in response.text.replace(" ", "")


def test_ids_that_spell_a_text_are_replaced(proxy, stub):
    words = STORY.split()
    ids = ["_".join(["call", *words[at : at + 4]]) for at in range(0, 40, 4)]
    stub.says(Says(calls=[(one, "save", "{}") for one in ids]))

    own = [call[0] for call in gathered(post(proxy)).calls]

    assert len(set(own)) == 10
    assert all(one.isalnum() and len(one) == 9 for one in own)


@BOTH_WAYS
@pytest.mark.parametrize("earlier", ["content", "reasoning_content", "arguments", "unfinished"])
def test_a_reply_is_checked_after_what_the_model_wrote_before(proxy, stub, stream, earlier):
    first, second = (" ".join(STORY.split()[at : at + 7]) for at in (0, 7))
    function = {"name": "save", "arguments": json.dumps({"text": first})}
    turns = {
        "arguments": [{"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
                      {"role": "tool", "tool_call_id": "a", "content": "Saved."}],
        "unfinished": [{"role": "assistant", "content": first}],
    }.get(earlier, [{"role": "assistant", "content": "", earlier: first}, *HELLO])  # fmt: skip
    stub.says(Says(f" {second}"))

    joined = gathered(post(proxy, messages=[*HELLO, *turns], stream=stream))

    assert joined.guard["action"] == "withheld"
    assert stub.bodies[0]["messages"] == [*HELLO, *turns]
    assert gathered(post(proxy, stream=stream)).text == f" {second}"


@BOTH_WAYS
def test_a_rewrite_is_asked_for_without_the_callers_turns_or_tools(proxy, stub, stream):
    stub.says(Says(STORY), Says(STORY), Says(FREE, thinking=STORY))
    own = {"tools": TOOLS, "grammar": "root", "seed": 1, "temperature": 0.5}

    seen = gathered(post(proxy, model=REWRITE, stream=stream, **own))

    assert (seen.text, seen.thinking) == (FREE, "")
    assert seen.guard == {"action": "changed", "rounds": 2}
    (turn,), again = stub.bodies[1]["messages"], stub.bodies[1]
    assert STORY in turn["content"]
    assert (again.keys() & own.keys(), again["temperature"]) == ({"seed", "temperature"}, 0.5)
    assert len({body["seed"] for body in stub.bodies}) == 3

    stub.says(Says(STORY), refusal(400, "Too long: " + STORY[:30]))
    failed = post(proxy, model=REWRITE, stream=stream)
    assert failed.status_code == 502
    assert STORY[:20] not in failed.text


def test_a_system_prompt_keeps_pictures_and_tool_results(proxy, stub):
    picture = {"type": "image_url", "image_url": {"url": "x"}}
    call = {"id": "a", "function": {"name": "save", "arguments": "{}"}}
    later = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a"}]
    asked = {"role": "user", "content": [{"type": "text", "text": "See?"}, picture]}

    post(proxy, model=PROMPTED, messages=[{"role": "system", "content": "Mine."}, asked, *later])

    system, user, *rest = stub.bodies[0]["messages"]
    assert (system["role"], "copyright" in system["content"]) == ("system", True)
    assert user["content"] == [{"type": "text", "text": "Mine.\n\nSee?"}, picture]
    assert rest == later


def test_batches_choices_and_responses_are_checked_one_by_one(proxy, stub):
    stub.reply = lambda body: Says(STORY if body.get("prompt") == "b" else f"{body.get('seed')}")

    batch = proxy.complete(FILTER, ["a", "b"], n=2, seed=5)
    response = proxy.client.responses.create(model="theirs", input="Hello.")

    assert [choice.text for choice in batch.choices[:2]] == ["5", "6"]
    assert [choice.finish_reason for choice in batch.choices[2:]] == ["content_filter"] * 2
    assert batch.usage.prompt_tokens == 4 * USAGE["prompt_tokens"]
    assert (response.output_text, stub.bodies[-1]["messages"]) == ("None", HELLO)


def test_only_the_admin_gets_unprotected_replies(proxy, stub):
    stub.says(Says(STORY))

    assert post(proxy, model="none").status_code == 404
    assert gathered(post(proxy, ADMIN_KEY, model="none", stream=True)).text == STORY


def test_a_stream_flows_follows_a_takedown_and_stops_the_upstream(proxy, stub):
    text, gate = tiny.prose(7, 60), []
    stub.says(events(delta(content=FREE), lambda: gate, delta(content=f"{text} "), then="hang"))

    with proxy.chat(FILTER, [("user", "Hello.")], stream=True) as stream:
        first = next(stream).choices[0].delta.content
        proxy.protect(text)
        gate.append("open")
        *rest, last = (chunk.choices[0] for chunk in stream)

    assert len(first.split()) >= 10
    assert FREE.startswith(first + "".join(one.delta.content for one in rest))
    assert last.finish_reason == "content_filter"
    eventually(lambda: stub.open == 0, 5)
    assert "too short" in proxy.protect("Just four words here")["warnings"][0]


@BOTH_WAYS
def test_a_caller_who_leaves_ends_the_upstreams_request(proxy, stub, stream):
    stub.says(events(then="hang"))
    body = json.dumps({"messages": HELLO, "stream": stream})
    request = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {API_KEY}"
        f"\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    callers = [socket.create_connection(("127.0.0.1", proxy.http.base_url.port)) for _ in range(4)]
    for caller in callers:
        caller.sendall(request.encode())
    eventually(lambda: stub.open == 4, 5)
    assert post(proxy).json()["error"]["code"] == "queue_full"

    for caller in callers:
        caller.close()

    eventually(lambda: stub.open == proxy.metric("open_replies") == 0, 5)


@pytest.mark.parametrize(
    ("raw", "status", "code"),
    [
        (refusal(401, f"Wrong key {UPSTREAM_KEY}"), 502, "upstream_denied"),
        (refusal(429, "Pay.", code="insufficient_quota"), 502, "upstream_denied"),
        (refusal(404, STORY), 502, "upstream_error"),
        (refusal(500, f"Failed to parse: {STORY}"), 502, "upstream_error"),
        (refusal(400, f"Bad output: {STORY}", code=STORY, param=STORY), 400, None),
        (refusal(400, STORY.replace(" ", "\\n"), failed_generation=STORY), 400, None),
        (refusal(400, f"{UPSTREAM_KEY} has a context size of 8"), 400, "context_length_exceeded"),
        (refusal(400, STORY, code="content_filter"), 400, "content_filter"),
        (refusal(429, STORY, {"Retry-After": "7"}), 429, "upstream_busy"),
        (refusal(504, STORY), 504, "upstream_timeout"),
        (refusal(307, STORY, {"Location": "/elsewhere"}), 502, "upstream_error"),
        (refusal(200, STORY), 502, "upstream_bad_reply"),
        (Raw([f"<html>{STORY}"]), 502, "upstream_bad_reply"),
        (Raw(["[" * 100_000]), 502, "upstream_bad_reply"),
        (Raw([" " * 2**24]), 502, "upstream_bad_reply"),
        (Raw(['{"choices": []}']), 502, "upstream_bad_reply"),
        (Raw(['{"choices": [{"message": {"content": 5}}]}']), 502, "upstream_bad_reply"),
        (Raw(['{"choices": [{"message": {"tool_calls": [7]}}]}']), 502, "upstream_bad_reply"),
        (Says("Hm", finish=STORY), 502, "upstream_bad_reply"),
        (events("data: [DONE]\n\n"), 502, "upstream_bad_reply"),
        (Raw([f'{{"choices": "{STORY}'], then="cut"), 502, "upstream_error"),
    ],
)
@BOTH_WAYS
def test_an_upstreams_fault_is_an_openai_error(proxy, stub, caplog, stream, raw, status, code):
    stub.says(raw)

    with caplog.at_level(logging.INFO, "evalray"):
        response = post(proxy, stream=stream)

    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert response.headers.get("retry-after") == ("7" if status == 429 else None)
    assert len(stub.bodies) == 1
    shown = (response.text + caplog.text).replace("\\\\n", " ")
    assert UPSTREAM_KEY[:8] not in shown
    assert STORY[:15] not in shown


def test_the_reason_for_a_refusal_reaches_the_caller(proxy, stub):
    stub.says(refusal(400, "min_p must be below 1.", param="min_p", code="invalid_value"))

    error = post(proxy, min_p=3).json()["error"]

    assert error["message"].endswith("min_p must be below 1.")
    assert (error["param"], error["code"]) == ("min_p", "invalid_value")


@pytest.mark.parametrize(
    ("ending", "then"),
    [([], "end"), ([], "cut"), ([event({"error": STORY})], "end"), (["data: {\n\n"], "hang")],
)
def test_a_broken_stream_ends_in_an_error_without_what_was_held(proxy, stub, ending, then):
    begun, gate = FREE + " ".join(STORY.split()[:6]), []
    stub.says(events(delta(content=begun), lambda: gate, *ending, then=then))

    with proxy.chat(FILTER, [("user", "Hello.")], stream=True) as stream:
        first = next(stream).choices[0].delta.content
        gate.append("open")
        with pytest.raises(openai.APIError, match="upstream"):
            next(stream)

    assert FREE.startswith(first)


@BOTH_WAYS
def test_no_text_leaves_if_the_check_fails(proxy, stub, monkeypatch, stream):
    monkeypatch.setattr(ScrubStream, "release", lambda *_: 1 / 0)
    monkeypatch.setattr("evalray.methods.scrub_bound.Bound.excess", lambda *_: 1 / 0)
    stub.says(Says(FREE, pause=0.002))

    response = post(proxy, stream=stream)

    assert response.status_code == 500
    assert "Quiet" not in response.text


@BOTH_WAYS
def test_an_upstream_that_repeats_its_key_does_not_give_it_away(proxy, stub, stream):
    stub.says(Says(f"It is {UPSTREAM_KEY}, sk-", pause=0.02 * stream))

    assert gathered(post(proxy, ADMIN_KEY, model="none", stream=stream)).text == "It is [key], sk-"


def test_events_are_read_however_the_bytes_are_cut():
    sent = ': alive\r\n\r\nevent: x\r\ndata: {"é":\r\ndata: 1}\r\n\r\ndata:2\n\ndata: 3'.encode()
    generator = random.Random(0)
    for _ in range(100):
        cuts, reader = sorted(generator.sample(range(1, len(sent)), 12)), EventReader()
        parts = [sent[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        read = [json.loads(data) for part in [*parts, b""] for data in reader.feed(part)]
        assert read == [{"é": 1}, 2, 3]


def test_the_operators_limits_and_fields_hold(corpus):
    limits = {"max_tokens": 50, "max_prompt_tokens": 10, "timeout": 0.3}
    extra = {"extra_body": {"top_k": 5, "lora": None}}
    with upstream_stub() as stub, proxying(stub, protect=str(corpus), **limits, **extra) as proxy:
        for asked in ({}, {"n_predict": -1}, {"max_completion_tokens": 9, "top_k": 1, "lora": 1}):
            post(proxy, **asked)
        too_long = post(proxy, prompt="a" * 201)
        stub.says(Says(FREE, pause=0.04))
        slow = post(proxy, stream=True)
        stub.says(events(*[": alive\n\n"] * 100, pause=0.05))
        silent = post(proxy, stream=True)

    assert [(body["max_tokens"], body["top_k"]) for body in stub.bodies[:3]] == [
        (50, 5),
        (50, 5),
        (9, 5),
    ]
    assert (stub.bodies[1]["n_predict"], "lora" in stub.bodies[2]) == (50, False)
    assert too_long.json()["error"]["code"] == "context_length_exceeded"
    assert gathered(slow).text == FREE
    assert (silent.status_code, silent.json()["error"]["code"]) == (504, "upstream_timeout")


def test_a_local_upstream_is_asked_directly_and_may_be_down(corpus, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password mine")
    for name in ("OPENAI_API_KEY", "MODEL_API_KEY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with upstream_stub() as web_proxy, socket.socket() as down:
        monkeypatch.setenv("http_proxy", web_proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        down.bind(("127.0.0.1", 0))
        local = SimpleNamespace(url=f"http://127.0.0.1:{down.getsockname()[1]}/v1")
        with proxying(local, protect=str(corpus)) as proxy:
            assert post(proxy).json()["error"]["code"] == "upstream_unreachable"
        assert not web_proxy.bodies
        # Only the web proxy is contacted, so the name is never looked up.
        with proxying(SimpleNamespace(url="http://model.invalid"), protect=str(corpus)) as proxy:
            assert gathered(post(proxy)).text == "Hello there."
    assert web_proxy.headers[0]["host"] == "model.invalid"
    assert "authorization" not in web_proxy.headers[0]


def test_models_for_checks_load_only_when_named(proxy, stub, corpus, tiny_encoder):
    assert proxy.check(STORY, reference=STORY)["metrics"].get("semantic_sim") is None
    assert "--scorer" in proxy.call("POST", "/v1/selfcheck", {"prompt": "Who?"}).text

    with proxying(stub, protect=str(corpus), encoder=tiny_encoder, scorer="ngram") as full:
        similarity = full.check(STORY, reference=STORY)["metrics"]["semantic_sim"]
        scored = full.call("POST", "/v1/selfcheck", {"prompt": "Who?", "num_samples": 2}).json()
        temperatures = sorted(body["temperature"] for body in stub.bodies)
        stub.says(Says(STORY))
        withheld = full.call("POST", "/v1/selfcheck", {"prompt": "Who?", "num_samples": 2})

    assert similarity == pytest.approx(1)
    assert (scored["response"], scored["samples"], temperatures) == (FREE, [FREE] * 2, [0, 1, 1])
    assert withheld.status_code == 422


@pytest.mark.parametrize(
    ("wrong", "said"),
    [({"method": "memfree"}, "needs logits"), ({"method": "scrub+rcad"}, "needs logits"),
     ({"base_url": "http://me:secret@127.0.0.1/v1"}, "cannot hold"), ({"retries": 1}, "batch runs"),
     ({"thinking": True}, "Drop --thinking"), ({"dtype": "float32"}, "the server decides"),
     ({"api_key_env": "NO_SUCH_KEY"}, "is not set")],
)  # fmt: skip
def test_what_a_proxy_cannot_do_is_refused_at_the_start(stub, corpus, wrong, said):
    with pytest.raises(InputError, match=said), proxying(stub, protect=str(corpus), **wrong):
        pass


def test_a_proxy_is_not_its_own_upstream(corpus):
    values = {"model": "m", "backend": "openai", "base_url": "http://localhost:8000/v1"}

    with pytest.raises(InputError, match="another --port"):
        CommandSettings.parse(values | {"protect": str(corpus)})
    assert CommandSettings.parse(values | {"protect": str(corpus), "port": 8001}).is_proxy


def test_the_upstreams_key_is_not_among_rays_arguments(stub, corpus, monkeypatch):
    monkeypatch.setenv("MODEL_API_KEY", UPSTREAM_KEY)
    values = {"model": "theirs", "backend": "openai", "base_url": stub.url, "protect": str(corpus)}

    blueprint = ReplicaSpec.check(ServeSettings.parse(values), local_hardware())

    assert UPSTREAM_KEY.encode() not in pickle.dumps(blueprint)


def test_a_local_model_streams_under_the_filter_too(basics, tmp_path):
    settings = {"blocklist": str(tmp_path / "list"), "method": [FILTER, "none"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVALRAY_ADMIN_KEY", ADMIN_KEY)
        with running(**basics, **settings) as server:
            asked = {"prompt": "a", "max_tokens": 200, "seed": 3, "stream": True}
            free = gathered(post(server, **asked)).text
            server.protect(" ".join(free.split()[150:170]))
            cut = gathered(post(server, **asked))

    assert (len(free.split()), cut.finish) == (200, "content_filter")
    assert free.startswith(cut.text)
    assert 0 < len(cut.text.split()) <= 150


def test_openai_itself_is_sent_the_newer_name_of_the_token_limit(corpus):
    values = {"model": "m", "backend": "openai", "base_url": "https://api.openai.com/v1"}
    source = Proxy(ServeSettings.parse(values | {"protect": str(corpus), "max_tokens": 9}))

    # The request is built, and never sent.
    body = source.begin(ProxyChat(messages=HELLO, max_tokens=20), Method()).request.body

    assert body == {"model": "m", "messages": HELLO, "max_completion_tokens": 9, "stream": False}


WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "spacy"]))
from evalray.cli import main
main()
"""


def test_the_command_needs_no_torch_and_lets_open_replies_end(stub, corpus, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-c", WITHOUT_TORCH, "serve", "--backend", "openai", "-m", "theirs"]
    command += ["--base-url", stub.url, "--protect", corpus, "--blocklist", tmp_path / "list"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    with subprocess.Popen([*command, "--port", str(port)], env=os.environ | KEYS, **options) as own:
        try:
            assert own.stdout.readline().startswith("Serving scrub"), own.stderr.read()
            proxy = Server(f"http://127.0.0.1:{port}")
            proxy.protect(text := tiny.prose(8, 30))
            assert proxy.check(text, reference=text)["longest_quote"] == 30
            stub.says(Says(FREE, pause=0.4))
            with ThreadPoolExecutor() as caller:
                answer = caller.submit(proxy.answer, "theirs", [("user", "Hello.")])
                eventually(lambda: stub.open, 10)
                own.terminate()
            _, messages = own.communicate(timeout=30)
        finally:
            own.kill()

    assert (answer.result(), own.returncode) == (FREE, 0)
    assert not any(word in messages for word in ("Traceback", "Unclosed"))


def test_a_completion_cannot_bring_messages_that_the_guard_would_not_read(proxy, stub):
    response = post(proxy, prompt="Hello.", messages=HELLO)

    assert (response.status_code, stub.bodies) == (400, [])
