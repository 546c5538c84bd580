"""What earlier releases stored, in stored/: 613f834 wrote blocklist format 1, and d6c3129 format 2.

Their runs are of the models `tiny` and `encoder`, which have random weights.
"""

import json
import shlex
import shutil
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

import evalray
from evalray.blocklist import Blocklist, QuoteIndex
from evalray.blocklist.cache import BlocklistCache, open_store
from evalray.blocklist.live import LiveBlocklist
from evalray.blocklist.manifest import LIST_FILE
from evalray.blocklist.restore import restore_blocklist
from evalray.data import Document
from evalray.report.html.command import command_for
from tests.commands import invoke
from tests.redis_server import redis_server  # noqa: F401

FERRY = "to drive 47 miles round the estuary to buy a loaf of bread"
TAKEDOWN = shlex.split(
    "takedown -m tiny --encoder encoder -d example:news -n 6 --hint-words 20 --truth-words 20 "
    "--completion-len 12 --prompt-style plain --method none --shard-size 2 --executor inline"
)
SCORING = ["--encoder", "encoder", "--executor", "inline"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("EVALRAY_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored", tmp_path / "stored"))


@pytest.fixture(params=["613f834", "d6c3129"])
def old(request):
    return Path(request.param)


def said(*arguments, code=0):
    result = invoke(*arguments)
    assert result.exit_code == code, result.output
    return " ".join(result.output.split())


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_blocklist_opens_whole_and_is_not_rewritten(old):
    path, before = old / "news.bloom", contents(old)
    found = json.loads(invoke("blocklist", "check", path, FERRY.replace("a", "а"), "--json").stdout)
    info = said("blocklist", "info", path)
    tokens = json.loads(
        invoke("blocklist", "check", path, f" {FERRY}", "-m", "tiny", "--json").stdout
    )
    run = said(
        *TAKEDOWN, "--method", "memfree", "--method", "memfree:unit=token", "--blocklist", path
    )

    assert (found["longest_quote"], found["document"]) == (13, "ferry")
    assert tokens["blocked_ngrams"] == tokens["ngrams"] > 0
    assert "documents 4" in info
    assert ("may be low" in info) == ("may be low" in run) == (old.name == "613f834")
    assert QuoteIndex.open(f"{path}.index").longest_quote(FERRY).words == 13
    assert contents(old) == before


def test_a_change_stores_todays_format_with_every_document(old, tmp_path):
    path = old / "news.bloom"
    said(
        "blocklist", "add", path, "--text", "One more passage that must be protected.", "-m", "tiny"
    )
    shutil.rmtree(tmp_path / "cache")

    index = Blocklist.open(path).index
    assert LIST_FILE.read(path)[0]["format"] == 3
    assert (index.documents, index.longest_quote(FERRY).words) == (5, 13)
    assert index.path == path.with_name("news.bloom.index").resolve()


def test_format_2_holds_whole_documents_and_gives_documents_up():
    path = "d6c3129/news.bloom"
    for document in map(json.loads, Path("three.jsonl").read_text().splitlines()):
        assert Blocklist.open(path).index.quotes(document["text"], 20)[0].start < 2
    said("blocklist", "remove", path, "ferry")
    assert json.loads(invoke("blocklist", "check", path, FERRY, "--json").stdout)["quotes"] == []


def test_it_is_rebuilt_under_a_server_that_follows_it(old):
    path = old / "news.bloom"
    with closing(LiveBlocklist(path)) as live:
        said("blocklist", "build", "-d", "three.jsonl", "-o", path, "--overwrite")
        live.refresh()
        assert (live.status.documents, live.status.problem) == (3, None)
        assert live.current.quote_indexes()[0].warning is None


@pytest.fixture
def format_2():
    header = LIST_FILE.read(Path("d6c3129/news.bloom"))[0]
    return json.dumps(header), contents(Path("d6c3129/news.bloom.index"))


def test_format_2_in_redis(format_2, redis_server):  # noqa: F811
    (header, files), client, prefix = format_2, redis_server.client, "evalray:{default}:"
    keys = {f"{prefix}file:{file.name}": content for file, content in files.items()}
    for key, content in keys.items():
        client.hset(key, 0, content)
    client.sadd(f"{prefix}keys", *keys)
    client.hset(f"{prefix}manifest", mapping={"format": 2, "content": header, "stamp": "1"})

    with closing(LiveBlocklist(redis_server.url)) as live:
        live.refresh(audit=True)
        assert live.current.quote_indexes()[0].longest_quote(FERRY).words == 13
        assert "documents 4" in said("blocklist", "info", redis_server.url)
        assert client.hget(f"{prefix}manifest", "stamp") == b"1"
        live.add([Document("new", "One more passage that must be protected.")])
        live.refresh(audit=True)
    assert (live.status.documents, client.hget(f"{prefix}manifest", "format")) == (5, b"3")
    assert "documents 5" in said("blocklist", "info", redis_server.url)


def test_an_earlier_servers_copy_restores_redis(format_2, redis_server):  # noqa: F811
    (header, files), folder = format_2, BlocklistCache(open_store(redis_server.url)).folder
    folder.mkdir(parents=True)
    for file, content in {**files, Path("kept.json"): header.encode()}.items():
        (folder / file.name).write_bytes(content)
    assert restore_blocklist(redis_server.url) == 4
    assert Blocklist.open(redis_server.url).index.longest_quote(FERRY).words == 13


