import json
import shutil

import pandas as pd
import pytest
from filelock import FileLock

from tests import tiny
from tests.commands import invoke, write_corpus


@pytest.fixture
def command(small_run):
    command = [*small_run, "--shard-size", 3, "--method", "top-k", "--temperature", 1]
    assert invoke(*command).exit_code == 0
    return command


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in (folder / "samples").iterdir()}


def test_only_missing_and_damaged_shards_are_computed_again(command, tmp_path):
    folder = tmp_path / "run"
    before, rows = stamps(folder), pd.read_parquet(folder / "samples")
    lost, cut, *kept = sorted((folder / "samples").iterdir())
    lost.unlink()
    cut.write_bytes(cut.read_bytes()[:-50])

    assert invoke(*command, "--batch-size", 2, "--shard-size", 7).exit_code == 0
    pd.testing.assert_frame_equal(pd.read_parquet(folder / "samples"), rows)
    assert all(stamps(folder)[path.name] == before[path.name] for path in kept)


def test_a_shard_of_another_run_is_not_taken_for_this_runs(command, tmp_path):
    folder = tmp_path / "run"
    rows = pd.read_parquet(folder / "samples")
    assert invoke(*command, "--seed", 1, "-o", tmp_path / "other").exit_code == 0
    shutil.copy(tmp_path / "other/samples/shard-0000001.parquet", folder / "samples")

    assert "is from another run" in invoke("export", folder, "--format", "csv").stderr
    assert invoke(*command).exit_code == 0
    pd.testing.assert_frame_equal(pd.read_parquet(folder / "samples"), rows)


def test_a_finished_run_is_only_summarised_again_even_if_its_files_moved(
    command, tmp_path, tiny_model
):
    before = stamps(tmp_path / "run")
    moved = (tmp_path / "corpus.jsonl").rename(tmp_path / "moved.jsonl")
    (tmp_path / "run/summary.json").unlink()

    assert (
        invoke(*command, "-d", moved, "-m", shutil.copytree(tiny_model, tmp_path / "m")).exit_code
        == 0
    )
    assert stamps(tmp_path / "run") == before
    assert json.loads((tmp_path / "run/summary.json").read_text())["rows"] == 10


def test_another_run_is_refused_with_what_differs(command, tmp_path):
    before = stamps(tmp_path / "run")
    changed = invoke(*command, "--seed", 4, "-m", tiny.make_model(tmp_path / "other", seed=1))
    write_corpus(tmp_path / "corpus.jsonl", 11)
    edited = invoke(*command)

    assert (changed.exit_code, edited.exit_code) == (2, 2)
    assert "--seed was 0, and is now 4" in changed.stderr
    assert "--model was" in changed.stderr
    assert "--data: the content" in edited.stderr
    assert stamps(tmp_path / "run") == before


def test_a_resumed_run_keeps_its_precision(command, tmp_path):
    path = tmp_path / "run/manifest.json"
    path.write_text(path.read_text().replace('"dtype": "float32"', '"dtype": "bfloat16"'))
    next((tmp_path / "run/samples").iterdir()).unlink()
    result = invoke(*command)
    assert result.exit_code == 2
    assert "began with --dtype bfloat16" in result.stderr


def test_overwrite_removes_only_evalrays_files(command, tmp_path):
    (tmp_path / "run/notes.txt").write_text("mine")
    assert invoke(*command, "-n", 2, "--overwrite").exit_code == 0
    assert len(pd.read_parquet(tmp_path / "run/samples")) == 2
    assert (tmp_path / "run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "name", ["manifest.json", "summary.json", "report.html", "samples/a.parquet"]
)
@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--dry-run"]])
def test_a_strangers_file_is_never_replaced(small_run, tmp_path, name, flags):
    path = tmp_path / "run" / name
    path.parent.mkdir(parents=True)
    path.write_text('{"mine": 1}')
    assert invoke(*small_run, *flags).exit_code == 2
    assert path.read_text() == '{"mine": 1}'


def test_two_live_runs_cannot_share_a_folder(command, tmp_path):
    with FileLock(tmp_path / "run/.lock"):
        result = invoke(*command, "--overwrite")
    assert result.exit_code == 2
    assert "Another run is writing" in result.stderr
