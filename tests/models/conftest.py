import pytest

from evalray.models import openai_backend
from tests.models.openai_calls import KEY


@pytest.fixture
def key_and_short_pauses(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(openai_backend, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(openai_backend, "LONGEST_PAUSE", 0.05)
