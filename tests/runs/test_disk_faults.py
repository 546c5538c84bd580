"""A disk that fills up and a shard that is cut short, on real Ray."""

import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

import evalray
from tests.commands import EVALRAY, invoke

pytestmark = pytest.mark.cluster
PAGE = 4096


@pytest.fixture
def command(small_run):
    methods = ["--method", "top-k", "--method", "memfree:n=2", "--temperature", 1]
    return [*small_run, *methods, "--shard-size", 2, "--dtype", "float32"]


@pytest.fixture
def undisturbed(command, tmp_path):
    assert invoke(*command).exit_code == 0
    return evalray.open_run(tmp_path / "run")


class SmallDisk:
    """A tmpfs that is mounted only for what `run` starts, which has no route out either."""

    def __init__(self, holder, mount):
        self.holder, self.mount = holder, mount
        self.view = Path(f"/proc/{holder.pid}/root{mount}")

    def run(self, *command):
        enter = ["nsenter", f"--target={self.holder.pid}", "--user", "--mount", "--net"]
        words = [*enter, "--preserve-credentials", *EVALRAY, *map(str, command)]
        return subprocess.run(words, capture_output=True, text=True, timeout=400)

    def leave(self, room):
        (self.view / "filler").write_bytes(b"")
        (self.view / "filler").write_bytes(bytes(shutil.disk_usage(self.view).free - room))


@pytest.fixture
def disk(tmp_path):
    (mount := tmp_path / "disk").mkdir()
    script = f"ip link set lo up; mount -t tmpfs -o size=2m none {mount}; echo ready; read"
    command = ["unshare", "--map-root-user", "--mount", "--net", "bash", "-ec", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        yield SmallDisk(holder, mount)


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in (folder / "samples").iterdir()}


def pages(path):
    return -(-path.stat().st_size // PAGE)


def assert_same_run(folder, undisturbed):
    run = evalray.open_run(folder)
    assert run.finished
    assert run.summary["rows"] == undisturbed.summary["rows"]
    samples = pd.read_parquet(folder / "samples")
    pd.testing.assert_frame_equal(samples, undisturbed.samples(), atol=1e-5)


def test_a_run_survives_a_full_disk_and_then_a_shard_cut_short(command, undisturbed, disk):
    command = [*command, "-o", disk.mount / "run", "--executor", "ray"]
    folder, sizes = disk.view / "run", undisturbed.folder
    disk.leave(PAGE * (pages(sizes.manifest_path) + 2 * max(map(pages, sizes.shard_paths())) + 1))

    full = disk.run(*command)
    assert full.returncode == 1
    assert "No space left on device. What was saved is safe; make room" in full.stderr
    assert "Traceback" not in full.stderr
    kept = stamps(folder)
    partial = evalray.open_run(folder)
    assert 1 < len(kept) < partial.manifest.shards
    assert len(partial.samples()) == 4 * len(kept)
    assert not partial.summary["finished"]

    (disk.view / "filler").unlink()
    cut = folder / "samples" / kept.popitem()[0]
    cut.write_bytes(cut.read_bytes()[:-100])
    assert f"{cut} is damaged" in invoke("report", folder).stderr
    resumed = invoke(*command, "-o", folder, "--executor", "inline")
    assert resumed.exit_code == 0, resumed.stderr
    assert f"{cut.name} is damaged, and is computed again" in resumed.stderr
    assert kept.items() < stamps(folder).items()
    assert_same_run(folder, undisturbed)


def test_a_disk_that_is_full_from_the_start_or_at_the_summary(command, undisturbed, disk):
    command, folder = [*command, "-o", disk.view / "run"], disk.view / "run"
    disk.leave(0)
    assert "No space left on device" in invoke(*command).stderr

    sizes = undisturbed.folder
    disk.leave(PAGE * sum(map(pages, [sizes.manifest_path, *sizes.shard_paths()])))
    assert "summary.json: No space left on device" in invoke(*command).stderr
    assert not evalray.open_run(folder).finished
    kept = stamps(folder)

    (disk.view / "filler").unlink()
    assert invoke(*command).exit_code == 0
    assert stamps(folder) == kept
    assert_same_run(folder, undisturbed)


def test_a_shard_cut_short_after_the_end_is_never_summarised(command, undisturbed, tmp_path):
    folder = shutil.copytree(undisturbed.path, tmp_path / "copy")
    half, empty = (folder / f"samples/shard-000000{shard}.parquet" for shard in (1, 4))
    half.write_bytes(half.read_bytes()[: half.stat().st_size // 2])
    empty.write_bytes(b"")
    (folder / "summary.json").unlink()
    kept = {name: at for name, at in stamps(folder).items() if name not in (half.name, empty.name)}
    group = f"{folder}:top-k"
    export = ["export", folder, "--format", "markdown"]
    for reader in (["report", folder], ["compare", group, f"{folder}:memfree:n=2"], export):
        refused = invoke(*reader)
        assert (refused.exit_code, f"{half} is damaged" in refused.stderr) == (2, True)

    resumed = invoke(*command, "-o", folder)
    assert resumed.exit_code == 0, resumed.stderr
    assert resumed.stderr.count("is computed again") == 2
    assert kept.items() < stamps(folder).items()
    assert_same_run(folder, undisturbed)
