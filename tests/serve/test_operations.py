"""Keys, limits, health and metrics, and what is refused before anything starts."""

import asyncio
import socket
from contextlib import ExitStack

import httpx2
import openai
import pytest
import yaml

from evalray.serve import ServeSettings
from evalray.serve.errors import ApiError
from evalray.serve.schemas import CompletionRequest
from tests.commands import invoke
from tests.conftest import ROOT
from tests.serve.servers import ADMIN_KEY, API_KEY, SLOW, running
from tests.waiting import eventually

TEXT = {"text": "a b c"}


@pytest.mark.parametrize(
    ("verb", "path", "statuses"),
    [
        ("GET", "/v1/models", [401, 401, 200, 200]),
        ("GET", "/metrics", [401, 401, 200, 200]),
        ("POST", "/v1/check", [401, 401, 200, 200]),
        ("POST", "/v1/blocklist", [401, 401, 403, 200]),
        ("DELETE", "/v1/blocklist/nothing", [401, 401, 403, 404]),
        ("GET", "/v1/nothing", [401, 401, 404, 404]),
        ("GET", "/v1/completions", [401, 401, 405, 405]),
        ("GET", "/assets/base.html.j2", [404] * 4),
        *(("GET", path, [200] * 4) for path in ("/", "/docs", "/openapi.json", "/healthz")),
    ],
)
def test_each_route_asks_for_its_key(server, verb, path, statuses):
    keys = (None, API_KEY[:-1], API_KEY, ADMIN_KEY)

    responses = [server.call(verb, path, TEXT if verb == "POST" else None, key) for key in keys]

    assert [response.status_code for response in responses] == statuses
    assert all(response.json()["error"]["message"] for response in responses if response.is_error)


def test_with_no_key_only_this_machine_is_answered_and_no_web_page_gets_in(basics, tmp_path):
    renamed = {"Host": "pages.example"}
    with running(**basics, blocklist=str(tmp_path / "live.blocklist")) as server:
        assert server.call("POST", "/v1/check", TEXT, key=None).status_code == 200
        assert server.call("POST", "/v1/check", TEXT, headers=renamed).status_code == 403
        assert server.call("POST", "/v1/blocklist", TEXT, key=None).status_code == 403
        form = {"content": '{"text": "a"}', "headers": {"Content-Type": "text/plain"}}
        assert server.call("POST", "/v1/check", **form).status_code == 415
        asking = {"Origin": "http://pages.example", "Access-Control-Request-Method": "POST"}
        leave = server.call("OPTIONS", "/v1/check", headers=asking)
        assert "access-control-allow-origin" not in leave.headers
    with running(**basics, no_auth=True) as server:
        assert server.call("POST", "/v1/check", TEXT, headers=renamed).status_code == 200


def test_a_key_can_come_from_a_file(basics, tmp_path, monkeypatch):
    (tmp_path / "key").write_text(f"{API_KEY}\r\n", "utf-16")  # as PowerShell's > does
    monkeypatch.setenv("EVALRAY_API_KEY_FILE", str(tmp_path / "key"))

    with running(**basics) as server:
        statuses = [server.call("GET", "/v1/models", key=key).status_code for key in (API_KEY, "")]

    assert statuses == [200, 401]


@pytest.mark.parametrize(
    "content", [b" " * 100_001, iter([b" " * 60_000] * 2)], ids=["sized", "chunked"]
)
def test_a_large_body_gets_413(server, content):
    response = server.call("POST", "/v1/check", content=content)

    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


def test_a_full_server_says_429_and_still_answers_its_operator(server):
    with ExitStack() as streams:
        for _ in range(8):
            streams.enter_context(server.complete(SLOW, "a", 1000, stream=True))

        with pytest.raises(openai.RateLimitError) as refused:
            server.complete("none", "a")

        assert (refused.value.code, refused.value.response.headers["retry-after"]) == (
            "queue_full",
            "1",
        )
        assert server.health()["status"] == "ok"
        assert server.metric("open_replies") == 8
        assert server.protect("one two three four five")["added"]
    eventually(lambda: server.metric("open_replies") == 0)
    assert server.text("none", "a")
    assert server.metric("requests_total", route="/v1/completions", status="429") == 1


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_stops_the_generation(server, stream):
    cancelled = server.metric("replies_total", end="cancelled")

    if stream:
        server.complete(SLOW, "a", 1000, stream=True).close()
    else:
        body = {"model": SLOW, "prompt": "a", "max_tokens": 1000}
        with pytest.raises(httpx2.ReadTimeout):
            server.call("POST", "/v1/completions", body, timeout=0.5)

    eventually(lambda: server.metric("replies_total", end="cancelled") == cancelled + 1, 10)
    eventually(lambda: not server.service.source.model._open, 10)


