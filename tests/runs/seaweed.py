"""A real S3 server with no route out, behind a relay on loopback that can break requests."""

import http.client
import json
import shlex
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.tools import tool

KEY, SECRET = "AKIAEVALRAYTESTKEY", "never-print-this-secret"
_IDENTITIES = [
    {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    },
    {"name": "anonymous", "actions": ["Read:public", "List:public"]},
]


class Relay(BaseHTTPRequestHandler):
    """`server.fault(request)` gives None, a status to answer with, or how to break off."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        # The tests name this server as the cloud's metadata service, too.
        fault = 404 if self.path.startswith("/latest/") else self.server.fault(self)
        if isinstance(fault, int):
            return self.answer(fault, [("Content-Length", "0")], b"")
        upstream = http.client.HTTPConnection("seaweed")
        upstream.sock = socket.socket(socket.AF_UNIX)
        with upstream.sock:
            upstream.sock.connect(self.server.upstream)
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            sent = body[: len(body) // 2] if fault == "half the request" else body
            upstream.request(self.command, self.path, sent, headers)
            self.close_connection = fault is not None
            if fault == "half the request":
                return None
            reply = upstream.getresponse()
            content = reply.read()
        if fault == "no reply":
            return None
        headers = [pair for pair in reply.getheaders() if pair[0] != "Transfer-Encoding"]
        headers += [] if "Content-Length" in reply.headers else [("Content-Length", len(content))]
        return self.answer(reply.status, headers, content[: -9 if fault else None])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)


@contextmanager
def seaweed():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        (folder / "s3.json").write_text(json.dumps({"identities": _IDENTITIES}))
        weed = ["/proc/self/fd/3", "server", "-dir=.", "-ip=127.0.0.1", "-master.telemetry=false"]
        weed += ["-master.volumeSizeLimitMB=64", "-volume.max=64", "-volume.minFreeSpace=1MiB"]
        weed += ["-master.raftHashicorp", "-master.electionTimeout=1s", "-s3", "-s3.config=s3.json"]
        weed += [f"-s3.localSocket={folder}/s3.sock"]
        unshare = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
        # Its other sockets go to /tmp under fixed names. The program may lie there too.
        script = f"""
            exec 3<{shlex.quote(tool("weed"))}
            ip link set lo up
            mount -t tmpfs none /tmp && mkdir {folder} && mount --no-canonicalize --bind . {folder}
            {shlex.join(weed)} &
            read  # until the tests end, however they do
        """
        with (folder / "log").open("w") as log:
            command = [*unshare, "bash", "-ec", script]
            server = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.PIPE, stdout=log, stderr=log
            )
        relay = ThreadingHTTPServer(("127.0.0.1", 0), Relay)
        relay.upstream, relay.requests, relay.fault = f"{folder}/s3.sock", [], lambda _: None
        relay.url = f"http://127.0.0.1:{relay.server_port}"
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            deadline = time.monotonic() + 90
            while not _listens(relay.upstream):
                alive = server.poll() is None and time.monotonic() < deadline
                assert alive, (folder / "log").read_text()
                time.sleep(0.2)
            yield relay
        finally:
            relay.shutdown()
            relay.server_close()
            server.communicate()


def _listens(path):
    with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.connect(path)
        return True
    return False
