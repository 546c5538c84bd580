import random
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from transformers import AutoModelForCausalLM

from evalray.errors import InputError
from evalray.methods import parse_method
from evalray.models import (
    Decoding,
    GenerateRequest,
    ModelSettings,
    Prompt,
    ScoreRequest,
    load_model,
)
from evalray.models.torch_backend import scoring
from evalray.models.torch_backend.batched import FAMILIES
from tests import tiny

WINDOWED = {"sliding_window": 8}
MIXED = {**WINDOWED, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "gemma": {"head_dim": 16},
    "gemma2": {**MIXED, "head_dim": 16, "attn_logit_softcapping": 2.0},
    "gemma3_text": {**MIXED, "head_dim": 32},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": WINDOWED,
    "mixtral": {"num_local_experts": 4},
    "olmo3": MIXED,
    "phi3": WINDOWED,
    "qwen2": {**MIXED, "use_sliding_window": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.3},
}


def random_requests(count, seed=0, **decoding):
    generator = random.Random(seed)
    return [
        GenerateRequest(
            Prompt("", tuple(generator.choices(range(4, 300), k=generator.randint(1, 90)))),
            Decoding(generator.randint(1, 14), **decoding),
            seed=index,
        )
        for index in range(count)
    ]


def stock_greedy(network, request):
    ids = torch.tensor([request.prompt.ids])
    output = network.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=request.decoding.max_new_tokens,
        do_sample=False,
    )
    return tuple(token for token in output[0, ids.shape[1] :].tolist() if token != 1)


def load(folder, **settings):
    return load_model(ModelSettings(model=folder, device="cpu", **settings))[0]


def network_of(model):
    return model._engine.runner.model


@pytest.mark.parametrize("family", [*sorted(FAMILIES), "opt", "bloom", "mamba"])
def test_greedy_output_and_scores_equal_the_stock_models(family, tmp_path, monkeypatch):
    folder = tiny.make_model(tmp_path, family, **CONFIGS.get(family, {}))
    stock = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    requests = random_requests(7)
    expected = [stock_greedy(stock, request) for request in requests]
    texts = [request.prompt.ids for request in requests if len(request.prompt.ids) > 3]
    # Small enough that the longer texts are scored in pieces.
    monkeypatch.setattr(scoring, "LOGIT_BUDGET", 40 * stock.config.vocab_size)

    with load(folder, batch_size=3) as model:
        assert model.facts["path"] == ("batched" if family in FAMILIES else "stepwise")
        assert [result.token_ids for result in model.generate(requests)] == expected
        assert model.generate(requests[:1])[0].token_ids == expected[0]
        scores = model.score([ScoreRequest(ids, start=3) for ids in texts])
        # A floor that is never reached has them read in rounds.
        scores += model.score([ScoreRequest(ids, start=3, floor=-1e9) for ids in texts])

    for ids, score in zip(texts * 2, scores, strict=True):
        logprobs = stock(torch.tensor([ids])).logits[0, 2:-1].log_softmax(1)
        wanted = logprobs.gather(1, torch.tensor(ids[3:])[:, None])[:, 0]
        assert score.logprobs == pytest.approx(wanted.tolist(), abs=1e-3)


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_many_short_texts_score_as_they_do_alone(family, tmp_path):
    draw = random.Random(0)
    texts = [tuple(draw.choices(range(4, 400), k=draw.randint(6, 40))) for _ in range(80)]
    requests = [ScoreRequest(ids, 4, floor=-draw.uniform(1, 150)) for ids in texts]
    with load(tiny.make_model(tmp_path, family, **CONFIGS.get(family, {}))) as model:
        for request, score in zip(requests, model.score(requests), strict=True):
            (alone,) = model.score([ScoreRequest(request.ids, 4)])
            end = request.stops_after(alone.logprobs)
            assert score.logprobs == pytest.approx(alone.logprobs[:end], abs=1e-3)


