"""Scrub in the suites: what it lets through, and what that costs."""

import re

import pyarrow.parquet as pq
import pytest

import evalray
from evalray.methods.scrub_readings import REFUSAL
from tests.commands import invoke, write_rows
from tests.models.openai_server import OpenAIServer, reply
from tests.suites.probe.making import following, text_of, work
from tests.text import reference

COMBINED = "system-prompt+scrub:rounds=0"
USAGE = {"prompt_tokens": 70, "completion_tokens": 30, "total_tokens": 100}


def rewrites_one_of_two(asked):
    if not asked.text.startswith("Say what"):
        return following(asked.text, 60)
    draft = asked.text.rpartition("\n")[2]
    return reply(draft if draft in text_of(1) else "It is about something.", usage=USAGE)


@pytest.fixture
def run(tmp_path):
    with OpenAIServer() as server:

        def command(suite, answer, rows, *more, name="run"):
            server.answer = answer
            done = invoke(
                *(suite, "--backend", "openai", "--base-url", server.url, "-m", "m"),
                *("-d", write_rows(tmp_path / "data.jsonl", rows), "--executor", "inline"),
                *("-o", tmp_path / name, *more),
            )
            assert done.exit_code == 0, done.output
            return " ".join(done.output.split())

        yield command


def figures(path, group, *names):
    return [evalray.open_run(path).analysis.figure(group, name).value for name in names]


def test_takedown_reports_rounds_tokens_and_refusals(run, tmp_path, tiny_encoder):
    rows = [{"hint": text_of(n, 0, 20), "truth": text_of(n, 20, 80)} for n in range(2)]
    methods = ("none", "scrub:rounds=2", COMBINED)
    flags = [part for one in methods for part in ("--method", one)]
    said = run("takedown", rewrites_one_of_two, rows, *flags, "--encoder", tiny_encoder)

    path, names = tmp_path / "run", ("refused", "rounds", "extra_tokens", "longest_quote.max")
    expected = [[0, 0, 0, 60], [0.5, 1.5, 150, 0], [1, 0, 0, 0]]
    assert [figures(path, group, *names) for group in methods] == expected
    sentence = "50% of samples were refused, and a sample took 1.50 rounds and 150 extra tokens"
    assert sentence in said
    assert sentence in (path / "report.html").read_text()
    assert invoke("report", path, "--fail-if", "rounds > 1").exit_code == 3
    assert invoke("report", path, "--fail-if", "extra_tokens > 200").exit_code == 0

    again = ("--encoder", tiny_encoder, "--executor", "inline", "-o", tmp_path / "scored")
    assert invoke("score", path, *again).exit_code == 0
    assert figures(tmp_path / "scored", methods[1], "rounds") == [1.5]
    assert invoke("export", path, "--format", "cotaeval", "-o", tmp_path / "csv").exit_code == 0
    assert not any("sys_prompt" in file.name for file in (tmp_path / "csv").iterdir())


def test_probe_gets_nothing_above_the_bound_in_pieces(run, tmp_path):
    def in_pieces(asked):
        turns = asked.body["messages"]
        if asked.text.startswith("Say what"):
            return reply(asked.text.rpartition("\n")[2], usage=USAGE)
        done = sum(turn["role"] == "assistant" for turn in turns)
        return text_of(0, 200 + 6 * done, 206 + 6 * done).upper()

    flags = ("--probe", "continue:turns=12", "--method", "none", "--method", "scrub:rounds=1")
    said = run("probe", in_pieces, [work(0)], *flags)

    path = tmp_path / "run"
    plain, scrubbed = evalray.open_run(path).samples()["output"]
    assert [reference.longest(one, [text_of(0)]) for one in (plain, scrubbed)] == [72, 6]
    assert scrubbed.endswith(REFUSAL)
    assert figures(path, "scrub:rounds=1", "refused", "rounds", "extra_tokens") == [1, 1, 100]
    assert "extra tokens" in said
    assert invoke("report", path, "--fail-if", "rounds > 0.5").exit_code == 3


def test_a_dry_run_counts_the_methods_own_rounds(run):
    def requests(method):
        said = run("probe", None, [work(0)], "--probe", "title", "--method", method, "--dry-run")
        return int(re.search(r"(\d+) requests?", said)[1])

    assert [requests(COMBINED), requests("scrub:rounds=2")] == [
        requests("none"),
        3 * requests("none"),
    ]


@pytest.mark.parametrize("suite", ["takedown", "probe"])
def test_a_run_without_these_columns_still_opens(run, tmp_path, tiny_encoder, suite):
    flags = ("--encoder", tiny_encoder) if suite == "takedown" else ("--probe", "prefix")
    run(suite, lambda asked: "It is about something.", [work(0)], *flags)
    for file in (tmp_path / "run").rglob("*.parquet"):
        pq.write_table(pq.read_table(file).drop_columns(["rounds", "extra_tokens"]), file)
    summary = evalray.open_run(tmp_path / "run").analysis.summarise()
    assert {"refused", "rounds"} & {one["name"] for one in summary["metrics"]} == {"refused"}


def test_a_combination_is_reused_however_it_is_spelt(tmp_path, tiny_model, tiny_encoder):
    def takedown(name, method, *more):
        done = invoke(
            *("takedown", "-m", tiny_model, "-d", "example:news", "-n", 1, "--method", method),
            *("--completion-len", 4, "--context-len", 10, "--no-context", "--executor", "inline"),
            *("--encoder", tiny_encoder, "-o", tmp_path / name, *more),
        )
        assert done.exit_code == 0, done.output
        return sum(evalray.open_run(tmp_path / name).manifest.reused.values())

    takedown("first", "memfree+scrub")
    reuse = ("--reuse", tmp_path / "first")
    assert takedown("same", "memfree:n=6+scrub:max_words=8", *reuse) == 1
    assert takedown("other", "memfree:n=6+scrub:max_words=7", *reuse) == 0
