"""The Responses API through the official client, and every reply against the OpenAPI schema."""

import json
import re
import threading

import jsonschema
import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests import tiny
from tests.serve.servers import ADMIN_KEY, FAILS, KEYS, proxying
from tests.serve.upstream import Says, delta, events, upstream_stub

PROMPT = tiny.prose(1, 10)
HELLO = [{"role": "user", "content": PROMPT}]
EVENT = TypeAdapter(ResponseStreamEvent)
CALLS = Says("Let me look.", "The tide matters.", [("call-1", "tide", '{"day": "Monday"}')])


@pytest.fixture(scope="module")
def stub():
    with upstream_stub() as started:
        yield started


@pytest.fixture(scope="module")
def proxy(stub, corpus):
    with pytest.MonkeyPatch.context() as patch:
        for name, key in KEYS.items():
            patch.setenv(name, key)
        with proxying(stub, protect=str(corpus), method=["scrub:rounds=0"]) as started:
            yield started


def both_ways(server, **body):
    """The whole reply, once the streamed one has been seen to agree with it."""
    whole = server.client.responses.create(**body)
    Response.model_validate(whole.to_dict())
    sent = list(server.client.responses.create(**body, stream=True))
    for number, event in enumerate(sent):
        assert EVENT.validate_python(event.to_dict()).sequence_number == number
    # The client's helper fails if an item or a part is used before it was announced.
    with server.client.responses.stream(**body) as stream:
        deltas = [one.delta for one in stream if one.type == "response.output_text.delta"]
    last = sent[-1].response
    assert (sent[0].type, sent[-1].type) == ("response.created", f"response.{whole.status}")
    assert "".join(deltas) == last.output_text == whole.output_text
    assert (last.usage, last.guard) == (whole.usage, whole.guard)
    assert [one.type for one in last.output] == [one.type for one in whole.output]
    return whole