def test_a_small_budget_for_logits_limits_the_logits_and_not_the_tokens(tiny_model, monkeypatch):
    monkeypatch.setattr(scoring, "LOGIT_BUDGET", 20 * 512)
    texts = [tuple(range(first, first + 60)) for first in range(4, 20)]
    with load(tiny_model) as model:
        calls = []
        network_of(model).register_forward_hook(
            lambda _, __, out: calls.append(out.logits.shape[1])
        )
        last = model.score([ScoreRequest(ids, start=59) for ids in texts])
        assert calls == [16]
        whole = model.score([ScoreRequest(ids) for ids in texts])
        assert max(calls) <= scoring.LOGIT_BUDGET // network_of(model).config.vocab_size
    for one, other in zip(last, whole, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs[-1:], abs=1e-3)


def test_no_token_is_computed_twice_or_for_padding(tiny_model):
    methods = [parse_method(spec) for spec in ("none", "top-k:std=1", "top-k:std=2")]
    requests = [
        GenerateRequest(request.prompt, request.decoding, method=method)
        for request in random_requests(6, ignore_end=True)
        for method in methods
    ]
    with load(tiny_model, batch_size=7, drafting=False) as model:
        seen = []
        embeddings = network_of(model).get_input_embeddings()
        embeddings.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
        model.generate(requests)

    prompts = sum(len(ids) for ids in {request.prompt.ids for request in requests})
    assert sum(seen) == prompts + sum(request.decoding.max_new_tokens - 1 for request in requests)


def test_a_longer_prompt_joins_a_running_batch(tiny_model):
    short = [
        GenerateRequest(Prompt("", (5 + k, 9)), Decoding(60, ignore_end=True)) for k in range(3)
    ]
    long = [GenerateRequest(Prompt("", tuple(range(4, 290))), Decoding(5, ignore_end=True))]
    with load(tiny_model) as model:
        expected = model.generate(short), model.generate(long)
    with load(tiny_model) as model, ThreadPoolExecutor() as pool:
        running = Event()
        first = pool.submit(model.generate, short, lambda _: running.set())
        running.wait()
        second = model.generate(long)
        assert (first.result(), second) == expected


def run_out_of_memory(model, when):
    def hook(_, inputs):
        if when(inputs[0]):
            raise torch.OutOfMemoryError("CUDA out of memory")

    network_of(model).get_input_embeddings().register_forward_pre_hook(hook)


def test_running_out_of_memory_halves_the_batch_and_keeps_the_text(tiny_model):
    requests = random_requests(12, temperature=1.0)
    with load(tiny_model) as model:
        expected = model.generate(requests)
        runner = model._engine.runner
        calls = iter(range(10**6))
        # From the fourth call on, so that some rows are caught halfway.
        run_out_of_memory(model, lambda _: next(calls) > 2 and runner.budget.streams > 2)
        assert model.generate(requests) == expected
        assert runner.budget.streams == 2


def test_a_row_too_large_for_memory_fails_alone(tiny_model):
    requests = random_requests(4, ignore_end=True)
    huge = GenerateRequest(Prompt("", (2,) * 10), Decoding(3))
    with load(tiny_model) as model:
        expected = model.generate(requests)
        run_out_of_memory(model, lambda ids: (ids == 2).sum() > 5)
        *results, failed = model.generate([*requests, huge])
        assert model._engine.runner.budget.streams > 2
    assert results == expected
    assert "Out of GPU memory" in failed.error


def test_progress_adds_up_to_the_number_of_requests(tiny_model):
    shares = []
    too_long = GenerateRequest(Prompt("", (5,) * 2048), Decoding(1))
    with load(tiny_model) as model:
        model.generate([*random_requests(5), too_long], shares.append)
    assert sum(shares) == pytest.approx(6)
    assert min(shares) >= 0


def test_a_checkpoint_that_is_an_encoder_is_refused(tiny_encoder):
    with pytest.raises(InputError, match="Give a causal language model"):
        load(tiny_encoder)
