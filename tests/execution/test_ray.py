"""Real Ray, through the real command."""

import json
import os
import shutil
import signal
from contextlib import contextmanager, suppress

import pandas as pd
import psutil
import pytest

from tests.commands import invoke, spawn, write_corpus, write_rows
from tests.execution.cluster import wait_for
from tests.models.openai_server import OpenAIServer

pytestmark = pytest.mark.cluster

# Holds one shard back while a file exists, so that a test can strike in mid-run.
OWN = """
import os, sys, time
from evalray.methods import Method

class Held(Method):
    folder: str

    def rewrite(self, message):
        in_worker = sys.argv[0].endswith("worker.py")
        while in_worker and "{marker}" in message.user and os.path.exists(self.folder + "/hold"):
            time.sleep(0.1)
        return message
"""
# The same for a model behind a server, where no process needs seconds to import torch.
SERVED = """
import os, time
from evalray import Metric, SimpleSuite

class Held(SimpleSuite):
    inputs = ("text",)
    metrics = [Metric("size", "Size", 0, None, "lower")]

    def score(self, row, model):
        while row["id"] == "17" and os.path.exists("{folder}/hold"):
            time.sleep(0.1)
        return {{"size": len(row["text"])}}
"""


@pytest.fixture
def command(small_run, tmp_path):
    data = write_corpus(tmp_path / "corpus.jsonl", 24)
    marker = json.loads(data.read_text().splitlines()[17])["text"][:60]
    (tmp_path / "own.py").write_text(OWN.format(marker=marker))
    methods = [f"{tmp_path}/own.py:Held:folder={tmp_path}", "memfree:n=2", "top-k", "rcad"]
    flags = [part for method in methods for part in ("--method", method)]
    return [*small_run, *flags, "--temperature", 0.8, "--shard-size", 4, "--executor", "ray"]


@pytest.fixture
def served(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"id": row, "text": "a"} for row in range(24)])
    (tmp_path / "own.py").write_text(SERVED.format(folder=tmp_path))
    with OpenAIServer() as server:
        flags = ["--backend", "openai", "--base-url", server.url, "-m", "served"]
        flags += ["-d", data, "-o", tmp_path / "run"]
        yield ["run", f"{tmp_path}/own.py:Held", *flags, "--shard-size", 4, "--executor", "ray"]


def saved(tmp_path):
    return {path.name: path.stat().st_mtime_ns for path in tmp_path.glob("run/samples/*.parquet")}


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


def stage_workers(family):
    return [process for process in alive(family) if "MapWorker" in " ".join(process.cmdline())]


@contextmanager
def held(command, tmp_path):
    """A run with every shard saved but one, and the processes that it started."""
    (tmp_path / "hold").touch()
    driver = spawn(*command, start_new_session=True)
    family = []
    try:
        wait_for(lambda: len(saved(tmp_path)) == 5 or driver.poll() is not None)
        assert driver.poll() is None, driver.stderr.read()
        family += psutil.Process(driver.pid).children(recursive=True)
        yield driver, family
    finally:
        driver.kill()
        # After kill -9, two of Ray's idle agents take a minute to notice.
        for process in alive(family):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def assert_equals_an_undisturbed_inline_run(command, tmp_path):
    assert invoke(*command, "--executor", "inline", "-o", tmp_path / "inline").exit_code == 0
    rows, expected = (pd.read_parquet(tmp_path / name / "samples") for name in ("run", "inline"))
    assert len(rows) == 96
    pd.testing.assert_frame_equal(rows, expected, atol=1e-5)


def test_a_run_resumes_after_kill_9_with_other_workers_and_is_quiet(command, tmp_path):
    with held(command, tmp_path) as (driver, family):
        workers = stage_workers(family)
        driver.kill()
        wait_for(lambda: not alive(workers))
    before = saved(tmp_path)
    (tmp_path / "hold").unlink()
    (tmp_path / "run/samples" / min(before)).unlink()
    del before[min(before)]

    again = spawn(*command, "--workers", 2, "--json")
    output, messages = again.communicate()

    assert again.returncode == 0
    assert json.loads(output)["rows"] == 96
    resuming, keeping = (line for line in messages.splitlines() if not line.startswith("takedown "))
    assert resuming == "Resuming: 64 samples are saved already."
    assert keeping.endswith("own.py may have changed since.")
    assert before.items() <= saved(tmp_path).items()
    assert_equals_an_undisturbed_inline_run(command, tmp_path)


@pytest.mark.parametrize(
    ("send", "stop", "kind"),
    [(os.killpg, signal.SIGINT, "command"), (os.kill, signal.SIGTERM, "served")],
)
def test_ctrl_c_keeps_what_is_finished_and_leaves_no_process(request, tmp_path, send, stop, kind):
    with held(request.getfixturevalue(kind), tmp_path) as (driver, family):
        sockets = [one for process in family for one in process.net_connections()]
        listening = [one.laddr.ip for one in sockets if one.status == "LISTEN"]
        send(driver.pid, stop)
        _, messages = driver.communicate(timeout=400)
        # Ray does not wait for the workers that it kills.
        wait_for(lambda: not alive(family), seconds=30)

    assert driver.returncode == 130
    assert messages.splitlines()[-1].startswith("Interrupted")
    assert "Traceback" not in messages
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}
    assert len(saved(tmp_path)) == 5
    assert json.loads((tmp_path / "run/manifest.json").read_text())["status"] == "interrupted"


def test_a_worker_that_cannot_load_ends_the_run_with_one_line(small_run, tiny_model, tmp_path):
    # A missing layer shows only when the weights load.
    config = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 9}))
    driver = spawn(*small_run, "-m", config.parent, "--executor", "ray")
    _, messages = driver.communicate(timeout=400)
    assert driver.returncode == 2
    assert "lacks" in messages.splitlines()[-1]
    assert "Traceback" not in messages