def test_a_caller_who_leaves_is_not_logged_as_a_failure(server, monkeypatch):
    logged = []
    monkeypatch.setattr("evalray.serve.replies.logger.error", lambda *parts: logged.append(parts))

    async def leave_before_the_reader_stops():
        body = CompletionRequest(model=SLOW, prompt="a", max_tokens=1000)
        with ExitStack() as cleanup:
            (reply,) = await server.service.replies(body, cleanup)
        await reply.finished()

    with pytest.raises(ApiError):
        asyncio.run(leave_before_the_reader_stops())
    assert not logged


def test_metrics_count_tokens_and_first_tokens(server):
    model = "memfree:n=4"

    usage = server.complete(model, "the old ferry", 7).usage

    eventually(lambda: server.metric("replies_total", model=model, end="length") == 1)
    assert server.metric("tokens_total", model=model, kind="completion") == 7
    assert server.metric("tokens_total", model=model, kind="prompt") == usage.prompt_tokens
    assert server.metric("first_token_seconds_count", model=model, replica="replica-1") == 1


def test_a_broken_engine_shows_in_health(basics, monkeypatch):
    with running(**basics) as server:
        monkeypatch.setattr(server.service.source.model._engine, "step", lambda: 1 / 0)

        for _ in range(2):
            with pytest.raises(openai.InternalServerError):
                server.complete("", "a")

        assert server.call("GET", "/healthz").status_code == 503


@pytest.fixture
def refusal(basics, monkeypatch):
    """The message of a command that must end before Ray starts."""
    monkeypatch.setattr("evalray.execution.session.RaySession.start", lambda *_: pytest.fail("Ray"))

    def run(*flags, **changed):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            settings = basics | {"port": probe.getsockname()[1]} | changed
        given = [part for k, v in settings.items() if v for part in (f"--{k}", v)]
        result = invoke("serve", *given, *flags)
        assert result.exit_code == 2, result.output
        return result.output

    return run


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"protect": None}, "Say what to protect"),
        ({"protect": "missing.jsonl"}, "missing.jsonl"),
        ({"protect": None, "blocklist": "missing.blocklist"}, "missing.blocklist"),
        ({"method": "memfre"}, "Did you mean 'memfree'"),
        ({"host": "0.0.0.0"}, "Set EVALRAY_API_KEY"),
        ({"backend": "openai"}, "needs --base-url"),
        ({"workers": "3:2"}, "MIN <= MAX"),
        ({"target-requests": 65}, "above --max-requests"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_before_ray_starts(refusal, changed, message):
    assert message in refusal(**changed)


def test_a_misplaced_url_is_not_quoted(refusal, tmp_path):
    url = "redis://:hunter2@127.0.0.1:1/0"
    (tmp_path / "list.yaml").write_text(f"blocklist: ['{url}']")

    messages = [refusal(url), refusal(protect=url), refusal(config=tmp_path / "list.yaml")]

    assert all("--blocklist" in message and "hunter2" not in message for message in messages)


def test_a_port_in_use_is_refused(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use. Choose another --port" in refusal(port=taken.getsockname()[1])


def test_without_redis_or_a_copy_nothing_is_served(refusal):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        message = refusal(blocklist=f"redis://:hunter2@127.0.0.1:{silent.getsockname()[1]}/0")

    assert "redis://127.0.0.1" in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"EVALRAY_API_KEY": "hunter2", "EVALRAY_ADMIN_KEY": "hunter2"}, "a key of its own"),
        ({"EVALRAY_API_KEY": "hunter2 too"}, "one word"),
        ({"EVALRAY_API_KEY_FILE": "hunter2"}, "No such file"),
        ({"EVALRAY_API_KEY_FILE": "/dev/null"}, "one word"),
    ],
)
def test_a_bad_key_is_refused_and_not_shown(refusal, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    said = refusal()

    assert message in said
    assert "hunter2" not in said


def test_the_serve_config_states_a_loopback_host_and_valid_settings():
    config = yaml.safe_load((ROOT / "serve.yaml").read_text())

    assert config["http_options"]["host"] == "127.0.0.1"
    assert ServeSettings.parse(config["applications"][0]["args"]).worker_range == (1, 1)


def test_a_long_request_does_not_leave_the_cache_wide(server):
    expected = server.text("none", "a", 40)
    server.complete(SLOW, "a", 1000, stream=True).close()
    eventually(lambda: not server.service.source.model._open)

    assert server.text("none", "a", 40) == expected
    assert server.service.source.model._engine.runner._cache.width == 64
