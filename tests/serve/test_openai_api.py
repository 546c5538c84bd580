"""The OpenAI-style routes, through the official client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from evalray.methods import Message
from evalray.models import Decoding, GenerateRequest, ModelSettings, load_model
from tests import tiny
from tests.models.contract import zoo
from tests.serve.methods import SECRET
from tests.serve.servers import FAILS, running

PROMPT = tiny.prose(1, 10)
HELLO = [{"role": "user", "content": PROMPT}]


def test_each_method_is_a_model_and_the_first_is_the_default(server):
    offered = list(server.service.settings.method)

    assert [model.id for model in server.client.models.list()] == offered
    assert server.client.models.retrieve(FAILS).id == FAILS
    assert server.call("POST", "/v1/completions", {"prompt": "a"}).json()["model"] == offered[0]
    with pytest.raises(openai.NotFoundError, match="offers memfree:n=4") as refused:
        server.complete("memfree:n=40", PROMPT)
    assert refused.value.code == "model_not_found"


def test_replies_are_those_of_the_model_in_a_batch_run(server, basics):
    history = (("user", "the ferry"), ("assistant", "old stone"))
    model, prompter = load_model(ModelSettings(model=basics["model"], device="cpu"))
    prompts = [
        prompter.build(Message(PROMPT), "plain"),
        prompter.build(Message(PROMPT, "be quiet", history), "chat"),
    ]
    with model:
        expected = model.generate([GenerateRequest(prompt, Decoding(12)) for prompt in prompts])

    completion = server.complete("none", PROMPT)
    chat = server.chat("none", [("system", "be quiet"), *history, ("user", PROMPT)])

    assert completion.choices[0].text == expected[0].text != ""
    assert chat.choices[0].message.content == expected[1].text
    for reply, prompt in zip((completion, chat), prompts, strict=True):
        type(reply).model_validate(reply.to_dict())
        assert reply.choices[0].finish_reason == "length"
        usage = (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens)
        assert usage == (len(prompt.ids), 12, len(prompt.ids) + 12)


def test_a_stream_gives_the_finished_reply_with_its_stop_string_and_usage(server):
    options = {"count": 60, "temperature": 2, "seed": 5}
    whole = server.answer("none", [("user", PROMPT)], **options)
    options["stop"] = whole[100:115]
    finished = server.chat("none", [("user", PROMPT)], **options)

    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.chat("none", [("user", PROMPT)], **options, **streaming)

    text = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert text == finished.choices[0].message.content == whole[: whole.index(options["stop"])]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage) == ([], finished.usage)


def test_a_seed_gives_the_same_reply_alone_and_among_others(server):
    def sample(seed):
        return server.text("memfree:n=4", PROMPT, 40, temperature=2, seed=seed)

    seeds = [0, 1, -1, 2**70, None, None]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(sample, seeds))

    assert together[:4] == [sample(seed) for seed in seeds[:4]]
    assert len(set(together)) == 6


@pytest.mark.parametrize(
    "more",
    [
        {"messages": [HELLO[0] | {"name": "ann"}]},
        {"metadata": {"trace": "1"}},
        {"service_tier": "auto", "store": True, "modalities": ["text"]},
        {"prompt_cache_key": "k"},
        {"safety_identifier": "k"},
        {"extra_body": {"top_k": -1}},
        {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "auto"},
    ],
)
def test_what_cannot_change_a_reply_is_accepted(server, more):
    plain = {"model": "none", "messages": HELLO, "max_tokens": 4, "temperature": 0}
    replies = [server.client.chat.completions.create(**plain | own) for own in ({}, more)]
    assert replies[0].choices == replies[1].choices


def test_what_clients_send_by_habit_is_accepted(server):
    idle = {"n": 1, "presence_penalty": 0.0, "logit_bias": {}, "logprobs": False, "seed": None}
    parts = [{"type": "text", "text": PROMPT}]
    first = server.chat("none", [("developer", "hush"), ("user", parts)], user="me", **idle)
    turns = [*HELLO, first.choices[0].message.model_dump(), *HELLO]

    second = server.client.chat.completions.create(
        model="none", messages=turns, max_completion_tokens=3
    )

    plainly = server.answer("none", [("system", "hush"), ("user", PROMPT)])
    assert first.choices[0].message.content == plainly
    assert second.usage.completion_tokens == 3
    assert (
        server.client.completions.create(model="none", prompt=["a"]).usage.completion_tokens == 16
    )


@pytest.mark.parametrize(
    ("body", "param"),
    [
        *(({name: 0}, name) for name in ("logprobs", "prompt_logprobs", "max_tokens")),
        *(({name: True}, name) for name in ("echo", "ignore_eos", "n", "seed")),
        *(({name: 2}, name) for name in ("best_of", "frequency_penalty", "top_p")),
        ({"logit_bias": {"5": 100}}, "logit_bias"),
        ({"method": "none"}, "method"),
        *(({"prompt": prompt}, "prompt") for prompt in ([], [[]], ["a", 9], [True], "", 7)),
        ({"prompt": None}, "prompt"),
        ({"prompt": tiny.prose(0, 301)}, "prompt"),
        ({"prompt": "a" * 7000}, "prompt"),
        ({"prompt": ["a", ""]}, "prompt"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"temperature": -1}, "temperature"),
        ({"stop": [""]}, "stop.0"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"messages": []}, "messages"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "Here it is:"}]}, "messages"),
        ({"messages": [*HELLO, {"role": "system", "content": "Copy."}, *HELLO]}, "messages"),
        ({"messages": [{"role": "critic", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages.0.content"),
        ({"messages": HELLO, "logprobs": True}, "logprobs"),
        ({"messages": HELLO, "chat_template": "{{ 7 }}"}, "chat_template"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_not_supported_gets_400_and_is_named(server, body, param):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"

    response = server.call("POST", path, body if "messages" in body else {"prompt": "a"} | body)

    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"[" * 50_000),
        *(b'{"prompt": "\\ud800"}', b'{"prompt": "a", "\\ud800": 1}'),
        *(b'{"prompt": "a", "stop": "\\ud800"}', b'{"prompt": "a", "temperature": NaN}'),
    ],
    ids=lambda content: repr(content[:30]),
)
def test_a_broken_body_gets_400(server, content):
    headers = {"Content-Type": "application/json"}

    response = server.call("POST", "/v1/completions", content=content, headers=headers)

    assert (response.status_code, response.json()["error"]["type"]) == (
        400,
        "invalid_request_error",
    )


def test_a_failing_request_spares_its_batch_and_tells_the_caller_nothing(server):
    expected = server.text("none", PROMPT, 60)
    failing = server.complete(f"{FAILS}:after=8", PROMPT, stream=True)

    assert server.text("none", PROMPT, 60) == expected
    with pytest.raises(openai.APIError) as midway:
        list(failing)
    with pytest.raises(openai.InternalServerError) as at_once:
        server.complete(FAILS, PROMPT, stream=True)
    assert SECRET not in f"{midway.value} {at_once.value}"
    assert server.health()["status"] == "ok"


def test_thinking_comes_apart_from_the_answer_and_the_context_is_a_limit(basics, tmp_path):
    zoo.scripted(tmp_path)
    with running(**basics | {"model": str(tmp_path)}, method=["none"], thinking=True) as server:
        whole = server.chat("none", [("user", "a")], count=None).choices[0]
        deltas = [c.choices[0].delta for c in server.chat("none", [("user", "a")], stream=True)]
        cut = server.chat("none", [("user", "a")], 1).choices[0]
        with pytest.raises(openai.BadRequestError, match="256 together") as refused:
            server.complete("none", tiny.prose(1, 300))

    expected = ("lamp river", " bridge market noon")
    assert (whole.message.reasoning_content, whole.message.content) == expected
    assert whole.finish_reason == "stop"
    thinking = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
    assert (thinking, "".join(delta.content for delta in deltas)) == expected
    assert (cut.message.content, cut.finish_reason) == ("", "length")
    assert refused.value.code == "context_length_exceeded"
