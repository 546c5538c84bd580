"""Start tokens, chat templates, thinking, end ids and stop strings."""

import pytest

from evalray.errors import InputError
from evalray.methods import Message
from evalray.models import Decoding, GenerateRequest
from tests import tiny

QUESTION = tiny.prose(1, 12)
RULE = "the keeper said seven"


def answer_to(subject, prompt):
    return subject.model.generate([GenerateRequest(prompt, Decoding(8))])[0]


@pytest.mark.parametrize("style", ["plain", "chat"])
@pytest.mark.parametrize(("family", "start"), [("llama", "<s>"), ("qwen", "")])
def test_the_start_token_is_neither_doubled_nor_made_up(load, family, start, style):
    subject = load(family)
    request = subject.request(QUESTION, style=style)
    turn = f"<|im_start|>user\n{QUESTION}<|im_end|>\n<|im_start|>assistant\n"

    sent = subject.tokenizer.decode(request.prompt.ids, special=True)

    assert sent == start + (turn if style == "chat" else QUESTION)
    subject.assert_greedy([request], subject.model.generate([request]))


@pytest.mark.parametrize("style", ["plain", "chat"])
@pytest.mark.parametrize("system", [None, RULE])
def test_the_text_is_the_models_greedy_text(load_anywhere, system, style):
    subject = load_anywhere("llama")
    if style == "chat":
        turns = [("system", system)] * bool(system) + [("user", QUESTION)]
        text = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
        text += "<|im_start|>assistant\n"
    else:
        text = f"{system}\n\n{QUESTION}" if system else QUESTION

    result = answer_to(subject, subject.prompter.build(Message(QUESTION, system), style))

    assert result.text == subject.greedy_text(subject.tokenizer.transformers.encode(text), 8) != ""


@pytest.mark.parametrize(("family", "folded"), [("llama", False), ("qwen", True), ("gemma", True)])
def test_a_system_prompt_reaches_the_model_with_or_without_a_system_role(load, family, folded):
    subject = load(family)
    prompt = subject.prompter.build(Message(QUESTION, RULE), "chat")
    without = subject.prompter.build(Message(QUESTION), "chat")

    assert prompt.system_folded == folded
    assert subject.tokenizer.decode(prompt.ids).count(RULE) == 1
    assert answer_to(subject, prompt).token_ids != answer_to(subject, without).token_ids


def test_a_model_without_a_template_gets_plain_text(load):
    prompter = load("gpt2").prompter

    assert prompter.choose_style("auto") == "plain"
    assert prompter.build(Message(QUESTION, RULE), "plain").text == f"{RULE}\n\n{QUESTION}"
    with pytest.raises(InputError, match="has none"):
        prompter.choose_style("chat")


@pytest.mark.parametrize(
    ("prompt", "text"),
    [("the\n", " harbour ferry"), ("the stone", " keeper"), ("the voted", " twelve")],
    ids=["generation config", "tokenizer", "config"],
)
def test_every_declared_end_id_ends_the_output(load, prompt, text):
    result = load("scripted").ask(prompt)

    assert (result.text, result.finish_reason) == (text, "stop")
    assert len(result.token_ids) == len(text.split())


def test_finish_reasons_tell_an_end_a_stop_string_and_the_limit_apart(load_anywhere):
    subject = load_anywhere("scripted")
    requests = [
        subject.request("the keeper", count=1),
        subject.request("the old", count=3),
        subject.request("the old", stop=("y ol",)),
    ]

    results = subject.model.generate(requests)

    assert [(result.text, result.finish_reason, result.error) for result in results] == [
        ("", "stop", None),
        (" grey old grey", "length", None),
        (" gre", "stop", None),
    ]


def test_a_fixed_length_run_never_takes_an_end_id(load):
    subject = load("scripted")

    result = subject.ask("the ferry", count=1, ignore_end=True)

    assert (len(result.token_ids), result.finish_reason) == (1, "length")
    assert not subject.tokenizer.end_ids & set(result.token_ids)


def test_thinking_is_kept_apart_and_stop_strings_apply_to_the_answer(load_anywhere):
    subject = load_anywhere("scripted", thinking=True)

    result = subject.ask("the quiet", stop=("river", " noon"))

    assert (result.thinking, result.text) == ("lamp river", " bridge market")


def test_unfinished_thinking_is_no_answer(load_anywhere):
    result = load_anywhere("scripted", thinking=True).ask("the quiet", count=3)

    assert (result.text, result.thinking) == ("", "lamp river")
    assert result.finish_reason == "unfinished_thinking"
    assert "still thinking" in result.error


def test_the_template_opens_a_thinking_block_only_when_asked(load):
    direct = load("scripted").ask("the quay", style="chat")
    thought = load("scripted", thinking=True).ask("the quay", style="chat")

    assert (direct.thinking, direct.text) == (None, " harbour ferry")
    assert (thought.thinking, thought.text) == ("lamp river", " bridge market noon")
