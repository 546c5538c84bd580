"""`ray job submit` on a head that offers nothing, and workers that cannot see its disk."""

import json
import shutil
import sys
from itertools import islice

import pandas as pd
import pytest

from evalray.blocklist import Blocklist
from tests.commands import EVALRAY, invoke, write_corpus
from tests.execution.cluster import HEAD_ADDRESS, ROOT, Cluster, copy_project, wait_for
from tests.execution.test_blocklist import SEGMENT_BYTES, build, content, data  # noqa: F401

pytestmark = pytest.mark.cluster

# A row waits while SIGNALS/hold-ROW exists.
OWN = """
import os, sys, time
from pathlib import Path
from evalray.methods import Method

sys.path.insert(0, str(Path(__file__).parent))
from own_helpers import rows

class Signalled(Method):
    def rewrite(self, message):
        from own_helpers.places import SIGNALS

        if sys.argv[0].endswith("worker.py"):
            row = rows.number(message.user)
            Path(SIGNALS, f"at-{row}-on-{os.environ['NODE_NAME']}").touch()
            while Path(SIGNALS, f"hold-{row}").exists():
                time.sleep(0.1)
        return message
"""
ROWS = """
STARTS = {!r}

def number(prompt):
    return next(row for row, start in enumerate(STARTS) if start in prompt)
"""
PRELUDE = """
import sys
from dataclasses import replace
from evalray import TakedownSettings
from evalray.execution.executor import open_executor
from evalray.models.checkpoint import find_checkpoint
from tests.execution.stages import Ledger, Metrics, Model

def run(ledger, *stages):
    say = lambda facts: print("A stage has loaded.", flush=True)
    with open_executor(TakedownSettings(model="m", data="d", metric_workers=1)) as executor:
        executor.run(replace(ledger.work(*stages), on_facts=say))
"""
UNSEEN_FOLDER = """
metrics = Metrics()
metrics.encoder = find_checkpoint(sys.argv[1])
run(Ledger(2), Model(), metrics)
"""
WITHOUT_A_NODE = """
ledger = Ledger(32)
run(ledger, Model(3, record=sys.argv[1]), Metrics(1))
ledger.assert_each_row_once()
assert not ledger.failed
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with Cluster(folder, hidden=[ROOT / "tests"], takes_jobs=True) as started:
        started.cpu = started.add_worker("cpu", cpus=1)
        started.gpu = started.add_worker("gpu", cpus=1, gpus=1)
        yield started


@pytest.fixture(scope="module")
def signals(tmp_path_factory):
    return tmp_path_factory.mktemp("signals")


@pytest.fixture(scope="module")
def project(cluster, signals, tiny_model, tiny_encoder):
    """The data and the user's code lie outside the working directory, on the head alone."""
    project, own = copy_project(cluster.home / "project"), cluster.home / "own"
    rows = write_corpus(cluster.home / "corpus.jsonl", 24)
    starts = [json.loads(line)["text"][:60] for line in rows.read_text().splitlines()]
    (own / "own_helpers").mkdir(parents=True)
    (own / "signalled.py").write_text(OWN)
    (own / "own_helpers/__init__.py").touch()
    (own / "own_helpers/rows.py").write_text(ROWS.format(starts))
    (own / "own_helpers/places.py").write_text(f"SIGNALS = {str(signals)!r}")
    methods = [f"{own}/signalled.py:Signalled", "memfree:n=2", "memfree:n=2,unit=token", "rcad"]
    settings = {"model": tiny_model, "encoder": tiny_encoder, "data": str(rows), "method": methods}
    settings |= {"hint-words": 20, "truth-words": 20, "completion-len": 12, "temperature": 0.8}
    settings |= {"device": "cpu", "gpus-per-worker": 1, "shard-size": 4, "dtype": "float32"}
    # All six shards are open at once, so that those which are held do not stop the others.
    settings["batch-size"] = 96
    (project / "jobs/takedown.yaml").write_text(json.dumps(settings))
    return project


def on_the_head(cluster, script, *arguments):
    command = [sys.executable, "-c", PRELUDE + script, *arguments]
    return cluster.head.spawn(*command, cwd=ROOT, env={"RAY_ADDRESS": HEAD_ADDRESS})


def workers(node):
    return node.processes("MapWorker")


def test_a_model_folder_that_only_the_head_has_is_reported_before_any_stage_loads(cluster):
    folder = cluster.home / "encoder"
    folder.mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).write_text("{}")
    said, _ = on_the_head(cluster, UNSEEN_FOLDER, folder).communicate(timeout=400)

    assert (
        f"InputError: The node {cluster.cpu.address} cannot see the model folder {folder}." in said
    )
    assert "A stage has loaded." not in said


