"""Runs on S3, against seaweedfs and through the commands."""

import io
import json
import threading

import pandas as pd
import pytest

import evalray
from evalray.runs import RunFolder, lock
from tests.commands import invoke, spawn
from tests.runs.seaweed import KEY, SECRET

pytestmark = pytest.mark.storage

# Fails on one row while a file exists.
OWN = """
import os
from evalray.methods import Method

class Moody(Method):
    folder: str

    def rewrite(self, message):
        assert not ("{marker}" in message.user and os.path.exists(self.folder + "/fail"))
        return message
"""


@pytest.fixture
def local(small_run, tmp_path):
    """Four shards, of which the third has the moody row."""
    marker = json.loads((tmp_path / "corpus.jsonl").read_text().splitlines()[7])["text"][:60]
    (tmp_path / "own.py").write_text(OWN.format(marker=marker))
    methods = ["--method", "top-k", "--method", f"{tmp_path}/own.py:Moody:folder={tmp_path}"]
    return [*small_run, *methods, "--shard-size", 3, "--temperature", 1, "--dtype", "float32"]


@pytest.fixture
def undisturbed(local, tmp_path):
    succeeds(*local)
    return evalray.open_run(tmp_path / "run")


@pytest.fixture
def folder(prefix):
    return RunFolder(prefix / "run")


@pytest.fixture
def command(local, folder):
    return [*local, "-o", folder.path]


def succeeds(*command):
    result = invoke(*command)
    assert result.exit_code == 0, result.stderr
    return result


def uploads(store):
    """The names written since the last call, but for the lock and its like."""
    names = [path.rpartition("/")[2] for method, path in store.requests if method == "PUT"]
    store.requests.clear()
    return [name for name in names if not name.startswith(".")]


def shards(names):
    return sorted(int(name[6:13]) for name in names if name.startswith("shard-"))


def missing(folder):
    """Shards finish in any order."""
    return sorted({0, 1, 2, 3} - set(folder.saved_shards()))


def assert_same_rows(folder, undisturbed):
    run = evalray.open_run(str(folder.path))
    assert run.finished
    pd.testing.assert_frame_equal(run.samples(), undisturbed.samples(), atol=1e-5)


def test_samples_are_reused_from_and_to_s3(prefix, folder, local, undisturbed):
    succeeds(*local, "-o", prefix / "old", "-n", 5, "--reuse", undisturbed.path)
    said = succeeds(*local, "-o", folder.path, "--reuse", prefix / "old").stderr
    assert "Reusing 10 of 20 samples" in said
    assert_same_rows(folder, undisturbed)


def test_a_run_from_s3_to_s3_is_the_local_run(
    store, prefix, folder, local, undisturbed, tmp_path, monkeypatch
):
    with (tmp_path / "corpus.jsonl").open("rb") as file:
        (prefix / "corpus.jsonl").upload(file)
    uploads(store)
    monkeypatch.setenv("EVALRAY_OUTPUT_ROOT", f"{prefix}/")
    result = succeeds(*local, "-d", prefix / "corpus.jsonl", "-o", "./run")

    assert {method for method, _ in store.requests} <= {"GET", "HEAD", "PUT", "DELETE"}
    written = uploads(store)
    assert shards(written) == [0, 1, 2, 3]
    assert written[-3:] == ["summary.json", "manifest.json", "report.html"]
    assert {path.name for path in folder.path.walk()} == set(written)
    assert_same_rows(folder, undisturbed)
    assert evalray.open_run("run").summary == undisturbed.summary
    assert f"{prefix}/run/report.html" in result.stdout
    everything = b"".join(path.read_bytes() for path in folder.path.walk()) + result.output_bytes
    assert KEY.encode() not in everything
    assert SECRET.encode() not in everything


