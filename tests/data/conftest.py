import json
import os
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest

from evalray.data import PASSAGES, Source, read_rows

# The hook keeps the libraries on this machine, and shows whether they tried to leave it.
READ_SOURCES = """
import json, sys
hosts = set()
def stay_local(event, args):
    if event == "socket.getaddrinfo" and args[0] != "127.0.0.1":
        hosts.add(str(args[0]))
        raise OSError("only loopback is allowed")
sys.addaudithook(stay_local)
from evalray.data import Source, read_documents
from evalray.errors import InputError
results = {}
for case, source in json.load(sys.stdin).items():
    try:
        results[case] = [[d.id, d.text] for d in read_documents(Source(**source))]
    except InputError as error:
        results[case] = str(error)
print(json.dumps({**results, "other hosts": sorted(hosts)}))
"""


@pytest.fixture
def read(tmp_path):
    """Save content under a name, and read it back as rows."""

    def read(name, content, layouts=PASSAGES, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(Source(str(path), **options), layouts))

    return read


@pytest.fixture
def texts(read):
    return lambda *args, **options: [row.values["text"] for row in read(*args, **options)]


@pytest.fixture(scope="module")
def serve():
    """Start a loopback server with a request handler, and return its address."""
    servers = []

    def serve(handler):
        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, daemon=True).start()
        return f"127.0.0.1:{servers[-1].server_port}"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="module")
def read_elsewhere(tmp_path_factory):
    """Read sources in a fresh process, since the libraries take their settings on import."""

    def read_elsewhere(sources, environment):
        home = str(tmp_path_factory.mktemp("home"))
        root = str(Path(__file__).parents[2])
        done = subprocess.run(
            [sys.executable, "-c", READ_SOURCES],
            input=json.dumps(sources),
            env={"PATH": os.environ["PATH"], "HOME": home, "PYTHONPATH": root, **environment},
            cwd=home,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return read_elsewhere
