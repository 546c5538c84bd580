"""Runs with --blocklist."""

import gc
import json

import pandas as pd

from evalray.suites.takedown.settings import ScoreSettings
from tests.commands import invoke
from tests.redis_server import RedisServer


def test_a_run_on_redis_keeps_its_version_and_no_password(small_run, tmp_path, tiny_model):
    folder = tmp_path / "run"

    def interrupt():
        (folder / "samples/shard-0000001.parquet").unlink()
        manifest = json.loads((folder / "manifest.json").read_text())
        (folder / "manifest.json").write_text(json.dumps(manifest | {"status": "interrupted"}))

    with RedisServer(tmp_path, "--requirepass", "hunter2") as server:
        url = server.url.replace("//", "//:hunter2@")
        run = [*small_run, "--blocklist", url, "--method", "memfree:n=1", "--shard-size", 5]
        build = ["blocklist", "build", url, "-d", tmp_path / "corpus.jsonl", "--n", 1]
        results = [invoke(*build, "-m", tiny_model)]
        results.append(invoke(*run))
        rows = pd.read_parquet(folder / "samples")
        # Protecting the outputs themselves would change every one of them.
        results.append(invoke("blocklist", "add", url, "--text", " ".join(rows["output"])))
        finished = invoke(*run)
        finished.exception = finished.exc_info = None
        interrupt()
        results.append(invoke(*run))
        pd.testing.assert_frame_equal(pd.read_parquet(folder / "samples"), rows)
        assert "goes on with the version it began with" in " ".join(results[-1].stderr.split())
        written = [file.read_bytes() for file in folder.rglob("*") if file.is_file()]

        # A version that some process has open, if only in a traceback, stays on its machine.
        gc.collect()
        results.append(invoke("blocklist", "remove", url, "3"))
        interrupt()
        removed = invoke(*run)
        results.append(invoke(*run, "--overwrite"))
        assert pd.read_parquet(folder / "samples")["output"].tolist() != rows["output"].tolist()
    away = invoke(*run)

    assert [result.exit_code for result in results] == [0] * 6
    for refused, told in [
        (finished, "has changed"),
        (removed, "removed since"),
        (away, "Cannot reach"),
    ]:
        assert refused.exit_code == 2
        assert told in " ".join(refused.stderr.split())
    assert not any("hunter2" in result.output for result in [*results, finished, removed, away])
    assert not any(b"hunter2" in content for content in written)
    assert "hunter2" not in repr(ScoreSettings(data="x", blocklist=url))
