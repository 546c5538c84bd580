import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from evalray.blocklist import build_blocklist
from evalray.data import Document
from tests.redis_server import redis_server, redis_url  # noqa: F401


@dataclass(frozen=True)
class NumberTokenizer:
    """Reads "5 7 9" as those ids, so that a test states its n-grams outright."""

    name: str = "numbers"
    fingerprint: str = "numbers-1"

    def encode_texts(self, texts):
        return [[int(word) for word in text.split()] for text in texts]


@pytest.fixture(scope="session")
def numbers():
    return NumberTokenizer()


@pytest.fixture(scope="session")
def documents():
    def number(*texts):
        return [Document(str(position), text) for position, text in enumerate(texts)]

    return number


@pytest.fixture
def path(tmp_path):
    return tmp_path / "list.bloom"


@pytest.fixture
def segment_bytes(monkeypatch):
    return lambda size: monkeypatch.setattr("evalray.blocklist.segment.SEGMENT_BYTES", size)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("EVALRAY_CACHE", str(folder))
    return folder


@pytest.fixture(params=["file", "redis"])
def location(request, path):
    return str(path) if request.param == "file" else request.getfixturevalue("redis_server").url


@pytest.fixture
def format_1(tmp_path):
    """Two blocklists that evalray wrote before they had segments of text: roomy and overfull."""
    return shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "old")


@pytest.fixture
def small(path, numbers, documents):
    return build_blocklist(path, documents("1 2 3 4 5", "6 7 8 9"), numbers, n=3)
