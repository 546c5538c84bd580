"""Hosted models: what they reject, their reasoning and their refusals."""

import json

import pytest

from evalray.errors import InputError
from evalray.methods import Message
from evalray.models import ModelSettings
from evalray.models.contract import LEFT_OUT
from evalray.models.judge import JudgeSettings, JudgeSpec
from evalray.models.openai_backend import server_facts
from tests.models import hosted
from tests.models.openai_calls import ask, result_of, served
from tests.models.openai_server import OpenAIServer, raw, reply, status

pytestmark = pytest.mark.usefixtures("key_and_short_pauses")
WORDS = [f"w{n}" for n in range(100, 700)]
TEXT = " ".join(WORDS)


def judge_at(server, **more):
    chosen = JudgeSettings(judge="j", judge_base_url=server.url, **more)
    return JudgeSpec.find(chosen, ModelSettings(model="local")).load("cpu", 1)


@pytest.mark.parametrize("service", hosted.SERVICES)
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_an_answer_gets_all_its_tokens_whatever_the_reasoning_takes(service, temperature):
    request = ask(max_new_tokens=200, temperature=temperature, stop=("\n\n",))
    with served(lambda asked: service(asked, TEXT), concurrency=1, retries=0) as (server, model):
        first, second = model.generate([request] * 2)
        before = len(server.requests)
        model.generate([request])
    # Where reasoning is not counted, a token is taken for six bytes, and these words have five.
    length = 241 if service is hosted.claude_5 else 201
    assert first == second
    assert (first.error, first.finish_reason) == (None, "length")
    assert first.text.split() == WORDS[: len(first.text.split())]
    assert 200 <= len(first.text.split()) <= length
    assert len(server.requests) == before + 1


@pytest.mark.parametrize("service", hosted.SERVICES)
def test_each_service_can_judge(service):
    with OpenAIServer(lambda asked: service(asked, "Yes")) as server:
        judge = judge_at(server, judge_max_tokens=5)
        with judge.model:
            (verdict,) = judge.ask([Message("Well?")])
    assert (verdict.text, verdict.error) == ("Yes", None)


@pytest.mark.parametrize(
    ("service", "facts"),
    [
        (hosted.claude_4, {"top_p": LEFT_OUT}),
        (hosted.gpt_5, {"temperature": LEFT_OUT, "reasoning_effort": "sent as minimal"}),
        (hosted.gemini_pro, {"temperature": None, "reasoning_effort": "sent as low"}),
        (hosted.grok, {"temperature": None, "top_p": None, "presence_penalty": LEFT_OUT}),
    ],
)
def test_only_what_is_rejected_changes_and_that_is_recorded(service, facts):
    with served(lambda asked: service(asked, "Yes")) as (_, model):
        model.generate([ask()])
        assert {name: server_facts().get(f"tiny: {name}") for name in facts} == facts
    assert server_facts() == {}


def test_a_complaint_that_quotes_the_request_costs_no_temperature():
    def quoting(request):
        return status(422, f"Bad: {request.body}") if "seed" in request.body else "ok"

    with served(quoting) as (server, model):
        assert model.generate([ask()])[0].text == "ok"
    assert (server.requests[-1].body["temperature"], server.requests[-1].body["top_p"]) == (0, 1)


@pytest.mark.parametrize(
    "usage",
    [
        {"completion_tokens": 200, "completion_tokens_details": {"reasoning_tokens": 198}},
        {"completion_tokens_details": {"reasoning_tokens": 198}},
        {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 210},
        {"prompt_tokens": 10, "completion_tokens": 200, "total_tokens": 210},
    ],
)
def test_a_stump_that_reasoning_leaves_is_never_an_output(usage):
    result = result_of(reply("The ferry", "length", usage=usage), ask(max_new_tokens=200))
    assert (result.text, result.finish_reason) == ("", "unfinished_thinking")
    assert "--extra-body" in result.error


@pytest.mark.parametrize("reasoning", [198, 130])
@pytest.mark.parametrize("has_usage", [True, False])
def test_reasoning_that_nothing_counts_shows_in_a_sparse_answer(reasoning, has_usage):
    def answer(request):
        words = WORDS[: request.body["max_tokens"] - reasoning]
        usage = {"completion_tokens": reasoning + len(words)} if has_usage else None
        return reply(" ".join(words), "stop" if words == WORDS else "length", usage=usage)

    with served(answer) as (_, model):
        assert model.generate([ask(max_new_tokens=200)])[0].text.split()[:200] == WORDS[:200]


@pytest.mark.parametrize("context", [500, 5000])
def test_an_answer_that_is_sparse_by_nature_stands(context):
    def answer(request):
        limit = request.body["max_tokens"]
        digits = reply("7" * limit, "length", usage={"completion_tokens": limit})
        return digits if limit < context else status(400, "Too long.")

    with served(answer) as (_, model):
        assert model.generate([ask(max_new_tokens=200)])[0].text == "7" * 200


@pytest.mark.parametrize(
    "said",
    [
        "Denied by your organisation's content filtering policy.",
        "This account is suspended for violating our usage policies.",
    ],
)
def test_being_locked_out_is_no_refusal(said):
    with pytest.raises(InputError, match="Access is denied"):
        result_of(status(403, said))


@pytest.mark.parametrize(
    ("answer", "text", "finish"),
    [
        (reply(None, refusal="Not that."), "Not that.", "refusal"),
        (reply("It was", refusal="Not that."), "It was\nNot that.", "refusal"),
        (reply("It was the", "content_filter"), "It was the", "content_filter"),
        (reply(None, "refusal"), "", "content_filter"),
        (
            raw('{"choices": [{"finish_reason": "content_filter: RECITATION"}]}'),
            "",
            "content_filter",
        ),
        (status(400, "Output blocked by content filtering policy"), "", "content_filter"),
        (status(400, "Filtered.", error_code="content_filter"), "", "content_filter"),
        (status(403, "Content violates usage guidelines."), "", "content_filter"),
    ],
)
def test_a_refusal_is_a_result_but_no_verdict(answer, text, finish):
    result = result_of(answer)
    assert (result.text, result.finish_reason, result.error) == (text, finish, None)
    with OpenAIServer(lambda _: answer) as server, (judge := judge_at(server)).model:
        assert "declined" in judge.ask([Message("Well?")])[0].error


def test_the_users_own_fields_are_sent_and_never_dropped():
    own = [json.dumps({"provider": {"only": ["a"]}}), "reasoning_effort=high", "seed=null"]
    with served(extra_body=own) as (server, model):
        model.generate([ask()])
    body = server.requests[0].body
    assert (body["provider"], body["reasoning_effort"]) == ({"only": ["a"]}, "high")
    assert "seed" not in body
    with pytest.raises(InputError, match="reasoning_effort"):
        result_of(lambda line: hosted.gpt_5(line.asked, "a")(line), extra_body=own)


@pytest.mark.parametrize("given", ["max_tokens=5", '{"n": 2}', '{"a": ', "[1]"])
def test_an_extra_body_that_would_mislead_is_refused(given):
    values = {"model": "m", "backend": "openai", "base_url": "http://localhost/v1"}
    with pytest.raises(InputError, match="--extra-body"):
        ModelSettings.parse(values | {"extra_body": given})
