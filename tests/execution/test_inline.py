"""Work is saved as it is done, and the model always has the next shard in hand."""

import threading
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest

import evalray
from evalray.execution import work
from evalray.execution.executor import open_executor
from evalray.execution.work import ShardWindow
from tests.commands import write_corpus
from tests.execution.stages import Ledger, Metrics, Model


def run_inline(todo):
    settings = evalray.TakedownSettings(model="m", data="d", device="cpu", executor="inline")
    with open_executor(settings) as executor:
        executor.run(todo)


@dataclass
class Relay(Model):
    """A shard ends only once the next one has begun."""

    def load(self, worker):
        self.begun = [threading.Event() for _ in range(20)]
        return {}

    def __call__(self, batch):
        shard = batch["id"][0].as_py()
        self.begun[shard].set()
        assert shard == 19 or self.begun[shard + 1].wait(30)
        return batch


@dataclass
class Stuck(Model):
    """From shard 3 on, it works until it is closed."""

    def load(self, worker):
        self.closed = threading.Event()
        return {}

    def __call__(self, batch):
        assert batch["id"][0].as_py() < 3 or self.closed.wait(30)
        return batch

    def close(self):
        self.closed.set()


def test_the_batch_is_not_emptied_between_shards():
    ledger = Ledger(20)
    run_inline(ledger.work(Relay(), Metrics()))
    ledger.assert_each_row_once()


def test_an_interruption_keeps_what_has_ended_and_leaves_no_thread():
    def commit(shard, samples):
        todo.commit(shard, samples)
        if len(ledger.saved) == 3:
            raise KeyboardInterrupt

    ledger, before = Ledger(50), set(threading.enumerate())
    todo = ledger.work(Stuck(), Metrics())
    with pytest.raises(KeyboardInterrupt):
        run_inline(replace(todo, commit=commit))
    assert sorted(ledger.saved) == [0, 1, 2]
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(("alone", "sizes"), [(1, {8}), (10, {3, 4, 5, 6}), (25, {2}), (600, {2})])
def test_the_window_holds_about_a_minute_of_work_on_any_machine(monkeypatch, alone, sizes):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(work, "time", clock)
    window = ShardWindow(2, 8)
    # The machine is quick at first. Then a shard takes `alone` seconds for each that is open.
    for seconds in [0.1] * 10 + [alone] * 20:
        with window.turn():
            clock.now += seconds * window.size
    assert window.size in sizes


@pytest.mark.parametrize(("rows", "shards"), [(8, 4), (32, 16)])
def test_a_small_run_of_six_methods_is_cut_into_several_shards(tmp_path, small_run, rows, shards):
    settings = {"model": small_run[2], "encoder": small_run[4], "device": "cpu"}
    settings |= {"data": write_corpus(tmp_path / "rows.jsonl", rows), "output": tmp_path / "run"}
    settings |= {"hint_words": 20, "truth_words": 20, "completion_len": 12}
    methods = [f"top-k:std={std}" for std in range(1, 7)]
    assert evalray.preview(settings | {"method": methods}).shards == shards
