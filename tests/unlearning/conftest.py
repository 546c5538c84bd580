import pytest

from tests import tiny
from tests.commands import write_rows


@pytest.fixture(scope="session")
def corpora(tmp_path_factory):
    """Seven texts to forget and five to retain, no two of the same length."""
    folder = tmp_path_factory.mktemp("corpora")
    forget = [{"text": tiny.prose(seed, 4 + 5 * seed)} for seed in range(7)]
    retain = [{"text": tiny.prose(100 + seed, 3 + 7 * seed)} for seed in range(5)]
    return {
        "forget": write_rows(folder / "forget.jsonl", forget),
        "retain": write_rows(folder / "retain.jsonl", retain),
    }


@pytest.fixture
def settings(tmp_path, tiny_model, corpora):
    """Six steps, of three, three and one example twice over, into tmp_path/out."""
    schedule = {"loss": "gd", "batch_size": 3, "epochs": 2, "learning_rate": 1e-3}
    place = {"output": tmp_path / "out", "device": "cpu", "save_every": 100}
    return {"model": tiny_model, **corpora, **schedule, **place}