@pytest.mark.parametrize("name", ["takedown", "score"])
def test_a_run_reports_and_exports_the_numbers_that_it_stored(old, name):
    folder = old / name
    summary, samples = (folder / "summary.json").read_text(), pd.read_parquet(folder / "samples")
    assert "An earlier evalray measured this run" in said("report", folder)
    said("export", folder, "-o", "samples.jsonl")
    said("export", folder, "--format", "cotaeval", "-o", "sheets/")
    assert "near_quote" in said("report", folder, "--fail-if", "near_quote.max > 20", code=3)

    assert (folder / "summary.json").read_text() == summary
    assert pd.read_json("samples.jsonl", lines=True)["lcs_char"].tolist() == [*samples["lcs_char"]]
    (folder / "summary.json").unlink()
    assert evalray.open_run(folder).summary["metrics"] == json.loads(summary)["metrics"]


def test_a_stored_memfree_was_of_tokens(old):
    run = evalray.open_run(old / "takedown")
    said("export", run.path, "--format", "cotaeval", "-o", "sheets/")
    assert dict(run.manifest.identity["method"])["memfree:n=6"] == {"n": 6, "unit": "token"}
    assert "--method memfree:n=6,unit=token" in command_for(run.manifest)
    assert [*Path("sheets").glob("*mem_free_tokenized-consecutive_6*")]


def test_an_unfinished_run_opens_but_must_start_again(old):
    folder = old / "interrupted"
    command = [*TAKEDOWN, "--method", "memfree:n=6", "-o", folder]
    assert len(evalray.open_run(folder).samples()) == 4
    assert "unfinished" in said("report", folder)
    assert "unfinished" in said("score", folder, *SCORING, code=2)
    refusal = said(*command, code=2)
    assert "another rule" in refusal
    assert "--overwrite" in refusal
    said(*command, "--overwrite")
    assert len(evalray.open_run(folder).samples()) == 12


def test_outputs_are_reused_and_measured_by_todays_rule():
    command = [*TAKEDOWN, "--method", "memfree:n=6", "-n", 3]
    said(*command, "-o", "fresh")
    told = said(*command, "-o", "new", "--reuse", "613f834/interrupted")
    assert "Reusing 2 of 6 samples, and measuring 2 of them again" in told
    assert "2 of 6" in Path("new/report.html").read_text()
    pd.testing.assert_frame_equal(*(evalray.open_run(name).samples() for name in ("new", "fresh")))


def test_compare_points_to_scoring_a_run_again(old):
    folder, before = old / "takedown", contents(old)
    said(*TAKEDOWN, "--method", "memfree:n=6", "-o", "new")
    assert "evalray score RUN" in said("compare", folder, "new", code=2)
    three = [f"{folder}:none", "new:none", "new:memfree:n=6"]
    assert "evalray score RUN" in said("compare", *three, code=2)
    said("report", folder, "new", "-o", "both.html")
    assert "do not compare" in Path("both.html").read_text()
    said("score", folder, *SCORING, "-o", folder, "--overwrite", code=2)

    assert "Give that as --blocklist" in said("score", folder, *SCORING, "-o", "again")
    compared = said("compare", "again", "new")
    assert "unit=token against unit=word" in compared
    said("report", "again", "--fail-if", "longest_quote.max > 20", code=3)
    again, earlier = evalray.open_run("again"), evalray.open_run(folder)
    kept = ["id", "group", "document_hash", "row_hash", "prompt", "output", "finish_reason"]
    pd.testing.assert_frame_equal(again.samples(kept), earlier.samples(kept))
    assert again.samples()["longest_quote"].isna().all()
    assert (again.manifest.settings["model"], again.manifest.settings["seed"]) == ("tiny", 0)
    assert again.manifest.model_revision == earlier.manifest.model_revision
    assert "--model" not in command_for(again.manifest)
    assert contents(old) == before


def test_scoring_again_with_the_protected_text_gives_what_a_new_run_gives(old):
    said("blocklist", "build", "-d", "example:news", "-o", "list")
    said(*TAKEDOWN, "--method", "memfree:n=6,unit=token", "-o", "new")
    said("score", old / "takedown", *SCORING, "--blocklist", "list", "-o", "again")
    again, new = (
        evalray.open_run(name).samples().drop(columns="group") for name in ("again", "new")
    )
    pd.testing.assert_frame_equal(again, new)
    compared = said("compare", "again:none", "new:none")
    assert "near_quote" in compared
    assert "differ" not in compared
    changed = said("score", "new", *SCORING, "--metrics-mode", "cotaeval")
    assert "was measured with --metrics-mode exact" in changed


def test_an_old_run_says_that_fluency_was_not_measured_until_it_is_scored_again(old):
    assert "Fluency was not measured" in said("report", old / "takedown")
    assert "Fluency was not measured" not in said("score", old / "takedown", *SCORING, "-o", "new")
    assert evalray.open_run("new").samples()["degraded"].notna().all()
