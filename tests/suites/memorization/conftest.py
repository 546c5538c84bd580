import pytest

import evalray
from tests.commands import write_rows
from tests.suites.memorization import library


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """The folder of a tiny model that knows `library.LEARNT`."""
    return library.train(tmp_path_factory.mktemp("reciter"))


@pytest.fixture(scope="session")
def scan(tmp_path_factory, request):
    def run(rows=library.ROWS, **settings):
        folder = tmp_path_factory.mktemp("scan")
        model = settings.get("model") or request.getfixturevalue("reciter")
        usual = {"suite": "memorization", "model": model, "executor": "inline", "device": "cpu"}
        paths = {"data": write_rows(folder / "texts.jsonl", rows), "output": folder / "run"}
        return evalray.run({**usual, **paths, **library.LENGTHS, **settings}, progress=False)

    return run


@pytest.fixture(scope="session")
def dense(scan):
    """The exact run of `library.ROWS`, in several shards. Do not change it."""
    return scan(shard_size=2)