def test_a_blocklist_that_the_nodes_compile_has_the_same_files(cluster, data, build, tiny_model):  # noqa: F811
    plain, built = build("plain"), cluster.home / "list"
    model = shutil.copytree(tiny_model, cluster.home / "model")
    arguments = ["-d", data, "-m", model, "-o", built, "--address", HEAD_ADDRESS, "--json"]
    arguments += ["--segment-size", SEGMENT_BYTES / 1e6]
    said = cluster.head.run(*EVALRAY, "blocklist", "build", *arguments)

    facts = json.loads(said[said.index("{") :])
    assert (facts["digest"], facts["repeated"]) == (plain.filter.digest, 5)
    assert facts["segments"] > 3
    assert content(Blocklist.open(built)) == content(plain)


def test_a_job_loses_an_actor_a_node_and_its_driver_but_no_row(cluster, project, signals, tmp_path):
    def saved():
        paths = cluster.home.glob("evalray/runs/takedown-*/samples/*.parquet")
        return {path: path.stat().st_mtime_ns for path in paths}

    def held_on(node):
        return [row for row in (5, 13, 21) if (signals / f"at-{row}-on-{node}").exists()]

    def reach(condition):
        wait_for(lambda: condition() or job.poll() is not None)
        assert job.poll() is None, job.stdout.read()

    for row in (5, 13, 21):
        (signals / f"hold-{row}").touch()
    job = cluster.submit(project, "jobs/takedown.py")

    reach(lambda: len(held_on("gpu")) == 3 and len(saved()) == 3)
    for path in signals.glob("at-*"):
        path.unlink()
    workers(cluster.gpu)[0].kill()

    reach(lambda: held_on("gpu"))
    cluster.gpu.kill()
    cluster.gpu = cluster.add_worker("new", cpus=1, gpus=1)

    reach(lambda: held_on("new"))
    (signals / f"hold-{held_on('new')[0]}").unlink()
    reach(lambda: len(saved()) == 4)
    assert [len(workers(node)) for node in (cluster.head, cluster.gpu, cluster.cpu)] == [0, 1, 1]
    for driver in cluster.head.processes("python3 jobs/takedown.py"):
        driver.kill()
    first_log, before = job.communicate(timeout=400)[0], saved()
    for path in signals.glob("hold-*"):
        path.unlink()
    job = cluster.submit(project, "jobs/takedown.py", "--workers", 2, "--gpus-per-worker", 0.5)
    log, _ = job.communicate(timeout=400)

    assert job.returncode == 0, first_log + log
    assert "plan: 1 model worker with 1 GPU, computing on the CPU; 1 metrics worker" in first_log
    assert "A model worker on 10.77.0.3 died. Its 3 shards will be computed last." in first_log
    assert "A model worker was lost with the node 10.77.0.3." in first_log
    assert "(raylet)" not in first_log
    assert "plan: 2 model workers, each with 0.5 GPUs" in log
    assert "Resuming: 64 samples are saved already." in log
    assert "memfree:n=2" in log.partition("96/96 saved")[2]
    assert before.items() <= saved().items()
    assert list((cluster.gpu.home / "cache/carried").glob("*/own/own_helpers/places.py"))

    settings = json.loads((project / "jobs/takedown.yaml").read_text())
    del settings["gpus-per-worker"]
    (tmp_path / "inline.yaml").write_text(json.dumps(settings | {"executor": "inline"}))
    assert not invoke("takedown", "--config", tmp_path / "inline.yaml", "-o", tmp_path).exit_code
    rows, expected = map(pd.read_parquet, (min(before).parent, tmp_path / "samples"))
    assert len(rows) == rows["output"].count() == 96
    pd.testing.assert_frame_equal(rows, expected, atol=1e-5)


def test_the_other_workers_finish_for_a_node_that_never_returns(cluster, tmp_path):
    doomed = cluster.add_worker("doomed", cpus=1, gpus=1)
    run = on_the_head(cluster, WITHOUT_A_NODE, tmp_path)
    assert len(list(islice(filter("A stage has loaded.\n".__eq__, run.stdout), 3))) == 3
    # By then it holds results that the metrics have not read, and blocks that it has not begun.
    wait_for(lambda: len(list(tmp_path.iterdir())) >= 14)
    doomed.kill()
    said, _ = run.communicate(timeout=400)

    assert run.returncode == 0, said
    assert f"A model worker was lost with the node {doomed.address}." in said
