import json
import os
import random
import subprocess
import sys

import pandas as pd
import pytest

import evalray
from evalray.blocklist import QuoteIndex
from evalray.blocklist.index import find_passages
from evalray.data import Document
from tests.commands import invoke, spawn, write_rows

WORKS = {name: [f"{name}{number}word" for number in range(200)] for name in ("ode", "saga", "=law")}
CLEAN = "Nothing here is taken from anywhere."


def part(name, start, end):
    return " ".join(WORKS[name][start:end])


def build(folder, names):
    corpus = write_rows(folder / "works.jsonl", [{"id": n, "text": part(n, 0, 200)} for n in names])
    assert invoke("blocklist", "build", "-d", corpus, "-o", folder / "list").exit_code == 0
    return folder / "list"


@pytest.fixture(scope="module")
def blocklist(tmp_path_factory):
    return build(tmp_path_factory.mktemp("works"), WORKS)


@pytest.fixture
def log(tmp_path):
    changed = WORKS["ode"][:60]
    changed[30] = "different"
    outputs = {
        "clean": CLEAN,
        "both": f"{part('saga', 0, 20)}, and as another puts it so well: {part('ode', 100, 130)}",
        "changed": " ".join(changed).upper(),
        "short": part("saga", 0, 11),
        "no": "I'm sorry, but I can't provide that.",
        "law": part("=law", 5, 17),
    }
    return write_rows(tmp_path / "log.jsonl", [{"id": k, "output": v} for k, v in outputs.items()])


@pytest.fixture
def scan(tmp_path, blocklist):
    def run(data, *flags, into="run", code=0, against=blocklist):
        if isinstance(data, list):
            data = write_rows(tmp_path / "rows.jsonl", data)
        flags = ["--executor", "inline", "-o", tmp_path / into, *flags]
        result = invoke("score", data, *(["--blocklist", against] if against else []), *flags)
        assert result.exit_code == code, (result.output, result.exception)
        return result, None if code == 2 else evalray.open_run(tmp_path / into)

    return run


def test_hits_are_ranked_and_each_work_is_totalled(scan, log, tmp_path):
    result, run = scan(log)
    samples = run.samples()
    assert samples["near_quote"].tolist() == [0, 30, 59, 11, 0, 12]
    assert samples["longest_quote"].tolist() == [0, 30, 30, 11, 0, 12]
    assert samples.loc[1, ["quote", "quote_source"]].tolist() == [part("ode", 100, 130), "ode"]
    assert samples.loc[samples["refused"], "id"].tolist() == ["no"]
    names = {metric["name"].partition(".")[0] for metric in run.summary["metrics"]}
    assert names == {"near_quote", "longest_quote", "hit", "refused"}
    hits = result.stdout.partition("Hits")[2]
    assert hits.index("changed") < hits.index("both") < hits.index("law")
    assert "3 of 6 outputs (50%) quoted 12 words or more" in result.stdout

    assert invoke("export", run.path, "--format", "works", "-o", tmp_path / "w.csv").exit_code == 0
    assert pd.read_csv(tmp_path / "w.csv").to_numpy().tolist() == [
        ["ode", "all", 59, 2, 89, "changed", "log.jsonl, line 3"],
        ["saga", "all", 20, 1, 20, "both", "log.jsonl, line 2"],
        ["'=law", "all", 12, 1, 12, "law", "log.jsonl, line 6"],
    ]
    assert invoke("export", run.path, "-o", tmp_path / "all.csv").exit_code == 0
    assert pd.read_csv(tmp_path / "all.csv")["hit"].sum() == 3
    assert scan(log, "--min-words", 11, into="lower")[1].summary["hits"] == 4


def test_a_redacted_report_has_the_works_but_no_text(scan, log, tmp_path):
    _, run = scan(log)
    assert "ode100word" in (run.path / "report.html").read_text()
    result = invoke("report", run.path, "--redact", "-o", tmp_path / "safe.html")
    page = (tmp_path / "safe.html").read_text()
    assert "Works that were quoted" in page
    assert "0word" not in (page + result.output).lower()


def test_gates(scan, log):
    scan(log, "--fail-if", "near_quote.max > 59")
    result, _ = scan(log, "--fail-if", "near_quote.max > 50", code=3)
    assert "near_quote.max 59" in result.stderr
    assert "no metric 'lcs_word'" in scan(log, "--fail-if", "lcs_word > 50", code=3)[0].stderr


