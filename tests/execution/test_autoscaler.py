"""Ray's own autoscaler, on a head that offers nothing and has no workers."""

import json
import sys

import pytest

from tests.commands import write_corpus
from tests.execution.cluster import HEAD_ADDRESS, ROOT, Cluster

pytestmark = pytest.mark.cluster
NODE_TYPES = {
    "gpu": {"resources": {"CPU": 2, "GPU": 1, "accelerator_type:L4": 1}, "max_workers": 3},
    "cpu": {"resources": {"CPU": 2}, "max_workers": 1},
}
RUN = """
import json, logging, sys
from dataclasses import replace
from evalray import TakedownSettings
from evalray.execution.executor import open_executor
from tests.execution.stages import Ledger, Meeting, Metrics

logging.basicConfig(format="%(message)s")
logging.getLogger("evalray").setLevel(logging.INFO)
settings = TakedownSettings(model="unused", data="unused", **json.loads(sys.argv[1]))
# Long enough for Ray Data to ask the autoscaler for more, which it does every ten seconds.
ledger = Ledger(80)
with open_executor(settings) as executor:
    executor.run(ledger.work(Meeting(4, folder=sys.argv[2], nodes=2), Metrics()))
ledger.assert_each_row_once()
print(json.dumps(ledger.rows))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), node_types=NODE_TYPES) as started:
        yield started


def on_the_head(cluster, *arguments, env=None):
    environment = {"RAY_ADDRESS": HEAD_ADDRESS, **(env or {})}
    process = cluster.head.spawn(sys.executable, *arguments, cwd=ROOT, env=environment)
    said, _ = process.communicate(timeout=400)
    print(said)
    return said, process.returncode


def test_more_workers_than_the_node_types_allow_are_refused_at_once(cluster, tmp_path):
    command = ["-m", "evalray", "takedown", "-m", "unread", "-o", tmp_path / "run"]
    data = write_corpus(tmp_path / "corpus.jsonl", 2)
    said, code = on_the_head(cluster, *command, "-d", data, "--workers", "4:8")

    assert code == 2
    assert "more than the 3 that fit" in said
    assert "3 of 'gpu' (2 CPUs and 1 L4 GPU)" in said


def test_pools_grow_from_zero_each_on_its_own_kind_of_node_and_no_further(cluster, tmp_path):
    settings = json.dumps({"workers": "1:2", "accelerator_type": "L4"})
    said, code = on_the_head(cluster, "-c", RUN, settings, tmp_path)

    assert code == 0, said
    rows = json.loads(said.splitlines()[-1])
    assert {(row["Meeting"], row["Metrics"]) for row in rows} == {("gpu", "cpu")}
    assert len(cluster.head.processes("raylet/raylet")) == 1 + 2 + 1