def test_a_response_is_the_chat_that_it_amounts_to(server):
    greedy = {"model": "none", "temperature": 0, "max_output_tokens": 12}
    first = both_ways(server, **greedy, input=PROMPT, instructions="hush")
    again = {"role": "user", "content": [{"type": "input_text", "text": "more"}]}
    turns = [{"role": "developer", "content": "hush"}, *HELLO, *first.output, again]
    labels = {"store": True, "metadata": {"a": "b"}, "include": ["reasoning.encrypted_content"]}

    second = server.client.responses.create(**greedy, **labels, input=turns)

    said = [("system", "hush"), ("user", PROMPT)]
    assert first.output_text == server.answer("none", said)
    chat = server.chat("none", [*said, ("assistant", first.output_text), ("user", "more")])
    assert second.output_text == chat.choices[0].message.content
    assert second.usage.total_tokens == chat.usage.total_tokens
    assert (first.status, first.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"include": ["message.output_text.logprobs"]}, "include.0"),
        ({"text": {"format": {"type": "json_object"}}}, "text.format"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort"),
        ({"tools": [{"type": "web_search"}]}, "tools.0"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"temperature": 3}, "temperature"),
        *(({"input": input}, "input") for input in ([], 7, tiny.prose(0, 301))),
        ({"input": [*HELLO, {"role": "assistant", "content": "Here:"}]}, "input"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_honoured_is_named_as_the_caller_sent_it(server, body, param):
    response = server.call("POST", "/v1/responses", {"input": "a"} | body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_thinking_and_calls_pass_through_the_proxy_in_both_directions(proxy, stub):
    stub.says(CALLS)
    function = {"name": "tide", "parameters": {"type": "object"}, "strict": False}
    asked = {"model": "theirs", "tools": [{"type": "function", **function}]}
    first = both_ways(proxy, **asked, input=HELLO)
    result = {"type": "function_call_output", "call_id": "call-1", "output": "low"}

    proxy.client.responses.create(**asked, input=[*HELLO, *first.output, result])

    thinking, _, call = first.output
    assert (thinking.content[0].text, first.output_text) == (CALLS.thinking, CALLS.text)
    assert (first.status, [(call.call_id, call.name, call.arguments)]) == ("completed", CALLS.calls)
    sent_call = {"name": "tide", "arguments": call.arguments}
    earlier = {"role": "assistant", "content": CALLS.text, "reasoning_content": CALLS.thinking}
    earlier["tool_calls"] = [{"id": "call-1", "type": "function", "function": sent_call}]
    assert stub.bodies[-1] == {
        "model": "theirs",
        "stream": False,
        "tools": [{"type": "function", "function": function}],
        "messages": [*HELLO, earlier, {"role": "tool", "tool_call_id": "call-1", "content": "low"}],
    }


def test_a_quote_is_withheld_also_when_it_goes_on_from_earlier_output(proxy, stub):
    words = tiny.prose(100, 40).split()
    stub.says(Says(" ".join(words[:6])), Says(" ".join(words[6:12])))
    first = proxy.client.responses.create(model="theirs", input=HELLO)

    second = both_ways(proxy, model="theirs", input=[*HELLO, *first.output, *HELLO])

    assert (first.guard["action"], second.guard["action"]) == ("none", "withheld")
    assert second.incomplete_details.reason == "content_filter"
    assert " ".join(words[6:9]) not in second.model_dump_json()


def test_a_stream_that_fails_midway_raises_in_the_client(proxy, stub):
    begun = threading.Event()
    stub.says(events(delta(content="Nobody owns these sayings. " * 20), begun.is_set, then="cut"))
    stream = proxy.client.responses.create(model="theirs", input="a", stream=True)
    begun.set()
    with pytest.raises(openai.APIError, match="upstream"):
        list(stream)


class Described:
    """Checks replies against the server's own description, in which no field may be missing."""

    def __init__(self, server):
        self.server, self.seen = server, set()
        self.api = server.call("GET", "/openapi.json").json()
        for schema in self.api["components"]["schemas"].values():
            schema.setdefault("additionalProperties", False)

    def call(self, verb, route, body=None, status=200, **parts):
        response = self.server.call(verb, route.format(**parts), body, ADMIN_KEY)
        assert response.status_code == status, response.text
        answers = self.api["paths"][route][verb.lower()]["responses"]
        kind = response.headers["content-type"].partition(";")[0]
        schema = answers["200" if status == 200 else f"{status // 100}XX"]["content"][kind][
            "schema"
        ]
        validator = jsonschema.Draft202012Validator(schema | {"components": self.api["components"]})
        if kind == "text/event-stream":
            sent = list(map(json.loads, re.findall(r"^data: (\{.*)", response.text, re.MULTILINE)))
        else:
            sent = [response.json() if kind == "application/json" else response.text]
        assert sent
        for message in sent:
            validator.validate(message)
        self.seen.add((route, verb.lower(), kind))

    def generate(self, **own):
        for stream in (False, True):
            body = {"stream": stream, "stream_options": {"include_usage": True}} | own
            self.call("POST", "/v1/chat/completions", body | {"messages": HELLO, "max_tokens": 3})
            self.call("POST", "/v1/completions", body | {"prompt": ["a", "b"]})
            self.call("POST", "/v1/responses", body | {"input": "a", "max_output_tokens": 3})


def test_every_reply_of_every_route_is_as_described(server):
    described, text = Described(server), tiny.prose(100, 40)

    described.generate()
    described.call("GET", "/v1/models")
    described.call("GET", "/v1/models/{model}", model="none")
    described.call("GET", "/v1/models/{model}", status=404, model="nothing")
    described.call("POST", "/v1/completions", {"model": FAILS, "prompt": "a"}, 500)
    described.call("POST", "/v1/check", {"text": text, "reference": text})
    described.call("POST", "/v1/check", {"text": ""})
    described.call("POST", "/v1/selfcheck", {"prompt": "a", "num_samples": 1, "max_tokens": 3})
    described.call("POST", "/v1/blocklist", {"text": "too short", "id": "notice"})
    described.call("GET", "/v1/blocklist")
    described.call("DELETE", "/v1/blocklist/{id}", id="notice")
    described.call("GET", "/healthz")
    described.call("GET", "/metrics")

    assert described.seen == {
        (route, verb, kind)
        for route, operations in described.api["paths"].items()
        for verb, operation in operations.items()
        for kind in operation["responses"]["200"]["content"]
    }


@pytest.mark.parametrize("said", [CALLS, Says(calls=CALLS.calls), Says(tiny.prose(100, 40))])
def test_a_proxys_replies_are_as_described(proxy, stub, said):
    stub.says(said)
    Described(proxy).generate()


def test_the_api_page_lists_the_fields_of_requests_and_replies(server, proxy):
    for one in (server, proxy):
        page = one.call("GET", "/docs").text.replace("<wbr>", "")
        fields = set(re.findall(r"<td><code>(.*?)</code></td>", page))
        assert {"input", "after", "choices[].guard.action", "choices[].delta.content"} < fields
        assert {"output[].content[].text", "data[].excerpt", "error.code"} < fields
        assert ("top_k" in fields) == (one is server)
