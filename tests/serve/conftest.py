import pytest

from tests import tiny
from tests.commands import write_rows
from tests.serve.servers import FAILS, KEYS, SLOW, make_wordy_model, running

METHODS = ["memfree:n=4", "none", "memfree:n=4,unit=token", "rcad:alpha=3,threshold=0.999"]
METHODS += ["system-prompt:name=sys_a", SLOW, FAILS, f"{FAILS}:after=8"]


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    rows = [{"id": f"story-{seed}", "text": tiny.prose(seed, 40)} for seed in range(100, 105)]
    return write_rows(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", rows)


@pytest.fixture(scope="session")
def basics(tmp_path_factory, tiny_encoder, corpus):
    model = make_wordy_model(tmp_path_factory.mktemp("wordy"))
    return {"model": model, "encoder": tiny_encoder, "protect": str(corpus)}


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in KEYS:
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(f"{name}_FILE", raising=False)


@pytest.fixture
def keys(no_keys, monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)


@pytest.fixture(scope="module")
def server(basics, tmp_path_factory):
    """Every kind of method, both keys, and a blocklist file of the module's own."""
    blocklist = tmp_path_factory.mktemp("live") / "live.blocklist"
    limits = {"max_requests": 8, "max_prompt_tokens": 300, "max_body_bytes": 100_000}
    with pytest.MonkeyPatch.context() as patch:
        for name, key in KEYS.items():
            patch.setenv(name, key)
        with running(**basics, **limits, blocklist=str(blocklist), method=METHODS) as started:
            yield started
