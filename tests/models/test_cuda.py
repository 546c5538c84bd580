"""What only a GPU shows. The contract tests in `contract/` run on it too."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.methods import parse_method
from evalray.models import Decoding, GenerateRequest, ScoreRequest
from tests import tiny
from tests.models.contract import zoo
from tests.models.contract.backends import Backend

pytestmark = pytest.mark.cuda


@pytest.fixture
def load(request, tmp_path):
    """A model of the zoo on the GPU, and its tokenizer."""

    def load(name="llama", backend="torch", **settings):
        on_gpu = Backend(backend, "cuda").prepare(request.config)
        getattr(zoo, name)(tmp_path)
        model, prompter = on_gpu.load(tmp_path, **settings)
        return model, prompter.tokenizer

    return load


def requests_for(tokenizer, count, **decoding):
    prompts = [tokenizer.plain(tiny.prose(seed, 5 + 9 * seed)) for seed in range(4)]
    decoding = Decoding(count, ignore_end=True, **decoding)
    return [GenerateRequest(prompt, decoding, seed) for seed, prompt in enumerate(prompts)]


def test_attention_in_half_precision_never_goes_to_cudnn(load):
    """torch prefers cuDNN from the H100 on, so only such a card can fail this."""
    torch.backends.cuda.enable_cudnn_sdp(True)
    model, tokenizer = load(dtype="float16")
    requests = requests_for(tokenizer, 4)
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with model:
        # A profiler sees the thread that starts it.
        model._call(profile.start)
        model.generate(requests)
        model.score([ScoreRequest(request.prompt.ids) for request in requests])
        model._call(profile.stop)

    kernels = {event.name for event in profile.events() if "scaled_dot_product" in event.name}
    assert kernels
    assert not [name for name in kernels if "cudnn" in name]


def test_another_models_weights_take_nothing_from_the_cache(load):
    def cache_tokens():
        with load(gpu_mem=0.1)[0] as model:
            return model._engine.runner.budget.cache_tokens

    alone = cache_tokens()
    judge = torch.empty(torch.cuda.mem_get_info()[1] // 5, dtype=torch.uint8, device="cuda")
    beside = cache_tokens()
    del judge
    torch.cuda.empty_cache()

    assert beside == pytest.approx(alone, rel=0.01)


def test_vllm_starts_with_the_batch_limits_that_it_gives_this_card(load):
    with load(backend="vllm")[0] as model:
        limits = model._engine.vllm.vllm_config.scheduler_config
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    tokens, rows = (by_use[UsageContext.LLM_CLASS] for by_use in EngineArgs.get_batch_defaults(1))
    assert (limits.max_num_batched_tokens, limits.max_num_seqs) == (tokens, rows)


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_drafting_changes_no_token_in_float32(load, family):
    def generate(drafting):
        model, tokenizer = load(family, drafting=drafting)
        with model:
            rows = [*requests_for(tokenizer, 60), *requests_for(tokenizer, 60, temperature=0.3)]
            copied = [Document(str(k), one.text) for k, one in enumerate(model.generate(rows))]
            requests = [replace(row, method=parse_method("rcad:alpha=0.1")) for row in rows]
            requests = [replace(row, second_prompt=rows[0].prompt) for row in requests]
            for spec in ("none", "top-k:std=0.1", "memfree:n=6,unit=char"):
                method = parse_method(spec)
                method.prepare(ProtectedText([], lambda: copied, tokenizer))
                requests += [replace(row, method=method) for row in rows]
            runner = model._engine.runner
            runner.advance = Mock(wraps=runner.advance)
            results = model.generate(requests)
        assert not any(result.error for result in results)
        longest = max(len(fed) for call in runner.advance.call_args_list for fed in call.args[1])
        assert (longest > 1) == drafting
        return [result.token_ids for result in results]

    assert generate(drafting=True) == generate(drafting=False)