def test_report_compare_and_export(prefix, folder, command, undisturbed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeeds(*command)
    succeeds("report", folder.path, "--redact")
    assert b"<html" in (folder.path / "report-redacted.html").read_bytes()
    succeeds("report", folder.path, undisturbed.path, "-o", prefix / "both.html")
    assert (prefix / "both.html").is_file()

    compared = succeeds("compare", f"{folder.path}:top-k", f"{undisturbed.path}:top-k")
    assert f"{folder.path}, group 'top-k'" in compared.stdout

    succeeds("export", folder.path, "-o", prefix / "rows.csv")
    expected = succeeds("export", undisturbed.path, "--format", "csv").stdout_bytes
    assert (prefix / "rows.csv").read_bytes() == expected
    refused = invoke("export", folder.path, "--format", "csv", "-o", folder.shard_path(0))
    assert "keeps its data" in refused.stderr
    assert "does not exist" in invoke("report", prefix / "ru").stderr
    assert not (tmp_path / "s3:").exists()


@pytest.mark.parametrize("fault", [503, "half the request"])
def test_a_failed_upload_is_not_saved(store, folder, command, undisturbed, fault):
    store.fault = lambda request: fault if request.path.endswith("2.parquet") else None
    failed = invoke(*command)
    store.fault = lambda _: None

    assert failed.exit_code == 1
    assert f"Cannot write {folder.shard_path(2)}" in failed.stderr
    assert folder.read_manifest().status == "failed"
    assert 2 in (left := missing(folder))
    uploads(store)
    succeeds(*command)
    assert shards(uploads(store)) == left
    assert_same_rows(folder, undisturbed)


def test_a_cut_shard_is_computed_again_but_not_one_that_the_store_withholds(
    store, folder, command, undisturbed
):
    succeeds(*command)
    store.fault = lambda request: 500 if request.path.endswith("0.parquet") else None
    assert invoke(*command).exit_code == 1
    store.fault = lambda _: None
    folder.shard_path(1).upload(io.BytesIO(folder.shard_path(1).read_bytes()[:-50]))
    assert "is damaged" in invoke("export", folder.path, "--format", "csv").stderr

    uploads(store)
    succeeds(*command)
    assert shards(uploads(store)) == [1]
    assert_same_rows(folder, undisturbed)


def test_retry_failed(store, folder, command, undisturbed, tmp_path):
    (tmp_path / "fail").touch()
    succeeds(*command, "--max-errors", 1)
    assert folder.read_summary()["failed"] == 1
    (tmp_path / "fail").unlink()
    uploads(store)
    succeeds(*command, "--retry-failed")
    assert shards(uploads(store)) == [2]
    assert_same_rows(folder, undisturbed)


def test_overwrite_replaces_only_a_run(folder, command):
    folder.summary_path.upload(io.BytesIO(b"mine"))
    assert "not from an evalray run" in invoke(*command, "--overwrite").stderr
    assert folder.summary_path.read_bytes() == b"mine"
    folder.summary_path.unlink()

    succeeds(*command)
    (folder.path / "notes.txt").upload(io.BytesIO(b"mine"))
    assert "--limit was None" in invoke(*command, "-n", 2).stderr
    succeeds(*command, "-n", 2, "--overwrite")
    assert folder.saved_shards() == [0]
    assert (folder.path / "notes.txt").read_bytes() == b"mine"


def test_a_live_run_is_not_shared_and_a_killed_one_resumes_on_another_machine(
    store, folder, command, undisturbed, tmp_path, monkeypatch
):
    uploading, killed = threading.Event(), threading.Event()

    def stall(request):
        if not request.path.endswith("2.parquet") or killed.is_set():
            return None
        uploading.set()
        killed.wait()
        return "half the request"

    store.fault = stall
    driver = spawn(*command)
    try:
        assert uploading.wait(120)
        second = invoke(*command, "--overwrite")
    finally:
        driver.kill()
        driver.communicate()
        killed.set()
    assert second.exit_code == 2
    assert "Another run is writing" in second.stderr

    for name in ("EVALRAY_CACHE", "HOME"):
        monkeypatch.setenv(name, str(tmp_path / "new machine"))
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 4)
    assert (folder.path / lock.NAME).is_file()
    assert 2 in (left := missing(folder))
    uploads(store)
    succeeds(*command)
    assert shards(uploads(store)) == left
    assert_same_rows(folder, undisturbed)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("s3://mistyped/run", "has no bucket 'mistyped'"),
        (f"s3://{KEY}:{SECRET}@audits/run", "with no keys or options"),
        (f"s3://audits/run?secret_key={SECRET}", "with no keys or options"),
        ("s3://", "s3://BUCKET/PATH"),
        (f"gs://{KEY}:{SECRET}@audits/run", "cannot be kept at a gs:// address"),
    ],
)
def test_a_bad_output_is_refused_at_once(store, local, output, message):
    result = invoke(*local, "-o", output)
    assert result.exit_code == 2
    assert message in result.stderr
    assert SECRET not in result.output
    assert not [request for request in store.requests if request[0] == "PUT"]
