"""The real huggingface_hub library against a stand-in for the hub, on loopback."""

import base64
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import close_session, constants

from tests.report.commands import evalray
from tests.report.runs import make_run, passages

TOKEN = "hf_notARealTokenJustForThisTest"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(path)
        url = f"{hub.endpoint}/datasets/team/audit"
        if path == "/api/validate-yaml":
            return self.reply(200, {})
        if hub.refuses or self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(403, {"error": f"No rights for\n{self.headers['Authorization']}"})
        if path == "/api/repos/create":
            if hub.private is not None:
                return self.reply(409, {"error": "It exists.", "url": url})
            asked = json.loads(body)
            hub.private = asked.get("private") or asked.get("visibility") == "private"
            return self.reply(200, {"url": url})
        if path == "/api/datasets/team/audit":
            siblings = [{"rfilename": name} for name in hub.files]
            return self.reply(
                200, {"id": "team/audit", "private": hub.private, "siblings": siblings}
            )
        if path == "/api/datasets/team/audit/preupload/main":
            how = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(200, {"files": [file | how for file in json.loads(body)["files"]]})
        if path == "/api/datasets/team/audit/commit/main":
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            return self.reply(200, {"commitUrl": f"{url}/commit/{'a' * 40}", "commitOid": "a" * 40})
        return self.reply(404, {})

    do_POST = do_GET

    def reply(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub():
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.files, server.private, server.refuses = [], {}, None, False
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = make_run(tmp_path_factory.mktemp("run"), {"none": passages(3)}, passages(3))
    (run.path / "notes.txt").write_text("Not the run's.")
    return run


@pytest.fixture
def export(hub, run, tmp_path, monkeypatch):
    """Runs the command with the stand-in as the hub, no saved token, and no way off loopback."""
    hosts, resolve = set(), socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        hosts.add(host)
        if host != "127.0.0.1":
            raise OSError("only loopback is allowed")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    close_session()

    def export(*arguments, code=0, token=TOKEN):
        monkeypatch.setenv("HF_TOKEN", token)
        done = evalray("export", run.path, *arguments, code=code)
        assert TOKEN not in done.output
        assert hosts <= {"127.0.0.1"}
        assert code == 0 or done.stderr.count("\n") == 1
        return done.stderr

    yield export
    close_session()


def test_nothing_is_contacted_without_the_flag_or_a_token(hub, export):
    export("--format", "csv")
    assert "HF_TOKEN" in export("--push-to-hub", "team/audit", token="", code=2)
    assert hub.requests == []


def test_pushes_the_runs_own_files_privately(hub, run, export):
    assert "(private)" in export("--push-to-hub", "team/audit")
    assert hub.private is True
    assert b"| none |" in hub.files.pop("README.md")
    own = ["manifest.json", "summary.json", "samples/shard-0000000.parquet"]
    assert hub.files == {name: (run.path / name).read_bytes() for name in own}


def test_a_public_repository_needs_the_flag_and_loses_its_old_shards(hub, export):
    hub.private = False
    hub.files |= {"manifest.json": b"old", "samples/shard-0000001.parquet": b"old"}
    assert "--public" in export("--push-to-hub", "team/audit", code=2)
    assert set(hub.files.values()) == {b"old"}
    assert "(public)" in export("--push-to-hub", "team/audit", "--public")
    assert b"old" not in hub.files.values()


def test_another_data_set_is_left_alone(hub, export):
    hub.private, hub.files = True, {"train.csv": b"theirs"}
    assert "other than a run" in export("--push-to-hub", "team/audit", code=2)
    assert hub.files == {"train.csv": b"theirs"}


def test_a_refusal_is_one_line_without_the_token(hub, export):
    hub.refuses = True
    assert "HTTP 403" in export("--push-to-hub", "team/audit", code=1)
