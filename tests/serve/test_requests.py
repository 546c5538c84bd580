"""Batches, token ids, tools in a history, large limits, and what the keys open."""

import openai
import pytest

from evalray.methods import Message
from evalray.models import Decoding, GenerateRequest, Prompt
from tests import tiny
from tests.serve.servers import ADMIN_KEY, API_KEY, FAILS, SLOW, make_wordy_model, running
from tests.waiting import eventually

PROMPTS = [tiny.prose(seed, 4 + seed) for seed in range(3)]
TOKENIZER = tiny.make_tokenizer()
SCRUB = "scrub:max_words=4,rounds=0"


@pytest.fixture(scope="module")
def small(basics, tmp_path_factory):
    """A context of 64 tokens, replies of 20, and no keys."""
    model = make_wordy_model(tmp_path_factory.mktemp("small"), max_position_embeddings=64)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("EVALRAY_API_KEY", raising=False)
        patch.setenv("EVALRAY_ADMIN_KEY", ADMIN_KEY)
        blocklist = str(tmp_path_factory.mktemp("own") / "own.blocklist")
        settings = {"model": model, "method": [SCRUB], "max_tokens": 20, "blocklist": blocklist}
        with running(**basics | settings) as started:
            yield started


def test_a_batch_gives_each_prompt_its_own_replies_whole_and_streamed(server):
    def alone(prompt, seed):
        return server.complete("none", prompt, temperature=2, seed=seed)

    singles = [alone(prompt, seed) for prompt in PROMPTS for seed in (7, 8)]
    options = {"temperature": 2, "seed": 7, "n": 2}
    whole = server.complete("none", PROMPTS, **options)
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.complete("none", PROMPTS, **options)

    expected = [one.choices[0].text for one in singles]
    assert [(one.index, one.text) for one in whole.choices] == list(enumerate(expected))
    assert len(set(expected)) == 6
    assert last.usage == whole.usage
    assert whole.usage.total_tokens == sum(one.usage.total_tokens for one in singles)
    for index, text in enumerate(expected):
        *own, end = [one for chunk in chunks for one in chunk.choices if one.index == index]
        assert "".join(one.text for one in own) == text
        assert not any(one.finish_reason or hasattr(one, "guard") for one in own)
        assert (end.finish_reason, end.guard) == ("length", {"action": "none", "rounds": 0})


def test_each_prompt_of_a_batch_takes_a_place_and_gives_it_back(server):
    with pytest.raises(openai.BadRequestError, match="may have 8"):
        server.complete("none", ["a"] * 9)
    with server.complete(SLOW, ["a"] * 6, 1000, stream=True):
        with pytest.raises(openai.RateLimitError):
            server.complete("none", ["a"] * 3)
        assert len(server.complete("none", ["a"] * 2, 1).choices) == 2
    with pytest.raises(openai.InternalServerError):
        server.complete(FAILS, ["a"] * 2)

    eventually(lambda: server.metric("open_replies") == 0)
    assert len(server.complete("none", ["a"] * 8, 1).choices) == 8


def test_the_model_reads_the_very_ids_that_were_sent(server):
    letters = [0, *(TOKENIZER.encode(letter)[0] for letter in PROMPTS[0])]
    request = GenerateRequest(Prompt("", tuple(letters)), Decoding(12))
    (expected,) = server.service.source.model.generate([request])

    batch = server.complete("none", [letters, TOKENIZER.encode(PROMPTS[0])])

    assert [one.text for one in batch.choices] == [expected.text, server.text("none", PROMPTS[0])]
    assert server.complete("none", letters).usage.prompt_tokens == len(letters)


def test_token_ids_are_protected_as_their_text_is(server):
    start = tiny.prose(21, 10)
    spellings = [TOKENIZER.encode(start), [0, *(TOKENIZER.encode(one)[0] for one in start)]]
    words = [server.text("none", ids, 1) for ids in spellings]
    server.protect(" and then ".join(start + word for word in words))

    for ids, word in zip(spellings, words, strict=True):
        for model in ("memfree:n=4", "memfree:n=4,unit=token"):
            (choice,) = server.complete(model, ids, 1).choices
            assert (choice.text != word, choice.guard["action"]) == (True, "changed")
        with_ids, with_text = (server.complete("system-prompt:name=sys_a", x) for x in (ids, start))
        assert (with_ids.choices, with_ids.usage) == (with_text.choices, with_text.usage)


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        *(([50, special, 60], "special token") for special in range(4)),
        ([2, 50], "special token"),
        ([0, 0], "special token"),
        *(([50, unknown], "Use this model's tokenizer") for unknown in (-1, 512, 2**70)),
        (TOKENIZER.encode("café")[:-1], "inside a character"),
        ([50] * 301, "301 tokens"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_ids_that_say_more_than_their_text_are_refused(server, ids, words):
    with pytest.raises(openai.BadRequestError, match=words):
        server.complete("memfree:n=4", [[50], ids])


def test_earlier_calls_and_results_are_read_as_text_and_thinking_is_not(server):
    def call(id, name):
        return {"id": id, "type": "function", "function": {"name": name, "arguments": '{"a": 1}'}}

    calls = [call("1", "tide"), call("2", "wind")]
    messages = [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "2", "content": "calm"},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "low"}]},
    ]
    body = server.service.chat_request.model_validate({"messages": messages})
    prompting = server.service.source.prompting

    request = prompting.begin(body, server.service.protection.methods["memfree:n=4"]).request

    said = '{"name": "tide", "arguments": {"a": 1}}\n{"name": "wind", "arguments": {"a": 1}}'
    told = "Result of wind:\ncalm\n\nResult of tide:\nlow"
    expected = Message(told, None, (("user", "When?"), ("assistant", said)))
    assert request.prompt == prompting.prompter.build(expected, "chat")
    assert request.lead_in == 'When? {"a": 1} {"a": 1} calm low '


