"""Whatever the tokens, a reader never shows what the finished reply lacks."""

import random
from itertools import takewhile

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from evalray.models import Decoding, GenerateRequest, Prompt
from evalray.models.job import Job, StreamDecoder
from evalray.models.tokenizer import load_tokenizer
from tests import tiny

FRAGMENTS = ["a", "b", "ab", " ", "\n", " ferry", "é", "渡", "🙂", "<", "</", "think", ">"]
FRAGMENTS += ["<think>", "</think>"] * 2
STOPS = ["ab", "aab", "b a", "\n\n", "é", "🙂a", " ferry ", "<", "a\ufffd"]


def sentencepiece():
    """As Llama 2's: what the vocabulary lacks is spelt in byte tokens."""
    names = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab<>/think"]
    core = Tokenizer(models.BPE({k: v for v, k in enumerate(names)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module", params=[tiny.make_tokenizer, sentencepiece])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param().save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    (folder / "model.safetensors").touch()
    return load_tokenizer(str(folder))


def read_all(tokenizer, ids, stop=(), opened=False):
    prompt = tokenizer.plain("a")
    if opened:
        prompt = Prompt("<think>", prompt.ids, ({"role": "user", "content": "a"},))
    job = Job(GenerateRequest(prompt, Decoding(len(ids), stop=tuple(stop))), tokenizer)
    reader, pieces = StreamDecoder(job, tokenizer), []
    for token in ids:
        if not job.done:
            job.add(token)
            pieces.append(reader.read())
    return pieces, job.result.result()


def test_the_pieces_join_to_the_finished_text_and_thinking(tokenizer):
    generator = random.Random(0)
    spellings = [*tokenizer.encode_texts(FRAGMENTS), [0]]
    for _ in range(400):
        chosen = generator.choices(spellings, k=generator.randint(1, 10))
        # Some tokens are left out, which breaks characters and tags.
        ids = [token for one in chosen for token in one if generator.random() > 0.05] or [0]
        stop, opened = generator.sample(STOPS, generator.randint(0, 3)), generator.random() < 0.3

        pieces, result = read_all(tokenizer, ids, stop, opened)

        assert "".join(piece.text for piece in pieces) == result.text
        assert "".join(piece.thinking for piece in pieces) == (result.thinking or "")


def test_a_job_ends_with_the_first_token_that_puts_a_stop_string_in_its_answer(tokenizer):
    generator, conventions = random.Random(1), tokenizer.conventions
    spellings = [*tokenizer.encode_texts([*FRAGMENTS, "<|channel|>", "final"]), [0]]
    for _ in range(300):
        chosen = generator.choices(spellings, k=generator.randint(1, 14))
        ids = [token for one in chosen for token in one if generator.random() > 0.05] or [0]
        stop = generator.sample([*STOPS, "\n", " ", ">", "k>a"], generator.randint(1, 2))
        decoding = Decoding(len(ids) + 1, stop=tuple(stop))
        turns = generator.choice([(), ({"role": "user", "content": "a"},)])
        prompt = Prompt(generator.choice(["a", "<think>"]), tokenizer.plain("a").ids, turns)
        job = Job(GenerateRequest(prompt, decoding), tokenizer)

        for token in takewhile(lambda _: not job.done, ids):  # noqa: B023
            job.add(token)
            text = tokenizer.decode(job.row.generated, prompt.ids)
            answer = conventions.split(text, conventions.opened_by(prompt), bool(turns)).answer
            assert job.done == any(one in answer for one in stop), (text, stop)


def test_plain_tokens_are_added_and_read_without_decoding(tokenizer, monkeypatch):
    ids = tokenizer.encode_texts(["think"])[0] * 20
    job = Job(GenerateRequest(tokenizer.plain("a"), Decoding(999, stop=("ab",))), tokenizer)
    reader = StreamDecoder(job, tokenizer)
    for token in ids:
        job.add(token)
    first = reader.read()

    monkeypatch.setattr(tokenizer.transformers, "decode", None)
    for token in ids:
        job.add(token)

    assert first.text == reader.read().text == "think" * 20


def test_text_is_held_back_only_while_it_may_begin_a_stop_string(tokenizer):
    ids = [token for (token,) in tokenizer.encode_texts(list("tabaabt"))]

    pieces, result = read_all(tokenizer, ids, ["aab"])

    assert [piece.text for piece in pieces] == ["t", "", "ab", "", "", ""]
    assert result.finish_reason == "stop"
