"""The real command on real Ray Serve with real Redis, and `serve run` with the config file."""

import json
import os
import signal
import socket
import sys
import time
from contextlib import ExitStack, contextmanager

import openai
import psutil
import pytest
import yaml

from tests import tiny
from tests.commands import spawn
from tests.conftest import ROOT
from tests.execution.cluster import HEAD_ADDRESS, Cluster
from tests.redis_server import redis_server  # noqa: F401
from tests.serve.servers import ADMIN_KEY, KEYS, SLOW, Server
from tests.serve.upstream import Says, events, upstream_stub
from tests.waiting import eventually

pytestmark = pytest.mark.cluster

MEMFREE, PROMPT, PLACES = "memfree:n=4", tiny.prose(1, 10), 3
UPSTREAM_KEY = "sk-of-the-upstream-0123456789"


@contextmanager
def serving(basics, url, *flags, stop, methods=(MEMFREE, "none", SLOW)):
    """The server and its process, which must end cleanly at the signal `stop`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = basics | {"blocklist": url, "port": port, "device": "cpu", "max-requests": PLACES}
    arguments = [part for name, value in settings.items() for part in (f"--{name}", value)]
    arguments += [part for method in methods for part in ("--method", method)]
    process = spawn("serve", *arguments, *flags, env=os.environ | KEYS, start_new_session=True)
    try:
        assert f"http://127.0.0.1:{port}" in process.stdout.readline(), process.communicate()[1]
        yield Server(f"http://127.0.0.1:{port}"), psutil.Process(process.pid)
        children = psutil.Process(process.pid).children(recursive=True)
    finally:
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if stop == signal.SIGINT else os.kill)(process.pid, stop)
        _, messages = process.communicate(timeout=400)
    assert process.returncode == 0, messages
    assert not any(word in messages for word in ("Traceback", UPSTREAM_KEY, *KEYS.values())), (
        messages
    )
    eventually(lambda: not any(map(is_alive, children)))


def is_alive(process):
    return process.is_running() and process.as_dict(["status"])["status"] != psutil.STATUS_ZOMBIE


def from_each(server, count, verb, path, body=None):
    """The first answer of each replica, by its name."""
    answers = {}

    def ask():
        response = server.call(verb, path, body)
        if response.is_success:
            answers.setdefault(response.headers["x-evalray-replica"], response.json())
        return len(answers) == count

    eventually(ask, 300)
    return answers


def longest_quotes(server, count):
    body = {"prompt": PROMPT, "max_tokens": 30, "temperature": 0}
    answers = from_each(server, count, "POST", "/v1/completions", body)
    texts = {name: answer["choices"][0]["text"] for name, answer in answers.items()}
    return {name: server.check(text)["longest_quote"] for name, text in texts.items()}


def fill_and_leave(server):
    with ExitStack() as streams:

        def is_full():
            try:
                streams.enter_context(server.complete(SLOW, "a", 1000, stream=True))
            except openai.RateLimitError as refused:
                assert refused.code == "queue_full"  # noqa: PT017
                return server.metric("open_replies") == 2 * PLACES

        eventually(is_full)
        assert server.health()["status"] == "ok"
    eventually(lambda: server.metric("replies_total", end="cancelled") == 2 * PLACES)
    # Whichever replica a scrape reaches, it shows nothing older than an earlier one did.
    assert {server.metric("open_replies") for _ in range(10)} == {0}


def test_takedowns_hold_through_overload_a_lost_replica_lost_redis_and_a_restart(
    basics,
    redis_server,  # noqa: F811
):
    with serving(basics, redis_server.url, "--workers", 2, stop=signal.SIGTERM) as (
        server,
        command,
    ):
        copied = server.text("none", PROMPT, 30)
        pieces = server.complete(MEMFREE, PROMPT, 30, stream=True)
        assert "".join(piece.choices[0].text for piece in pieces) == copied

        server.protect(copied)
        time.sleep(2)
        before = longest_quotes(server, 2)
        assert list(before.values()) == [3, 3]

        fill_and_leave(server)
        assert server.call("POST", "/v1/check", content=b" " * 2**22).status_code == 413

        children = command.children(recursive=True)
        next(one for one in children if "ServeReplica" in " ".join(one.cmdline())).kill()
        after = longest_quotes(server, 2)
        assert list(after.values()) == [3, 3]
        assert len(after.keys() - before.keys()) == 1

        redis_server.stop(save=True)

        def states():
            return {one["status"] for one in from_each(server, 2, "GET", "/healthz").values()}

        eventually(lambda: states() == {"degraded"})
        assert list(longest_quotes(server, 2).values()) == [3, 3]
        assert server.call("POST", "/v1/blocklist", {"text": PROMPT}, ADMIN_KEY).status_code == 503

    redis_server.start()
    with serving(basics, redis_server.url, "--workers", "1:2", stop=signal.SIGINT) as (server, _):
        assert list(longest_quotes(server, 1).values()) == [3]
        assert server.health()["status"] == "ok"


def test_the_proxy_on_ray_guards_an_upstream_without_torch(corpus, redis_server, monkeypatch):  # noqa: F811
    monkeypatch.setenv("MODEL_API_KEY", UPSTREAM_KEY)
    text, asked = tiny.prose(7, 60), ("theirs", [("user", "Hello.")])
    with upstream_stub() as stub:
        own = {"model": "theirs", "backend": "openai", "base-url": stub.url, "protect": corpus}
        own["workers"] = 1
        with serving(own, redis_server.url, stop=signal.SIGINT, methods=()) as (server, command):
            stub.says(Says(text))
            pieces = server.chat(*asked, stream=True)
            assert "".join(piece.choices[0].delta.content for piece in pieces) == text
            server.protect(text)
            assert server.chat(*asked).choices[0].finish_reason == "content_filter"

            stub.says(events(then="hang"))
            with pytest.raises(openai.APITimeoutError):
                server.chat(*asked, timeout=1)
            eventually(lambda: stub.open == 0, 10)

            processes = [command, *command.children(recursive=True)]
            files = [one.path for process in processes for one in process.memory_maps()]
    assert any("_raylet" in path for path in files)
    assert not any("torch" in path for path in files)
    assert {headers["authorization"] for headers in stub.headers} == {f"Bearer {UPSTREAM_KEY}"}


# One process on the head for all the steps, since each would spend seconds on importing Ray.
ON_THE_HEAD = """
import json, subprocess, sys, time, urllib.request
import ray
from ray import serve