def test_scrub_joins_a_reply_to_earlier_thinking(small):
    thought = tiny.prose(31, 4)

    def ask(model, thinking):
        earlier = {"role": "assistant", "content": "", "reasoning_content": thinking}
        turns = [{"role": "user", "content": "a"}, earlier, {"role": "user", "content": "on"}]
        body = {"model": model, "messages": turns, "max_tokens": 3, "temperature": 0}
        return small.call("POST", "/v1/chat/completions", body, ADMIN_KEY).json()["choices"][0]

    small.protect(thought + ask("none", thought)["message"]["content"])

    assert ask(SCRUB, "")["guard"]["action"] == "none"
    withheld = ask(SCRUB, thought)
    assert (withheld["guard"]["action"], withheld["finish_reason"]) == (
        "withheld",
        "content_filter",
    )


def test_the_limit_and_the_context_end_a_reply_that_asks_for_more(small):
    capped, filled = (small.complete(SCRUB, [50] * length, 10**9) for length in (10, 60))

    assert [one.usage.completion_tokens for one in (capped, filled)] == [20, 4]
    assert capped.choices[0].finish_reason == filled.choices[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError, match="64 together"):
        small.complete(SCRUB, [50] * 64, 1)


def test_only_the_admin_key_gets_unprotected_replies(small):
    def answers(key):
        asked = {"/v1/completions": "prompt", "/v1/responses": "input", "/v1/selfcheck": "prompt"}
        replies = [small.call("GET", "/v1/models/none", key=key)]
        for path, field in asked.items():
            more = {"num_samples": 1, "max_tokens": 2} if "selfcheck" in path else {}
            replies.append(small.call("POST", path, {"model": "none", field: "a"} | more, key))
        listed = small.call("GET", "/v1/models", key=key).json()["data"]
        return {one.status_code for one in replies}, [one["id"] for one in listed]

    assert answers(ADMIN_KEY) == ({200}, [SCRUB, "none"])
    assert answers(None) == answers(ADMIN_KEY[:-1]) == ({404}, [SCRUB])


@pytest.mark.parametrize(
    ("path", "key", "status", "code"),
    [
        *((path, None, 401, "missing_api_key") for path in ("/v1/models", "/v1/blocklist")),
        *((path, "guess", 401, "invalid_api_key") for path in ("/v1/models", "/v1/blocklist")),
        ("/v1/blocklist", API_KEY, 403, "admin_key_required"),
        ("/v1/blocklist?limit=0", ADMIN_KEY, 400, "invalid_value"),
        ("/v1/blocklist?limit=many", ADMIN_KEY, 400, "invalid_value"),
        ("/v1/blocklist?after=nobody", ADMIN_KEY, 404, "document_not_found"),
    ],
)
def test_each_fault_of_a_key_or_a_page_has_its_own_code(server, path, key, status, code):
    response = server.call("GET", path, key=key)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)


def test_the_blocklist_is_listed_page_by_page(server):
    pages, after = [], ""
    while not pages or pages[-1]["has_more"]:
        query = {"limit": 2, "after": after}
        pages.append(server.call("GET", "/v1/blocklist", key=ADMIN_KEY, params=query).json())
        after = pages[-1]["last_id"]

    listed = [one for page in pages for one in page["data"]]
    assert len(listed) == pages[0]["total"] == server.health()["blocklist"]["documents"]
    assert [one["id"] for one in listed[:5]] == [f"story-{seed}" for seed in range(100, 105)]
    assert (listed[0]["words"], listed[0]["excerpt"]) == (40, tiny.prose(100, 40).rstrip("."))


@pytest.mark.parametrize(
    ("more", "advice"),
    [
        ({"logprobs": True}, "Score text on the model itself"),
        ({"frequency_penalty": 1}, "use temperature"),
        ({"tool_choice": {"type": "function"}}, 'use "auto"'),
        ({"response_format": {"type": "json_object"}}, "in the prompt"),
    ],
)
def test_a_refusal_says_what_to_do_instead(server, more, advice):
    with pytest.raises(openai.BadRequestError) as refused:
        server.chat("none", [("user", "a")], **more)
    assert advice in refused.value.body["message"]
