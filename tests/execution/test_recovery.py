"""Crashes and their recovery, with a stand-in for Ray that retries each block on its own worker."""

import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.errors import EvalrayError
from evalray.execution.attempts import Attempts
from evalray.execution.recovery import Recovery
from tests.execution.stages import Ledger, Metrics, Model


class Simulation:
    """`deadly` holds (stage, row). `mishaps` are deaths by chance: True where the node goes too."""

    def __init__(self, ledger, seed=0, deadly=(), mishaps=(), takes_node=False):
        self.random, self.deadly, self.mishaps = random.Random(seed), set(deadly), list(mishaps)
        self.takes_node, self.deaths, self.warnings = takes_node, Counter(), []
        Recovery(ledger.work(Model(), Metrics()), self.run_pass).run()

    def run_pass(self, todo):
        self.attempts = Attempts(
            ["model", "metrics"], todo.is_proven, todo.one_at_a_time, self.warnings.append
        )
        self.nodes = [0, 1]
        self.waiting, self.running = [list(range(todo.count)), []], [[], []]
        for stage in (0, 1):
            self.start(stage)
        while any(self.waiting + self.running):
            stage = self.random.randrange(2)
            waiting, running = self.waiting[stage], self.running[stage]
            if self.mishaps and self.random.random() < 0.05:
                self.kill(stage, self.mishaps.pop())
            elif waiting and len(running) < (1 if stage or todo.one_at_a_time else 3):
                block = waiting.pop(0)
                running += [block] if self.attempts.begin(stage, block) else []
            elif running:
                self.compute(todo, stage, self.random.choice(running))
        return self.attempts.suspects

    def start(self, stage):
        self.attempts.notice_losses(self.nodes)
        self.attempts.started(stage, stage, self.nodes[stage], "host")
        self.attempts.loaded(stage)

    def kill(self, stage, with_its_node):
        self.waiting[stage][:0], self.running[stage][:] = self.running[stage], []
        self.nodes[stage] += 2 * with_its_node
        self.start(stage)

    def compute(self, todo, stage, block):
        rows = todo.rows(block)
        if any((stage, row) in self.deadly for row in rows["id"].to_pylist()):
            self.deaths[stage] += 1
            return self.kill(stage, self.takes_node)
        self.running[stage].remove(block)
        self.attempts.end(stage, block)
        return todo.deliver(block, rows) if stage else self.waiting[1].append(block)


@settings(max_examples=100)
@given(
    seed=st.integers(0, 10**6),
    size=st.sampled_from([1, 3, 20]),
    deadly=st.dictionaries(st.integers(0, 5), st.integers(0, 1), max_size=2),
    losses=st.integers(0, 4),
    kills=st.integers(0, 1),
)
def test_each_row_comes_once_and_only_deadly_ones_fail(seed, size, deadly, losses, kills):
    ledger, mishaps = Ledger(6, size), [True] * losses + [False] * kills
    random.Random(seed).shuffle(mishaps)
    Simulation(ledger, seed, {(at, row) for row, at in deadly.items()}, mishaps)

    ledger.assert_each_row_once()
    assert set(ledger.failed) == set(deadly)


@pytest.mark.parametrize("stage", [0, 1])
@pytest.mark.parametrize(("size", "deaths"), [(1, 3), (16, 4), (256, 5)])
def test_one_deadly_row_costs_a_few_deaths(stage, size, deaths):
    ledger = Ledger(3, size)
    assert Simulation(ledger, deadly={(stage, size)}).deaths == {stage: deaths}
    assert list(ledger.failed) == [size]


def test_neighbouring_deadly_rows_do_not_stop_the_run():
    ledger = Ledger(3, 200)
    Simulation(ledger, deadly={(0, row) for row in range(10)})
    assert list(ledger.failed) == list(range(10))


def test_many_deadly_rows_are_all_set_aside():
    ledger, deadly = Ledger(400, 2), range(5, 800, 20)
    Simulation(ledger, deadly={(0, row) for row in deadly})
    assert list(ledger.failed) == list(deadly)


@pytest.mark.parametrize("size", [1, 50])
@pytest.mark.parametrize("stage", [0, 1])
def test_a_stage_that_dies_on_every_row_stops_the_run_with_nothing_blamed(stage, size):
    ledger = Ledger(10, size)
    with pytest.raises(EvalrayError, match="keeps dying, whichever rows it gets"):
        Simulation(ledger, deadly={(stage, row) for row in range(500)})
    assert not ledger.saved


def test_a_row_that_takes_its_node_down_is_set_aside_too():
    ledger = Ledger(2, 4)
    simulation = Simulation(ledger, deadly={(0, 2)}, takes_node=True)
    assert list(ledger.failed) == [2]
    assert set(simulation.warnings) == {"A model worker was lost with the node host."}


def test_a_block_that_vanishes_stops_the_run():
    with pytest.raises(EvalrayError, match="Shard 0 came back without rows"):
        Recovery(Ledger(1).work(Model()), lambda todo: {}).run()


def test_a_worker_that_keeps_dying_while_it_loads_stops_the_run():
    attempts = Attempts(["model"], is_proven=True, one_at_a_time=True, warn=print)
    for _ in range(3):
        attempts.started("worker", 0, "node", "host")
    with pytest.raises(EvalrayError, match="model worker on host keeps dying while it loads"):
        attempts.started("worker", 0, "node", "host")