def deploy(config):
    subprocess.run(["serve", "run", "--non-blocking", "--address", sys.argv[1], config], check=True)
    while (state := serve.status().applications["evalray"]).status in ("NOT_STARTED", "DEPLOYING"):
        time.sleep(0.5)
    return state

ray.init(sys.argv[1], log_to_driver=False)
refusal = deploy("hostless.yaml").message
serve.shutdown()
assert (state := deploy("stated.yaml")).status == "RUNNING", state
url, headers = "http://127.0.0.1:8000/v1/completions", {"Content-Type": "application/json"}
request = urllib.request.Request(url, b'{"prompt": "a"}', headers)
# The proxy learns of the route a moment later.
time.sleep(2)
answer = urllib.request.urlopen(request)
with open("outcome.json", "w") as file:
    json.dump([refusal, json.load(answer)], file)
"""


def test_serve_run_deploys_the_config_but_not_to_other_machines_without_a_key(basics, tmp_path):
    config = yaml.safe_load((ROOT / "serve.yaml").read_text())
    config["applications"][0]["args"] |= basics
    (tmp_path / "stated.yaml").write_text(json.dumps(config))
    del config["http_options"]
    (tmp_path / "hostless.yaml").write_text(json.dumps(config))

    with Cluster(tmp_path, head_cpus=2) as cluster:
        cluster.head.run(sys.executable, "-c", ON_THE_HEAD, HEAD_ADDRESS, cwd=tmp_path)

    refusal, answer = json.loads((tmp_path / "outcome.json").read_text())
    assert "On 0.0.0.0 other machines could use the model" in refusal
    assert (answer["model"], answer["usage"]["completion_tokens"]) == ("memfree:n=12", 16)
