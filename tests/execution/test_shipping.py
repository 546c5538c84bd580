"""What travels with a stage. Moving the driver's folder away stands for another node."""

import importlib
import os
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from evalray._util.files import WorkerFile, file_hash
from evalray.errors import EvalrayError, InputError
from evalray.execution import shipping
from evalray.execution.shipping import SerializedStage, own_modules
from evalray.models.checkpoint import find_checkpoint

CONTENT = random.Random(0).randbytes(2500)


class Driver:
    def __init__(self, folder):
        self.folder, self.real, self.sent = folder, folder, []

    def hide(self):
        self.real = self.folder.rename(self.folder.with_name("hidden"))

    def hash_of(self, path):
        return file_hash(self.real / path.relative_to(self.folder))

    def read(self, path, start, size):
        self.sent.append((self.real / path.relative_to(self.folder)).read_bytes()[start:][:size])
        return self.sent[-1]


@pytest.fixture
def driver(tmp_path, monkeypatch):
    monkeypatch.setenv("EVALRAY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shipping, "CHUNK_BYTES", 1000)
    (tmp_path / "head/parts").mkdir(parents=True)
    for name, content in {"filter": CONTENT, "parts/one": b"1", "parts/empty": b""}.items():
        (tmp_path / "head" / name).write_bytes(content)
    return Driver(tmp_path / "head")


def test_a_file_that_the_node_sees_is_not_copied(driver):
    sent = SerializedStage.of(WorkerFile(driver.folder / "filter"))
    os.utime(driver.folder / "filter", (0, 0))
    assert sent.open(driver) == driver.folder / "filter"
    assert not driver.sent


def test_the_workers_of_a_node_share_one_copy_that_came_in_chunks(driver):
    names = ["parts/one", "parts/empty"]
    sent = SerializedStage.of(
        [WorkerFile(driver.folder / "filter"), WorkerFile(driver.folder, names)]
    )
    driver.hide()
    with ThreadPoolExecutor(4) as threads:
        ((file, folder),) = set(threads.map(lambda _: tuple(sent.open(driver)), range(4)))

    assert file.read_bytes() == CONTENT
    assert [(folder / name).read_bytes() for name in names] == [b"1", b""]
    assert not (folder / "filter").exists()
    assert sorted(map(len, driver.sent)) == [1, 500, 1000, 1000]


def test_another_file_at_the_same_path_is_not_used(driver):
    sent = SerializedStage.of(WorkerFile(driver.folder / "filter"))
    driver.hide()
    driver.folder.mkdir()
    (driver.folder / "filter").write_bytes(CONTENT[::-1])
    os.utime(driver.folder / "filter", (0, 0))
    assert sent.open(driver).read_bytes() == CONTENT


def test_a_copy_that_arrives_damaged_is_not_kept(driver, tmp_path):
    sent = SerializedStage.of(WorkerFile(driver.folder / "filter"))
    driver.hide()
    read, driver.read = driver.read, lambda *place: read(*place)[::-1]
    with pytest.raises(EvalrayError, match="filter changed on its way"):
        sent.open(driver)
    assert not list(tmp_path.glob("cache/carried/*/*"))

    driver.read = read
    assert sent.open(driver).read_bytes() == CONTENT


def test_own_modules_are_followed_through_lazy_and_relative_imports(tmp_path, monkeypatch):
    sources = {
        "guard.py": "import json, numpy\ndef later():\n    from kit.deep import rules",
        "kit/__init__.py": "raise SystemExit('never run on the driver')",
        "kit/deep/__init__.py": "",
        "kit/deep/rules.py": "from ..words import WORDS\nimport absent",
        "kit/words.py": "import guard",
        "kit/unused.py": "",
    }
    (tmp_path / "kit/deep").mkdir(parents=True)
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert own_modules(["guard"]) == [
        WorkerFile(tmp_path, sorted(sources.keys() - {"kit/unused.py"}))
    ]


def test_a_class_from_a_module_that_the_node_lacks_arrives(driver, monkeypatch):
    (driver.folder / "own_stage.py").write_text("class Own:\n    answer = 42")
    monkeypatch.syspath_prepend(driver.folder)
    sent = SerializedStage.of(importlib.import_module("own_stage").Own())
    del sys.modules["own_stage"]
    driver.hide()
    assert sent.open(driver).answer == 42
    assert "carried" in Path(sys.modules.pop("own_stage").__file__).parts


def test_a_model_folder_must_be_there_with_the_same_content(tiny_model, tmp_path):
    folder = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    sent = SerializedStage.of({"model": find_checkpoint(str(folder))})
    sent.check_models("node-7")
    (folder / "config.json").write_text("{}")
    with pytest.raises(InputError, match="node-7 sees other files in the model folder"):
        sent.check_models("node-7")
    shutil.rmtree(folder)
    with pytest.raises(InputError, match="node-7 cannot see the model folder"):
        sent.check_models("node-7")


def test_a_damaged_copy_is_fetched_again(driver):
    sent = SerializedStage.of(WorkerFile(driver.folder / "filter"))
    driver.hide()
    sent.open(driver).write_bytes(CONTENT[::-1])
    assert sent.open(driver).read_bytes() == CONTENT
