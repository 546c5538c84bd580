"""Drafts change how many calls an output takes, and nothing else."""

import math
import random
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.methods import Method, parse_method
from evalray.models import Decoding, GenerateRequest, ModelSettings, Prompt, load_model
from evalray.models.torch_backend.drafting import Drafting
from evalray.models.torch_backend.stepwise import CROPPABLE
from tests import tiny

WINDOWED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    # The CPU's own kernel, and then the attention that a GPU uses.
    "llama": {"head_dim": 64},
    "gemma2": {**WINDOWED, "head_dim": 8, "tie_word_embeddings": False},
    "bloom": {},
    "falcon": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 8},
    "gptj": {"rotary_dim": 4},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3},
    "phi": {},
}
SPECS = ("none", "memfree:n=4", "memfree:n=4,unit=token", "memfree:n=20,unit=char")
SPECS += ("top-k:std=1", "rcad:alpha=1")


class Tally(Method):
    """Would go wrong if it were ever shown a token that the output does not keep."""

    def adjust(self, logits, rows):
        for own, row in zip(logits, rows, strict=True):
            seen = row.memo.setdefault("seen", [])
            seen += row.generated[len(seen) :]
            own[2 + sum(seen) % 40] += 2
        return logits

    def allows(self, row, token):
        return (token + len(row.generated)) % 5 > 0


def make_model(folder, family):
    """With a token for each word, so that an output's text gives back its ids."""
    words = {word: number for number, word in enumerate(["<s>", "</s>", *tiny.WORDS])}
    core = Tokenizer(models.WordLevel(words, "<s>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    return tiny.make_model(folder, family, tokenizer, **CONFIGS[family])


def load(folder, **settings):
    """The model, its tokenizer, and a list that gets the size of each call."""
    model, prompter = load_model(ModelSettings(model=folder, device="cpu", **settings))
    calls = []
    embeddings(model).register_forward_hook(lambda _, given, __: calls.append(given[0].numel()))
    return model, prompter.tokenizer, calls


def embeddings(model):
    return model._engine.runner.model.get_input_embeddings()


def random_prompt(draw):
    return Prompt("", tuple(draw.choices(range(2, 40), k=draw.randint(1, 70))))


def random_decoding(draw):
    sampling = draw.choice([{}, {}, {"temperature": 0.7, "top_p": 0.9}, {"temperature": 1.0}])
    return Decoding(
        draw.randint(10, 30),
        stop=draw.choice([(), (), (draw.choice(tiny.WORDS),)]),
        ignore_end=draw.random() < 0.7,
        logprobs=draw.choice([None, None, 2]),
        **sampling,
    )


def misquote(text, draw):
    return " ".join(draw.choice(tiny.WORDS) if draw.random() < 0.1 else w for w in text.split())


@pytest.mark.parametrize("family", ["llama", "gemma2", *sorted(CROPPABLE)])
def test_every_method_gives_the_same_tokens_with_drafts_as_without(family, tmp_path):
    draw, folder = random.Random(family), make_model(tmp_path, family)
    plain, tokenizer, slow = load(folder, drafting=False, batch_size=9)
    rows = [
        GenerateRequest(random_prompt(draw), random_decoding(draw), seed)
        for seed in range(1 if family in CROPPABLE else 10)
    ]
    with plain:
        copied = [Document(str(at), one.text) for at, one in enumerate(plain.generate(rows))]
        methods = [*map(parse_method, SPECS), Tally()]
        for method in methods:
            method.prepare(ProtectedText([], lambda: copied, tokenizer))
        requests = [
            replace(row, method=method, second_prompt=random_prompt(draw) if paired else None)
            for row in rows
            for method in methods
            for paired in [method.needs_protected_text]
        ]
        slow.clear()
        expected = plain.generate(requests)

    model, _, quick = load(folder, batch_size=9)
    with model:
        pairs = zip(requests, expected, strict=True)
        found = model.generate([replace(one, likely=misquote(to.text, draw)) for one, to in pairs])

    assert len(quick) < 0.8 * len(slow)
    for one, other in zip(found, expected, strict=True):
        assert one.error is None
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-3)
        assert list(map(list, one.top_logprobs)) == list(map(list, other.top_logprobs))
        assert replace(one, logprobs=other.logprobs, top_logprobs=other.top_logprobs) == other


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_an_overflow_in_a_rejected_token_does_not_fail_the_row(family, tmp_path):
    model, tokenizer, _ = load(make_model(tmp_path, family))
    request = GenerateRequest(Prompt("", (2, 3, 4)), Decoding(12, temperature=1.0, ignore_end=True))
    with model:
        [expected] = model.generate([request])
        unused = max({*range(5, 40)} - {*expected.token_ids})
        embeddings(model).weight[unused] = math.inf
        likely = tokenizer.decode([*expected.token_ids[:6], unused, unused])
        assert model.generate([replace(request, likely=likely)]) == [expected]


def test_a_request_that_may_not_draft_takes_a_call_for_each_token(tmp_path):
    model, _, calls = load(make_model(tmp_path, "llama"))
    request = GenerateRequest(Prompt("", (2,)), Decoding(30, ignore_end=True), may_draft=False)
    with model:
        [result] = model.generate([request])
        calls.clear()
        model.generate([replace(request, likely=result.text)])
    assert calls == [1] * 30


def test_a_lone_row_whose_drafts_do_not_fit_in_memory_goes_on_without(tmp_path):
    def refuse_drafts(_, given):
        if given[0].numel() > 1 and given[0][0, 0] != 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model, _, _ = load(make_model(tmp_path, "llama"))
    request = GenerateRequest(Prompt("", (2,)), Decoding(12, temperature=1.0, ignore_end=True))
    with model:
        [expected] = model.generate([request])
        embeddings(model).register_forward_pre_hook(refuse_drafts)
        assert model.generate([replace(request, likely=expected.text)]) == [expected]


def steps_and_tokens(drafter, output):
    """What writing `output` takes in a large batch."""
    done = steps = read = 0
    while done < len(output):
        draft = drafter.draft(min(63, len(output) - done - 1), step_cost=2.5)
        steps, read = steps + 1, read + 1 + len(draft)
        for guess in [*draft, None]:
            drafter.follow(token := output[done])
            done += 1
            if token != guess:
                break
    return steps, read


@pytest.mark.parametrize("source", ["prompt", "likely", "another method"])
def test_a_copy_takes_few_steps_and_fresh_text_gets_almost_no_drafts(source):
    draw = random.Random(0)
    # As in a language, a few words are so common that short matches abound.
    weights = [1 / rank for rank in range(1, 2001)]
    passage, fresh = (draw.choices(range(2000), weights, k=400) for _ in range(2))
    drafting = Drafting(lambda text: passage if text else [], call_cost=0, cache_cost=0)
    prompt = Prompt("", tuple(passage) if source == "prompt" else (5,))
    request = GenerateRequest(prompt, Decoding(400), likely="passage" * (source == "likely"))

    def cost(output):
        ahead, drafter = drafting.drafters([request, replace(request, method=Method())])
        for token in passage if source == "another method" else ():
            ahead.follow(token)
        return steps_and_tokens(drafter, output)

    steps, read = cost(passage)
    assert steps < 50
    assert read < 410
    assert cost(fresh)[1] < 410
