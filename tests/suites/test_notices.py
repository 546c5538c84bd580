import json

import evalray
from tests import tiny
from tests.commands import invoke


def test_warnings_about_input_reach_the_notes_of_each_run_that_read_it(
    small_run, tiny_model, tmp_path
):
    (folder := tmp_path / "works").mkdir()
    (folder / "a.txt").write_text(tiny.prose(0, 300), encoding="utf-16")
    (folder / "cover.jpg").write_bytes(b"\xff\xd8")
    (tmp_path / "settings.yaml").write_bytes("# Un café à Noël\nseed: 1\n".encode("cp1252"))
    invoke(*small_run, "-d", folder, "--config", tmp_path / "settings.yaml")
    settings = {"suite": "memorization", "model": str(tiny_model), "executor": "inline"}
    settings |= {"prefix_len": 20, "suffix_len": 20, "stride": 500}
    evalray.run(settings | {"data": str(folder), "output": str(tmp_path / "second")})
    evalray.run(
        settings | {"data": "example:news", "limit": 1, "output": str(tmp_path / "unrelated")}
    )

    def told(run, words):
        notes = json.loads((tmp_path / run / "summary.json").read_text())["notes"]
        in_report = words in (tmp_path / run / "report.html").read_text()
        assert in_report == (words in " ".join(notes))
        return in_report

    assert told("run", "settings.yaml is not UTF-8")
    assert [told(run, "cover.jpg") for run in ("run", "second", "unrelated")] == [True, True, False]
