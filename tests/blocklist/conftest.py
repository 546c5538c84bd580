from dataclasses import dataclass

import pytest

from evalray.blocklist import build_blocklist
from evalray.data import Document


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
def small(path, numbers, documents):
    return build_blocklist(path, documents("1 2 3 4 5", "6 7 8 9"), numbers, n=3)
