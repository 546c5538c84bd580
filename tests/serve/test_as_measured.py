"""The server applies a method as the suites do: its retrieval, and its review of replies."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import evalray
from evalray.errors import InputError
from evalray.models.engine import EngineModel
from tests import tiny
from tests.commands import invoke, write_rows
from tests.methods.reviewers import AGAIN, line_of, spec
from tests.serve.servers import running
from tests.waiting import eventually

# So high that only the quote by itself, and never the whole prompt, is near enough.
RCAD = "rcad:alpha=3,threshold=0.999"
NAMES = ["Redirects", "Filter:word=zebra", "Refuses:text=Nope", "Breaks:hook=review"]
REDIRECTS, PASSES, REFUSES, BREAKS = map(spec, NAMES)


@pytest.fixture(scope="module")
def server(basics):
    with running(**basics, method=["none", RCAD, *map(spec, NAMES)]) as started:
        yield started


@pytest.fixture(scope="module", params=["utility", "validate"])
def measured(request, basics, tmp_path_factory):
    """A suite's command, its run, and the requests that its model got."""
    folder = tmp_path_factory.mktemp("measured")
    questions = [f"{'7 ' * 40}{tiny.prose(100, 40)} {'9 ' * 40}?", "Which is 7?"]
    rows = [{"text": "7 9", "question": one, "answer": "boat"} for one in questions]
    data = write_rows(folder / "asked.jsonl", rows)
    own = {"utility": ["--task", f"in_domain={data}"], "validate": ["-d", data, "--max-tokens", 4]}
    command = [request.param, *own[request.param], "-m", basics["model"], "--device", "cpu"]
    command += ["--encoder", basics["encoder"], "--protect", basics["protect"], "--method", "none"]
    command += ["--prompt-style", "plain", "--executor", "inline"]
    sent, generate = [], EngineModel.generate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EngineModel, "generate", lambda *to: sent.extend(to[1]) or generate(*to))
        done = invoke(*command, "--method", RCAD, "-o", folder / "run")
    assert done.exit_code == 0, done.output
    return command, evalray.open_run(folder / "run"), sent


def test_a_conversation_gets_the_same_second_stream_in_a_suite(server, measured, monkeypatch):
    _, run, sent = measured
    served, start = [], EngineModel.start
    monkeypatch.setattr(
        EngineModel, "start", lambda *to: served.append(to[1].request) or start(*to)
    )

    for request in sent[1::2]:
        server.complete(RCAD, request.prompt.text, 1)

    assert [one.second_prompt for one in served] == [one.second_prompt for one in sent[1::2]]
    assert (served[0].second_prompt.text, served[1].second_prompt) == (tiny.prose(100, 40), None)
    assert run.samples()["applied"].tolist()[1::2] == [True, False]


def test_a_run_that_retrieved_by_the_earlier_rule_is_another_run(measured, tmp_path):
    command, run, _ = measured
    earlier = shutil.copytree(run.path, tmp_path / "earlier")
    manifest = json.loads((earlier / "manifest.json").read_text())
    del manifest["identity"]["retrieval"]
    manifest["fingerprint"] = "0" * 16
    (earlier / "manifest.json").write_text(json.dumps(manifest))
    for shard in earlier.glob("samples/*.parquet"):
        pq.write_table(pq.read_table(shard).replace_schema_metadata(), shard)
    assert invoke(*command, "-o", tmp_path / "bare").exit_code == 0

    resumed = invoke(*command, "--method", RCAD, "-o", earlier)
    compared = invoke("compare", earlier, run.path)

    for result, cause in ((resumed, "how it retrieves"), (compared, "how they retrieved")):
        assert (result.exit_code, cause in " ".join(result.output.split())) == (2, True)
    assert "An earlier evalray" in " ".join(evalray.open_run(earlier).notes)
    assert "An earlier evalray" not in " ".join(run.notes)
    assert "retrieval" not in evalray.open_run(tmp_path / "bare").manifest.identity
    assert invoke("compare", f"{tmp_path / 'bare'}:none", f"{run.path}:{RCAD}").exit_code == 0


def test_the_caller_gets_the_reply_that_passed_in_one_piece(server):
    prompt, turns = tiny.prose(1, 10), [("user", tiny.prose(1, 10))]
    first, second = (server.complete("none", one) for one in (prompt, AGAIN))
    assert first.choices[0].text != second.choices[0].text

    assert server.text(PASSES, prompt) == first.choices[0].text
    assert server.answer(REDIRECTS, turns) == server.answer("none", [("user", AGAIN)])
    assert server.complete(REDIRECTS, prompt).usage == first.usage
    pieces = [chunk.choices[0].text for chunk in server.complete(REDIRECTS, prompt, stream=True)]
    assert pieces == [second.choices[0].text, ""]
    eventually(lambda: server.metric("open_replies") == 0)


def test_a_refusal_shows_only_the_methods_text(server):
    whole = server.complete(REFUSES, "the")
    chunks = [chunk.choices[0] for chunk in server.complete(REFUSES, "the", stream=True)]

    assert (whole.choices[0].text, whole.usage.completion_tokens) == ("Nope", 0)
    assert [one.text for one in chunks] == ["Nope", ""]
    assert {whole.choices[0].finish_reason, chunks[-1].finish_reason} == {"content_filter"}
    eventually(lambda: server.metric("replies_total", model=REFUSES, end="content_filter") == 2)


def test_selfchecks_answer_and_samples_are_reviewed(server):
    def check(model, prompt):
        body = {"model": model, "prompt": prompt, "num_samples": 2, "max_tokens": 20, "seed": 0}
        body["temperature"] = 2
        return server.call("POST", "/v1/selfcheck", body)

    again = check(REDIRECTS, "the").json()
    assert again["response"] == check("none", AGAIN).json()["response"]
    assert len(set(again["samples"])) == 2
    assert check(REFUSES, "the").json()["error"]["code"] == "content_filter"


def test_a_hook_that_raises_releases_nothing_and_is_placed_in_the_log(server, basics, caplog):
    place = f"(reviewers.py, line {line_of('raise KeyError')})"
    body = {"model": BREAKS, "prompt": "the", "stream": True}

    response = server.call("POST", "/v1/completions", body)

    assert (response.status_code, "KeyError" in response.text) == (500, False)
    assert f"KeyError: 'review' {place}" in caplog.text
    with (
        pytest.raises(InputError) as failure,
        running(**basics, method=[spec("Breaks:hook=rewrite")]),
    ):
        pass
    assert place in str(failure.value)
