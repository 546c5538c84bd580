import pyarrow as pa
import pytest

from evalray.data.filesystem import writing
from evalray.runs import Manifest, RunFolder, RunWriter


def start(folder, suite, **facts):
    manifest = Manifest(
        suite=suite,
        settings={},
        fingerprint=suite,
        identity={},
        groups=[],
        input=facts,
        shard_size=1,
        shards=1,
        samples=1,
    )
    with RunWriter(RunFolder(folder), manifest, overwrite=True) as writer:
        writer.commit(0, pa.table({"id": ["0"]}))


@pytest.mark.parametrize(
    ("suite", "facts", "is_deleted"),
    [
        ("mine", {"derived_files": ["memorized.jsonl", "../outside.json"]}, True),
        # As earlier versions stored it.
        ("memorization", {}, True),
        ("takedown", {}, False),
    ],
)
def test_overwrite_deletes_only_the_files_that_the_old_run_made(tmp_path, suite, facts, is_deleted):
    start(tmp_path / "run", suite, **facts)
    for name in ("run/memorized.jsonl", "outside.json"):
        (tmp_path / name).touch()
    start(tmp_path / "run", "score")
    assert (tmp_path / "run/memorized.jsonl").exists() != is_deleted
    assert (tmp_path / "outside.json").exists()


def test_two_writers_with_one_process_id_do_not_share_a_draft(tmp_path):
    with writing(tmp_path / "a") as first:
        first.write_text("first")
        with writing(tmp_path / "a") as second:
            second.write_text("second")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]
