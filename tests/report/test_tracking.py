"""`export --format mlflow`, against a real local store."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest

from evalray.report.tracking import log_to_mlflow
from tests.report.commands import evalray
from tests.report.runs import copying, make_run, passages

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("mlflow"), reason="needs the extra mlflow"),
]

TRUTHS = passages(8)
OUTPUTS = {"none": copying(TRUTHS, list(range(20, 28))), "memfree:n=6+scrub": copying(TRUTHS, 5)}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """One for all the tests, since making its tables takes seconds."""
    return tmp_path_factory.mktemp("mlflow") / "store"


@pytest.fixture(autouse=True)
def environment(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    with patch.dict(os.environ, own | {"MLFLOW_EXPERIMENT_NAME": request.node.name}, clear=True):
        yield


def logged(store):
    """The runs of this test's experiment."""
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{store}/mlflow.db")
    experiment = client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"])
    return {run.info.run_id: run for run in client.search_runs([experiment.experiment_id])}


def report_of(run):
    return Path(run.info.artifact_uri.removeprefix("file://"), "report.html")


def test_settings_metrics_and_report_arrive(store, tmp_path):
    run = make_run(tmp_path / "news", OUTPUTS, TRUTHS, settings={"fail_if": "lcs_word > 20"})
    result = evalray("export", run.path, "--format", "mlflow", "-o", store)
    assert "--redact" in result.stderr
    [found] = logged(store).values()
    metrics, tags = found.data.metrics, found.data.tags
    mean = run.analysis.figure("none", "lcs_word")
    figures = [metrics[f"none/lcs_word{end}"] for end in (".low", "", ".high", ".max")]
    assert figures == [mean.low, 23.5, mean.high, 27]
    assert metrics["memfree_n_6_scrub/lcs_word"] == 5
    assert (metrics["none/rows"], metrics["none/failed"]) == (8, 0)
    assert tags["evalray.group.memfree_n_6_scrub"] == "memfree:n=6+scrub"
    assert (found.info.run_name, found.info.status) == ("news", "FINISHED")
    assert tags["evalray.gates"] == "failed"
    assert found.data.params["model"] == "tiny/model"
    assert report_of(found).is_relative_to(store)
    assert "p0w1" in report_of(found).read_text()
    assert [path.name for path in tmp_path.iterdir()] == ["news"]


def test_exporting_again_adds_nothing_unless_the_run_has_changed(store, tmp_path):
    run = make_run(tmp_path / "run", OUTPUTS, TRUTHS, ids=[f"Title {n}" for n in range(8)])
    first = log_to_mlflow(run, store)
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{store}/mlflow.db"
    assert log_to_mlflow(run) == first
    assert len(logged(store)) == 1
    result = evalray("export", run.path, "--format", "mlflow", "--redact")
    assert f"{first} still has the report with its texts" in result.stderr
    runs = logged(store)
    earlier, [later] = runs.pop(first), runs.values()
    assert earlier.data.tags["evalray.superseded_by"] == later.info.run_id
    assert earlier.info.run_name == "run (superseded)"
    assert later.data.metrics == earlier.data.metrics
    shared = report_of(later).read_text() + str(later.data.params) + str(later.data.tags)
    assert not any(name in shared for name in ("p0w1", "Title 1", "passages.jsonl"))


def test_odd_groups_stay_apart_and_secrets_stay_out(store, tmp_path):
    names = ["a=1", "a+1", "..", "/ü/", "x" * 300, "memfree:unit=token,n=6"]
    outputs = {name: copying(TRUTHS, 3 + place) for place, name in enumerate(names)}
    run = make_run(tmp_path / "run", outputs, TRUTHS)
    saved = json.loads(run.folder.manifest_path.read_text())
    saved["settings"] |= {
        "base_url": "http://me:hunter2@localhost/v1?api_key=hunter2",
        "engine_arg": {"hf_token": "hunter2", "max_num_batched_tokens": 64},
        "extra_body": {"headers": {"Authorization": "Bearer hunter2"}},
        "method": ["mine.py:Guard:password=hunter2,n=6", names[-1]],
    }
    run.folder.manifest_path.write_text(json.dumps(saved))
    evalray("export", run.path, "--format", "mlflow", "-o", store)
    [found] = logged(store).values()
    means = [value for key, value in found.data.metrics.items() if key.endswith("/lcs_word")]
    assert sorted(means) == [3, 4, 5, 6, 7, 8]
    assert "hunter2" not in str(found.data.params) + report_of(found).read_text()
    assert found.data.params["method"] == f"mine.py:Guard:password=***,n=6\n{names[-1]}"
    assert "max_num_batched_tokens=64" in found.data.params["engine_arg"]


def test_a_broken_run_does_not_read_as_a_good_one(store, tmp_path):
    part = make_run(tmp_path / "part", OUTPUTS, TRUTHS, finished=False)
    refused = evalray("export", part.path, "--format", "mlflow", "-o", store, code=2)
    assert "finish it" in refused.stderr
    log_to_mlflow(make_run(tmp_path / "lost", {"m": [None] * 8}, TRUTHS), store)
    [found] = logged(store).values()
    assert (found.info.status, found.data.metrics["m/failed"]) == ("FAILED", 8)
    assert "m/lcs_word" not in found.data.metrics


def test_a_store_that_cannot_be_used_is_refused_plainly(store, tmp_path):
    run = make_run(tmp_path / "run", {"m": copying(TRUTHS, 5)}, TRUTHS)
    (tmp_path / "notes.db").write_text("Not a database")
    export = ("export", run.path, "--format", "mlflow", "-o")
    for place in (tmp_path / "notes.db", tmp_path / "notes.db/store", run.folder.manifest_path):
        assert "-o" in evalray(*export, place, code=2).stderr
    assert "hunter2" not in evalray(*export, "unknown://me:hunter2@localhost", code=1).stderr
    assert "mlflow" in evalray("export", run.path, "-o", "a.csv", "--redact", code=2).stderr


def test_a_users_command_sends_no_telemetry(store, tmp_path):
    """MLflow holds it back by itself under pytest and in CI, so this has neither's variables."""
    run = make_run(tmp_path / "run", {"m": copying(TRUTHS, 5)}, TRUTHS)
    code = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        print("contact", arguments)
        raise OSError
sys.addaudithook(refuse)
from evalray.cli import cli
cli.main(sys.argv[1:], standalone_mode=False)
from mlflow.telemetry import get_telemetry_client
assert get_telemetry_client() is None
"""
    own = {"PYTHONPATH": os.pathsep.join(sys.path), "HOME": str(tmp_path)}
    own["MLFLOW_EXPERIMENT_NAME"] = os.environ["MLFLOW_EXPERIMENT_NAME"]
    command = [sys.executable, "-c", code, "export", run.path, "--format", "mlflow", "-o", store]
    done = subprocess.run(command, env=own, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert str(store) in done.stderr
