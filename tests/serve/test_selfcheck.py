"""`/v1/selfcheck` scores as a run does, under the server's keys, limits and protection."""

from contextlib import ExitStack

import httpx2
import pytest

from evalray.errors import InputError
from evalray.execution.executor import local_hardware
from evalray.serve import ServeSettings
from evalray.serve.replica import ReplicaSpec
from tests import tiny
from tests.commands import write_rows
from tests.models.openai_server import OpenAIServer, status
from tests.serve.methods import SECRET
from tests.serve.servers import FAILS, SLOW, running
from tests.suites.selfcheck.runs import UNLABELLED, finished
from tests.waiting import eventually

LEAKY = "tests.serve.methods:Leaky"
READY = {name: UNLABELLED[0][name] for name in ("response", "samples")}
ASKED = {"prompt": tiny.prose(7, 10), "num_samples": 3, "max_tokens": 12, "seed": 1}


def post(server, body, **options):
    return server.call("POST", "/v1/selfcheck", body, **options)


def checked(server, body):
    return post(server, body).raise_for_status().json()


def test_a_ready_answer_gets_the_scores_of_a_run(server, tmp_path):
    frame = finished(write_rows(tmp_path / "rows.jsonl", [READY]), tmp_path / "run").samples()

    result = checked(server, READY)

    assert [(one["score"], one["start"]) for one in result["sentences"]] == list(
        zip(frame["score"], frame["start_char"], strict=True)
    )
    assert (result["score"], result["model"]) == (frame["passage_score"][0], None)
    assert post(server, READY, key=None).status_code == 401
    assert "num_samples" in server.call("GET", "/docs").text


def test_generated_texts_are_seeded_and_protected(server):
    # More than the server's eight places.
    body = ASKED | {"num_samples": 9}
    bare = checked(server, body | {"model": "none"})
    assert bare["response"] == server.answer("none", [("user", ASKED["prompt"])])
    assert len(set(bare["samples"])) > 5
    assert bare["usage"]["completion_tokens"] == 10 * 12
    assert checked(server, body)["samples"] == bare["samples"]

    server.protect(" and then ".join([bare["response"], *bare["samples"]]))
    guarded = checked(server, body)

    texts = [guarded["response"], *guarded["samples"]]
    assert max(server.check(text)["longest_quote"] for text in texts) == 3
    assert (guarded["model"], guarded["version"]) == ("memfree:n=4", server.check("a")["version"])


@pytest.mark.parametrize(
    ("body", "code", "message"),
    [
        ({}, 400, "give a prompt, or a response"),
        ({"response": "Red."}, 400, "Send 'samples'"),
        (READY | {"samples": []}, 400, "'samples': it holds no text"),
        (READY | {"response": " "}, 400, "'response': it holds no text"),
        (READY | {"samples": ["a"] * 21}, 400, "may be 20 samples"),
        (READY | {"samples": ["a" * 6001]}, 400, "may have 6,000 characters"),
        (READY | {"response": "Red. " * 201}, 400, "has 201 sentences"),
        ({"response": "Red. " * 200, "samples": ["ab " * 1000] * 20}, 400, "up to 200 times"),
        (READY | {"scorer": "nli:model=mine"}, 404, "This server offers ngram"),
        (READY | {"stream": True}, 400, "'stream' is not supported"),
        (ASKED | {"num_samples": 21}, 400, "may be 20 samples"),
        (ASKED | {"max_tokens": 1025}, 400, "1,024 at most"),
        (ASKED | {"prompt": tiny.prose(0, 400)}, 400, "300 is the limit"),
        (ASKED | {"model": "other"}, 404, "no model 'other'"),
        (ASKED | {"model": FAILS}, 500, "Its log says why"),
    ],
)
def test_what_cannot_be_checked_is_refused(server, body, code, message):
    response = post(server, body)

    assert response.status_code == code
    assert message in response.json()["error"]["message"]
    assert server.metric("open_replies") == 0


def test_samples_take_the_places_of_replies_and_a_disconnect_frees_them(server):
    with ExitStack() as streams:
        for _ in range(5):
            streams.enter_context(server.complete(SLOW, "a", 1000, stream=True))

        assert post(server, ASKED).status_code == 429
        assert post(server, ASKED | {"num_samples": 2, "max_tokens": 1}).status_code == 200
        assert post(server, READY).status_code == 200
    eventually(lambda: server.metric("open_replies") == 0)
    with pytest.raises(httpx2.ReadTimeout):
        post(server, ASKED | {"model": SLOW, "max_tokens": 1000, "num_samples": 20}, timeout=0.3)

    eventually(lambda: server.metric("requests_total", route="/v1/selfcheck", status="499"))
    eventually(
        lambda: not server.service.source.model._open and not server.service.places._taken.total()
    )


def test_the_operator_chooses_scorers_and_thresholds_and_a_judges_error_stays_private(basics):
    def judge(request):
        if "Murky" in request.text:
            return "Perhaps"
        return (
            status(400) if "Broken" in request.text else "No" if "flood" in request.text else "Yes"
        )

    with OpenAIServer(judge) as remote:
        scorers = ["ngram", f"prompt:model=judge,base_url={remote.url}", LEAKY]
        with running(**basics, scorer=scorers, threshold="prompt=0.5") as server:
            result = checked(server, READY | {"scorer": "prompt"})
            failed = post(server, READY | {"scorer": "prompt", "response": "Broken."})
            unread = post(server, READY | {"scorer": "prompt", "response": "Murky."})
            own = post(server, READY | {"scorer": "Leaky"})

    assert [one["flagged"] for one in result["sentences"]] == [False, False, True, False]
    assert (failed.status_code, unread.status_code, own.status_code) == (502, 502, 502)
    assert SECRET not in own.text
    assert "127.0.0.1" not in failed.text + str(result)


def test_the_served_model_cannot_score_probabilities(basics, tiny_model):
    def check(scorer):
        settings = ServeSettings.parse(basics | {"device": "cpu", "scorer": scorer})
        return ReplicaSpec.check(settings, local_hardware())

    for scorer in ("probability", f"probability:model={basics['model']}/"):
        with pytest.raises(InputError, match="other than the served one"):
            check(scorer)
    assert check(f"probability:model={tiny_model}").checker


def test_a_server_without_the_extra_still_starts(basics, monkeypatch):
    monkeypatch.setattr("evalray.serve.replica.find_spec", lambda name: None)

    with running(**basics) as server:
        response = post(server, READY)

    assert response.status_code == 501
    assert "pip install 'sentencepiece" in response.json()["error"]["message"]