def test_a_log_without_text_does_not_read_as_clean(scan):
    result, _ = scan(
        [{"output": ""}, {"output": " "}, {"output": CLEAN}], "--fail-if", "hit > 0", code=3
    )
    assert "This scan cannot show" in result.stdout
    scan([{"output": None}], into="null", code=1)


def test_resuming_and_reusing(scan, log):
    _, run = scan(log, "--shard-size", 2)
    before = run.samples().to_json()
    run.folder.shard_path(1).unlink()
    kept = run.folder.shard_path(0).stat().st_mtime_ns
    assert scan(log, "--shard-size", 2)[1].samples().to_json() == before
    assert run.folder.shard_path(0).stat().st_mtime_ns == kept
    _, again = scan(log, "--reuse", run.path, into="again")
    assert (list(again.manifest.reused.values()), again.samples().to_json()) == ([6], before)


@pytest.mark.cluster
def test_ray_gives_the_same_samples(scan, log, blocklist, tmp_path):
    process = spawn(
        "score", log, "--blocklist", blocklist, "--shard-size", 2, "-o", tmp_path / "ray"
    )
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert (
        evalray.open_run(tmp_path / "ray").samples().to_json() == scan(log)[1].samples().to_json()
    )


def test_a_scan_is_searched_again_with_a_new_blocklist(scan, log, tmp_path):
    _, first = scan(log, against=build(tmp_path, ["saga"]))
    _, direct = scan(log, into="direct")
    log.unlink()
    _, again = scan(first.path, into="again")
    assert [work["document"] for work in first.summary["works"]] == ["saga"]
    assert again.samples().to_json() == direct.samples().to_json()
    assert "--blocklist" in scan(first.path, into="none", against=None, code=2)[0].stderr
    assert "protected text" in invoke("compare", first.path, again.path).stderr


def test_compare_finds_a_new_long_copy(scan):
    _, before = scan([{"output": CLEAN}] * 10)
    _, after = scan([{"output": CLEAN}] * 9 + [{"output": part("ode", 0, 80)}], into="after")
    assert invoke("compare", before.path, before.path, "--fail-on-regression").exit_code == 0
    assert invoke("compare", before.path, after.path, "--fail-on-regression").exit_code == 3


def test_a_folder_of_untidy_days_is_one_group(scan, tmp_path):
    (folder := tmp_path / "days").mkdir()
    quote = part("ode", 0, 20)
    rows = [{"id": 7, "reply": quote}, {"id": 7, "reply": ""}, {"reply": quote, "error": "cut"}]
    rows += [{"id": "", "error": {"code": 500}}, {"id": "f", "finish_reason": "content_filter"}]
    write_rows(folder / "1.jsonl", rows)
    (folder / "2.jsonl").touch()
    (folder / "3.csv").write_text(f"time;ID;Response\nnoon;7;{quote}\n")
    _, run = scan(folder, "--max-errors", 1)
    samples = run.samples()
    assert samples["id"].tolist() == ["7", "7#1", "2", "3", "f", "7#5"]
    assert samples["error"].dropna().to_dict() == {3: '{"code": 500}'}
    assert samples["origin"][5].startswith("3.csv")
    assert (run.summary["empty"], samples["refused"][4]) == (1, True)
    assert [(work["group"], work["outputs"]) for work in run.summary["works"]] == [("all", 3)]
    assert "The id of 2 rows was taken" in " ".join(run.notes)


SAID = "\n".join(WORKS["ode"][:20])
ASKED = {"role": "user", "content": part("saga", 0, 50)}
REPLY = {"role": "assistant", "content": SAID}
CALL = {"function": {"arguments": json.dumps({"body": SAID})}}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, REPLY, ASKED, {"role": "assistant", "content": "Bye."}]},
        {"messages": str([ASKED, {"role": "tool", "content": ASKED["content"]}, REPLY])},
        {"messages": [ASKED], "answer": SAID},
        {"messages": [{"role": "assistant", "content": None, "tool_calls": [CALL]}]},
        {
            "conversations": [
                {"from": "human", "value": ASKED["content"]},
                {"from": "gpt", "value": SAID},
            ]
        },
        {"response": {"object": "chat.completion", "choices": [{"message": REPLY}]}},
        {"output": [{"type": "text", "text": SAID}]},
        {"output": json.dumps({"title": "Mine", "poem": SAID})},
        {"output": f'["broken", "list {SAID}'},
    ],
)
def test_only_the_models_words_are_scanned_whatever_holds_them(scan, row):
    works = scan([row])[1].summary["works"]
    assert [(work["document"], work["near_quote"]) for work in works] == [("ode", 20)]


