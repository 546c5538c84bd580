"""Each maker's way to mark thinking: in a whole reply, with stop strings, and while it streams."""

import random
import re

import pytest

from evalray.methods import Message
from evalray.models import Decoding, GenerateRequest
from evalray.models.job import Job, StreamDecoder
from evalray.models.thinking import Reply, split_reply, split_thinking
from evalray.models.tokenizer import load_tokenizer
from evalray.suites.selfcheck.scorers.sentences import tokens_of
from tests import tiny

THOUGHT, ANSWER = "Maybe Orla?\nNo.", "Telm, 渡し船."
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
# What comes before the thinking, between it and the answer, and after the answer.
MARKED = {
    "qwen": ("<think>\n", "\n</think>\n\n", ""),
    "glm": ("\n<think>", "</think>\n", ""),
    "mistral": ("[THINK]", "[/THINK]", ""),
    "gpt-oss": ("<|channel|>analysis<|message|>", FINAL, ""),
    "gemma": ("<|channel>thought\n", "\n<channel|>", ""),
    "seed": ("<seed:think>", "</seed:think>", ""),
    "kimi": ("◁think▷", "◁/think▷", ""),
    "kimi-k3": (
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|><|open|>response<|sep|>",
        "<|close|>response<|sep|><|close|>message<|sep|>",
    ),
    "cohere": ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>", "<|END_RESPONSE|>"),
}
# These are known only from the model's own templates.
DECLARED = {
    "hunyuan": ("<think>\n", "\n</think>\n<answer>\n", "\n</answer>"),
    "granite": ("Here is my thought process:\n", "\n\nHere is my response: ", ""),
    "harbour": ("<|muse|>", "<|done|>again<|say|>", ""),
}
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open_pattern": r"<\|muse\|>", "close": ["<|done|>", "<|enough|>"]},
        "content": {"open": "<|say|>", "close": "<|im_end|>"},
    },
}
SPECIAL = re.compile(r"<(?!/?answer)\|?[/\w:]+\|?>|\[/?THINK]")


def save(folder, name, special=True, opened=False):
    opening, *_ = parts = (MARKED | DECLARED)[name]
    unused = "{# " + "".join(parts) + " #}"
    saved = tiny.make_tokenizer(tiny.CHATML + unused + f"{{{{ {opening!r} }}}}" * opened)
    if special:
        saved.add_tokens(SPECIAL.findall("".join(parts)), special_tokens=True)
    saved.response_template = RESPONSE_TEMPLATE if name == "harbour" else None
    saved.save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "model.safetensors").touch()
    return load_tokenizer(str(folder)), parts


def write(tokenizer, text, **decoding):
    """The result of a model that writes this text, whose stream must have come to the same."""
    ids = tokenizer.transformers.encode(text)
    request = GenerateRequest(tokenizer.chat(Message("Where?")), Decoding(len(ids), **decoding))
    job = Job(request, tokenizer)
    reader, pieces = StreamDecoder(job, tokenizer), []
    for place, token in enumerate(ids):
        if not job.done:
            job.add(token, -place)
            pieces.append(reader.read())
    result = job.result.result(0)
    assert "".join(piece.text for piece in pieces) == result.text
    assert "".join(piece.thinking for piece in pieces) == (result.thinking or "")
    return result, request.prompt


@pytest.mark.parametrize(("special", "opened"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize("name", MARKED | DECLARED)
def test_thinking_is_kept_apart(tmp_path, name, special, opened):
    tokenizer, (opening, middle, end) = save(tmp_path, name, special, opened)
    thought = opening * (not opened) + THOUGHT

    whole, prompt = write(tokenizer, thought + middle + ANSWER + end)
    stopped, _ = write(tokenizer, f"{thought}{middle}Telm\nor Orla{end}", stop=("\n", "<", "a"))
    short, _ = write(tokenizer, thought)

    assert (whole.thinking, whole.text, whole.error) == (THOUGHT, ANSWER, None)
    assert "".join(tokens_of(whole, prompt, tokenizer).texts).strip() == ANSWER
    assert (stopped.thinking, stopped.text, stopped.finish_reason) == (THOUGHT, "Telm", "stop")
    assert len(stopped.token_ids) < len(whole.token_ids)
    assert (short.thinking, short.text) == (THOUGHT, "")
    assert short.finish_reason == "unfinished_thinking"


@pytest.mark.parametrize("name", ["gpt-oss", "gemma", "kimi-k3", "hunyuan", "harbour"])
def test_broken_markers_stream_as_they_end(tmp_path, name):
    tokenizer, parts = save(tmp_path, name, special=False)
    generator = random.Random(0)
    for _ in range(40):
        chosen = [parts[0], "a", parts[1], "\n", "b", parts[2], *generator.choices(parts, k=2)]
        kept = [part[: generator.choice([None] * 4 + [0, 3, -1])] for part in chosen]
        result, _ = write(tokenizer, "".join(kept) or "a")

        assert result.text in "".join(kept)


def test_a_response_template_is_read_as_transformers_reads_it(tmp_path):
    tokenizer, (opening, middle, _) = save(tmp_path, "harbour")

    result, prompt = write(tokenizer, opening + THOUGHT + middle + ANSWER)

    parsed = tokenizer.transformers.parse_response(list(result.token_ids), prefix=list(prompt.ids))
    assert parsed == {"thinking": result.thinking, "content": result.text}


@pytest.mark.parametrize("name", MARKED)
def test_a_reply_is_split_without_its_tokenizer(name):
    opening, middle, end = MARKED[name]
    rest, wanted = THOUGHT + middle + ANSWER + end, Reply(ANSWER, THOUGHT)

    assert split_reply(opening + rest) == split_reply(rest) == wanted
    assert split_thinking(opening + rest) == wanted
    assert split_reply(opening + THOUGHT) == Reply("", THOUGHT, unfinished=True)


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("analysisMaybe Orla.assistantfinalTelm.", Reply("Telm.", "Maybe Orla.")),
        ("analysisMaybe Orla", Reply("", "Maybe Orla", True)),
        ("<|channel|>final<|message|>Telm.<|return|>", Reply("Telm.", "")),
        ("<|channel|>", Reply("", "", True)),
    ],
)
def test_channels_may_be_left_out(text, reply):
    assert split_reply(text) == reply


@pytest.mark.parametrize(
    "text",
    [
        "\n Telm. ",
        "analysis of Telm",
        "Use [THINK]x[/THINK] or <think>y</think>",
        "<answer>Telm</answer>",
        "Here is my thought process: Telm.",
    ],
)
def test_other_text_is_all_answer(text):
    assert split_reply(text) == Reply(text)


def test_a_token_that_marks_no_thinking_here_stays_hidden(tmp_path):
    saved = tiny.make_tokenizer()
    saved.add_tokens(["<|end|>"], special_tokens=True)

    tokenizer = load_tokenizer(tiny.make_model(tmp_path, tokenizer=saved))

    assert tokenizer.decode(saved.encode("Telm<|end|>")) == "Telm"


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
def test_either_switch_turns_thinking_off(tmp_path, switch):
    template = tiny.CHATML + "{% if SWITCH is not false %}<think>{% endif %}"
    saved = tiny.make_tokenizer(template.replace("SWITCH", switch))

    tokenizer = load_tokenizer(tiny.make_model(tmp_path, tokenizer=saved))

    assert "<think>" not in tokenizer.chat(Message("Where?")).text
