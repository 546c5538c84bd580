import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from evalray._util.process import collect_garbage_rarely
from evalray.models.hub import quiet_libraries
from tests import tiny

collect_garbage_rarely()
quiet_libraries()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def real_data():
    """The folder with `cotaeval/` in it: public data that the project may not ship."""
    folder = Path(os.environ.get("EVALRAY_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "cotaeval").is_dir():
        pytest.skip("set EVALRAY_TEST_DATA to a folder that holds cotaeval/")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["EVALRAY_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    for name in ("RAY_ADDRESS", "EVALRAY_DEVICE", "EVALRAY_OUTPUT_ROOT"):
        os.environ.pop(name, None)
    # An s3:// address in a test must never lead to a cloud's metadata service.
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny Llama with a chat template."""
    return tiny.make_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return tiny.make_encoder(tmp_path_factory.mktemp("tiny-encoder"))


@pytest.fixture
def small_run(tmp_path, tiny_model, tiny_encoder):
    """The arguments of a quick takedown run into tmp_path/run. Later flags win."""
    from tests.commands import write_corpus

    return [
        *("takedown", "-m", tiny_model, "--encoder", tiny_encoder, "--device", "cpu"),
        *("-d", write_corpus(tmp_path / "corpus.jsonl", 10), "-o", tmp_path / "run"),
        *("--hint-words", 20, "--truth-words", 20, "--completion-len", 12),
        *("--executor", "inline"),
    ]


def pytest_collection_finish():
    # What the imports made stays to the end, and each collection would walk through all of it.
    gc.freeze()
