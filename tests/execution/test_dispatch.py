"""The dispatcher against a simulated cluster that loses, delays and repeats what Ray can."""

import random
from collections import Counter
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.errors import EvalrayError
from evalray.execution.dispatch import Dispatcher, Process
from tests.execution.stages import Ledger, Metrics, Model


class Simulation:
    """`deadly` holds (stage, row). `mishaps` are deaths by chance: True where the node goes too."""

    def __init__(self, ledger, seed, actors=(1, 1), deadly=(), mishaps=()):
        self.dispatcher = Dispatcher(ledger.work(Model(), Metrics()))
        self.random, self.deadly, self.mishaps = random.Random(seed), set(deadly), list(mishaps)
        self.numbers, self.deaths = count(), Counter()
        # Each process's calls, which wait for an answer or compute; and blocks after each stage.
        self.calls, self.blocks = {}, [[], []]
        for stage, size in enumerate(actors):
            for actor in range(size):
                self.start(stage, f"{stage}-{actor}")

    def start(self, stage, actor):
        process = Process(stage, actor, "node", "host", next(self.numbers))
        self.calls[process] = []
        self.dispatcher.started(process)
        self.dispatcher.loaded(process)

    def kill(self, process, with_its_node):
        calls = self.calls.pop(process)
        if process.stage and self.random.random() < 0.5:
            self.blocks[0] += [(call["piece"], call["rows"], None) for call in calls]
        elif process.stage:
            # Ray keeps a block for the restarted actor; only with a node can it be gone for good.
            waiting = [call for call in calls if not call["running"] and not with_its_node]
            self.blocks[0] += [(call["piece"], call["rows"], None) for call in waiting]
        if with_its_node:
            self.blocks = [[one for one in kept if one[2] != process] for kept in self.blocks]
        self.dispatcher.died(process, with_its_node)
        self.start(process.stage, process.actor)

    def step(self):
        process = self.random.choice(list(self.calls))
        calls, chance = self.calls[process], self.random.random()
        running = [call for call in calls if call["running"]]
        if self.mishaps and chance < 0.05:
            self.kill(process, self.mishaps.pop())
        elif chance < 0.3 and self.blocks[1]:
            self.dispatcher.arrived(*self.blocks[1].pop(0)[:2])
        elif chance < 0.6 and running:
            self.compute(process, self.random.choice(running))
        elif len(calls) < 2 - process.stage and (not process.stage or self.blocks[0]):
            piece, rows, _ = self.blocks[0].pop(0) if process.stage else (None, None, None)
            calls.append({"piece": piece, "rows": rows, "running": False, "n": next(self.numbers)})
            self.dispatcher.ask((calls, calls[-1]), process, piece)
        for (own, call), piece, rows in self.dispatcher.answers(lambda: True):
            if piece is None:
                own.remove(call)
            else:
                call.update(piece=piece, rows=call["rows"] or rows, running=True)

    def compute(self, process, call):
        if any((process.stage, row) in self.deadly for row in call["rows"]["id"].to_pylist()):
            self.deaths[process.stage] += 1
            self.kill(process, with_its_node=False)
        else:
            self.calls[process].remove(call)
            self.dispatcher.computed(process, call["piece"])
            self.blocks[process.stage].append((call["piece"], call["rows"], process))

    def run(self):
        for _ in range(50_000):
            if not self.dispatcher.shards_left:
                return self
            self.step()
        raise AssertionError("the run never ended")


@settings(max_examples=150)
@given(
    seed=st.integers(0, 10**6),
    size=st.sampled_from([1, 3, 20]),
    actors=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    deadly=st.dictionaries(st.integers(0, 5), st.integers(0, 1), max_size=1),
    losses=st.integers(0, 6),
    kills=st.integers(0, 1),
)
def test_each_row_comes_once_and_only_deadly_ones_fail(seed, size, actors, deadly, losses, kills):
    ledger, mishaps = Ledger(6, size), [True] * losses + [False] * kills
    random.Random(seed).shuffle(mishaps)
    Simulation(ledger, seed, actors, {(at, row) for row, at in deadly.items()}, mishaps).run()

    ledger.assert_each_row_once()
    assert set(ledger.failed) == set(deadly)


@pytest.mark.parametrize("stage", [0, 1])
def test_one_deadly_row_in_a_large_shard_costs_four_deaths(stage):
    ledger = Ledger(3, 256)
    assert Simulation(ledger, 0, deadly={(stage, 300)}).run().deaths == {stage: 4}
    assert list(ledger.failed) == [300]


def test_neighbouring_deadly_rows_do_not_stop_the_run():
    ledger = Ledger(3, 200)
    Simulation(ledger, 0, deadly={(0, row) for row in range(10)}).run()
    assert list(ledger.failed) == list(range(10))


@pytest.mark.parametrize("size", [1, 50])
@pytest.mark.parametrize("stage", [0, 1])
def test_a_stage_that_dies_on_every_row_stops_the_run_with_nothing_blamed(stage, size):
    ledger = Ledger(10, size)
    with pytest.raises(EvalrayError, match="keeps dying, whichever rows it gets"):
        Simulation(ledger, 0, deadly={(stage, row) for row in range(500)}).run()
    assert not ledger.saved


def test_a_row_that_takes_its_node_down_is_named_but_never_blamed():
    ledger = Ledger(1, 4)
    simulation = Simulation(ledger, 0, deadly={(0, 2)})
    kill = simulation.kill
    simulation.kill = lambda process, with_its_node: kill(process, True)
    with pytest.raises(EvalrayError, match="8 nodes were lost while computing row 2"):
        simulation.run()