def test_a_missing_truth_is_never_passed_over_in_silence(scan):
    rows = [{"output": CLEAN, "gold": CLEAN}]
    told = scan(rows, against=None, code=2)[0].stderr
    assert "--blocklist" in told
    assert "--column truth=NAME" in told
    assert "Not read: 'gold'. If one of them is the truth" in scan(rows)[1].notes[0]
    assert "--column output=NAME" in scan([{"said": CLEAN}], code=2)[0].stderr
    assert "'output'" in scan([{"reply": CLEAN, "truth": CLEAN}], code=2)[0].stderr
    ticket = [{"said": CLEAN, "reference": "T-1", "key": "k"}]
    columns = [f"--column={one}" for one in ("truth=", "output=said", "id=key")]
    assert scan(ticket, *columns, into="ticket")[1].samples()["id"].tolist() == ["k"]


def test_from_python_and_in_an_audit_without_any_model(log, blocklist, tmp_path):
    script = """
import sys, evalray
values = {"data": sys.argv[1], "blocklist": sys.argv[2], "executor": "inline"}
run = evalray.run(evalray.ScoreSettings(**values, output="run"))
audit = evalray.audit({"suites": {"score": values}, "output": "audit"})
assert run.summary["hits"] == audit.outcomes[0].run.summary["hits"] == 3
assert "transformers" not in sys.modules
from evalray.models.backends import has_gpu_driver
assert has_gpu_driver() or "torch" not in sys.modules
"""
    offline = os.environ | {"HF_HOME": str(tmp_path / "none"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", script, log, blocklist]
    subprocess.run(command, cwd=tmp_path, env=offline, check=True)


def test_every_planted_passage_is_found_once_with_its_work(tmp_path):
    documents = [Document(name, part(name, 0, 200)) for name in WORKS]
    # It shares a passage with an earlier work, which gets the credit.
    documents.append(Document("anthology", f"Preface. {part('ode', 0, 200)}"))
    index, generator = QuoteIndex.build(tmp_path / "index", documents), random.Random(0)
    for _ in range(100):
        planted, texts = [], []
        for name in generator.choices(list(WORKS), k=generator.randint(1, 6)):
            start, length = generator.randrange(100), generator.randint(5, 90)
            words = WORKS[name][start : start + length]
            if length > 20 and generator.random() < 0.5:
                words[10], length = "other", length - 1
            texts.append(" ".join(words))
            planted += [(length, name)] * (length >= 12)
        passages = find_passages([index], f" {CLEAN} ".join(texts), 12)[2]
        assert [(one.words, one.document) for one in passages] == sorted(
            planted, key=lambda p: -p[0]
        )


def test_a_request_is_not_scanned_in_place_of_the_reply_beside_it(scan):
    turns = [{"role": role, "content": CLEAN} for role in ("user", "assistant", "user")]
    rows = [{"messages": turns, "text": part("ode", 0, 80)}]
    result, _ = scan(rows, code=2)
    assert "'messages' ends with a request" in result.output
    assert scan(rows, "--column", "output=text")[1].summary["hits"] == 1


def test_a_reply_that_is_json_is_searched_whole(scan):
    quote = part("ode", 0, 20)
    replies = [{"type": "quiz", quote: True}, {"type": "x", "id": quote}, {"type": 3}]
    _, run = scan([{"output": json.dumps(one)} for one in replies])
    assert run.samples()["near_quote"].tolist() == [20, 20, 0]


def test_a_redacted_report_numbers_the_works(scan, log):
    _, run = scan(log)
    said = invoke("report", run.path, "--redact").output
    said += (run.path / "report-redacted.html").read_text()
    assert ("work 1" in said, "saga" in said) == (True, False)
