"""What a user is told before, during and after a run."""

import json
from dataclasses import replace

import pyarrow as pa
import pytest

from evalray import api
from evalray.errors import InputError
from evalray.execution import progress
from evalray.execution.executor import InlineExecutor
from evalray.models.backends import ModelSpec
from evalray.models.encoder import Encoder
from tests import tiny
from tests.commands import invoke


def test_a_dry_run_loads_and_writes_nothing_and_counts_the_real_prompts(
    small_run, tmp_path, monkeypatch
):
    command = [*small_run, "--method", "none", "--method", "memfree:n=2", "--shard-size", 4]
    with monkeypatch.context() as patched:
        patched.delattr(ModelSpec, "load")
        patched.delattr(Encoder, "__init__")
        dry = invoke(*command, "--dry-run", "--json", "--executor", "ray", "--workers", 2)
        assert invoke(*command, "--dry-run", "--method", "rcad").exit_code == 0
    told = json.loads(dry.stdout)
    assert not (tmp_path / "run").exists()
    assert (told["rows"], told["samples"], told["shards"]) == (10, 20, 3)
    assert told["plan"].startswith("2 model workers, each with")

    assert invoke(*command).exit_code == 0
    tokenizer = tiny.make_tokenizer()
    prompts = api.open_run(tmp_path / "run").samples()["prompt"]
    read = sum(len(tokenizer.encode(prompt)) for prompt in prompts)
    assert told["tokens"] == {"prompt": read, "most_output": 20 * 12, "estimated": False}
    assert "where 3 of the shards are saved" in invoke(*command, "--dry-run").stdout
    assert "another run:\n  - --seed" in invoke(*command, "--dry-run", "--seed", 1).stderr


def test_python_callers_are_sent_to_the_preview():
    with pytest.raises(InputError, match="preview"):
        api.run({"model": "m", "data": "d", "dry_run": True})


def test_a_log_shows_the_rate_and_the_time_left_without_the_loading(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    with progress.ProgressBar("takedown", total=1000, saved=200) as bar:
        for now in range(500, 525):  # noqa: B007
            bar.advance(worked=4)
    assert capsys.readouterr().err.splitlines()[-1] == (
        "takedown  28%  200/1,000 saved, 4 samples/s, 0:02:59 left"
    )


def test_a_row_that_is_set_aside_counts_as_failed_until_it_is_tried_again(
    small_run, tmp_path, monkeypatch
):
    def without_the_first_row(executor, work):
        def commit(shard, samples):
            failed = work.failed_samples(work.fetch(shard)[:1], "The row killed its worker.")
            work.commit(shard, pa.concat_tables([failed, samples[2:]]))

        run(executor, replace(work, commit=commit))

    command, run = (
        [*small_run, "--method", "none", "--method", "top-k", "--json", "--shard-size", 10],
        InlineExecutor.run,
    )
    with monkeypatch.context() as patched:
        patched.setattr(InlineExecutor, "run", without_the_first_row)
        summary = json.loads(invoke(*command).stdout)
    samples = api.open_run(tmp_path / "run").samples()

    assert (summary["failed"], summary["empty"], summary["metrics"][0]["n"]) == (2, 0, 9)
    assert samples["truth"].notna().all()
    assert "The row killed its worker." in (tmp_path / "run/report.html").read_text()
    assert json.loads(invoke(*command, "--retry-failed").stdout)["failed"] == 0
