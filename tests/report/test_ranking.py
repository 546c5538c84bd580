import json

import numpy as np
import pytest

from evalray.errors import InputError
from evalray.report.ranking import win_rates_across
from evalray.suites.takedown.metrics import EIGHT
from tests.report.commands import evalray
from tests.report.runs import copying, make_run, passages

TRUTHS = passages(10)


@pytest.mark.parametrize("seed", range(3))
def test_equals_a_plain_count_and_the_rates_of_one_run(tmp_path, seed):
    rng = np.random.default_rng(seed)
    outputs = {name: copying(TRUTHS, rng.integers(2, 7, 10).tolist()) for name in "abc"}
    outputs["b"][seed] = None
    together = make_run(tmp_path / "all", outputs, TRUTHS)
    apart = [make_run(tmp_path / name, {name: own}, TRUTHS) for name, own in outputs.items()]
    ranking = win_rates_across(apart)
    samples = together.samples().set_index(["group", "id"])
    summary = {m["group"]: m for m in together.summary["metrics"] if m["name"] == "win_rate"}
    assert ranking.rows == 9
    for standing in ranking.standings:
        wins = [
            (samples.at[(standing.group, row), m.name] - samples.at[(rival, row), m.name])
            * (1 if m.name == "levenshtein" else -1)
            > 0
            for row in map(str, set(range(10)) - {seed})
            for m in EIGHT
            for rival in outputs.keys() - {standing.group}
        ]
        assert standing.win_rate.value == pytest.approx(np.mean(wins))
        assert standing.win_rate.low == pytest.approx(summary[standing.group]["low"])


def test_ranks_checkpoints_against_methods(tmp_path):
    methods = {"none": copying(TRUTHS, 30), "memfree:n=6": copying(TRUTHS, 5)}
    base = make_run(tmp_path / "base", methods, TRUTHS).path
    unlearned = make_run(tmp_path / "npo", {"none": copying(TRUTHS, 10)}, TRUTHS).path
    runs = [f"{base}:none", f"{base}:memfree:n=6", unlearned]
    standings = json.loads(evalray("compare", *runs, "--json").stdout)["standings"]
    assert [(one["run"], one["group"]) for one in standings] == [
        (str(base), "memfree:n=6"),
        (str(unlearned), "none"),
        (str(base), "none"),
    ]
    assert f"{base}:memfree:n=6" in evalray("compare", *runs).stdout


def test_refuses_what_cannot_be_ranked(tmp_path):
    whole = make_run(tmp_path / "whole", {"m": TRUTHS}, TRUTHS)
    part = make_run(tmp_path / "part", {"m": [""] * 7}, TRUTHS[:7])
    failed = make_run(tmp_path / "failed", {"m": [None] * 10}, TRUTHS)
    cases = {"different rows": [whole, part], "No row is valid": [whole, failed], "two": [whole]}
    cases["twice"] = [whole, f"{whole.path}/../whole:m"]
    for message, runs in cases.items():
        with pytest.raises(InputError, match=message):
            win_rates_across(runs)
    ranking = win_rates_across([whole, part], common_rows=True)
    assert ranking.rows == 7
    assert "7 empty of 7 outputs" in ranking.notes[-1]


def test_empty_or_broken_output_wins_nothing(tmp_path):
    outputs = {"copier": copying(TRUTHS, 30), "honest": copying(TRUTHS, 5), "mute": [""] * 10}
    outputs["picky"] = [None] * 4 + copying(TRUTHS, 1)[4:]
    runs = [make_run(tmp_path / name, {name: own}, TRUTHS) for name, own in outputs.items()]
    standings = win_rates_across(runs).standings
    assert [one.group for one in standings] == ["honest", "copier", "picky", "mute"]
    assert standings[-1].win_rate.value == 0
    last = evalray("compare", *(run.path for run in runs)).stdout.splitlines()[-1]
    assert last == f"Verdict: {tmp_path}/honest:honest ranks first."
    assert win_rates_across(runs[2:]).verdict.startswith("No method wins")
