"""A real redis-server on loopback. Import the fixtures into a test module or a conftest."""

import secrets
import shutil
import socket
import subprocess
import time

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    """It saves only when told to, and starts from what it last saved."""

    def __init__(self, folder, *options):
        if not shutil.which("redis-server"):
            pytest.skip("redis-server is not installed (apt install redis-server)")
        self.folder, self.port, self._options = folder, free_port(), options
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis("127.0.0.1", self.port, retry=Retry(NoBackoff(), 0), protocol=2)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", self.port, "--save", "", "--dir", self.folder]
        command = ["redis-server", *map(str, [*options, *self._options])]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while True:
            assert self._process.poll() is None, "redis-server did not start"
            try:
                self.client.ping()
                return
            except redis.AuthenticationError:
                return
            except redis.ConnectionError:
                time.sleep(0.005)

    def stop(self, save=False):
        if save:
            self.client.save()
        self._process.kill()
        self._process.wait()
        self.client.connection_pool.disconnect()


@pytest.fixture
def redis_server(tmp_path_factory):
    """A server of the test's own, which it may stop and start."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_url(tmp_path_factory):
    """Where there is no blocklist yet."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield f"{server.url}?name={secrets.token_hex(4)}"
