from pathlib import Path, PurePosixPath

import pytest

from evalray.data.filesystem import S3Path, as_place
from evalray.errors import InputError
from evalray.runs.location import check_writable, resolve_output


@pytest.mark.parametrize(
    ("root", "output", "expected"),
    [
        ("/data", "runs/a", "/data/runs/a"),
        ("/data", "s3://bucket/a/", "s3://bucket/a"),
        ("s3://bucket", "runs/a", "s3://bucket/runs/a"),
        ("s3://bucket/team/", "./runs//a", "s3://bucket/team/runs/a"),
        ("s3://bucket/team", "/scratch/a", "/scratch/a"),
    ],
)
def test_only_a_relative_folder_lies_under_the_root(monkeypatch, root, output, expected):
    monkeypatch.setenv("EVALRAY_OUTPUT_ROOT", root)
    assert str(resolve_output(output)) == expected


def test_an_address_survives_pathlib():
    assert as_place(Path("s3://bucket/run")) == S3Path("bucket", "run")


@pytest.mark.parametrize("parts", [["a"], ["é f", ".d"], ["b.c", "a", "x.tar.gz"]])
def test_names_work_as_in_pathlib(parts):
    ours, plain = S3Path("bucket") / "/".join(parts), PurePosixPath("/bucket", *parts)
    assert (ours.name, ours.suffix) == (plain.name, plain.suffix)
    assert list(map(str, ours.parents)) == [f"s3:/{one}" for one in plain.parents[:-1]]
    assert S3Path.parse(str(ours)) == ours


def test_a_job_cannot_leave_its_run_in_rays_copy(tmp_path, monkeypatch):
    copy = tmp_path / "working_dir_files" / "package"
    copy.mkdir(parents=True)
    monkeypatch.chdir(copy)
    assert resolve_output("runs/a") == Path.home() / "evalray/runs/a"
    monkeypatch.setenv("EVALRAY_OUTPUT_ROOT", "results")
    for output in ("runs/a", str(copy / "a")):
        with pytest.raises(InputError, match="which Ray deletes"):
            check_writable(resolve_output(output))
