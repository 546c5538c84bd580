"""vLLM's CPU worker, with plain torch in place of the kernels that the official wheel lacks.

The scheduler, prefix cache, model code, model runner and processor loading stay vLLM's own.
"""

import math
from collections import defaultdict

import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.sample import logprob, sampler


class Worker(CPUWorker):
    pass


def do_nothing(*_, **__):
    return None


def never_called(*_, **__):
    raise NotImplementedError("vLLM looks this kernel up, but should use its torch version")


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    """Caches are [block, head, offset, dimension]; a negative slot is padding."""
    real = (slot_mapping >= 0).nonzero()[:, 0]
    slots, size = slot_mapping[real], key_cache.shape[2]
    key_cache[slots // size, :, slots % size] = key[real]
    value_cache[slots // size, :, slots % size] = value[real]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **options):
    assert options["alibi_slopes"] is None
    assert options["s_aux"] is None
    window, cap = options["sliding_window"], options["softcap"]
    starts, group = query_start_loc.tolist(), query.shape[1] // key_cache.shape[1]
    for index, length in enumerate(seq_lens.tolist()):
        first, last = starts[index : index + 2]
        # Blocks that have left the window are freed, and may hold anything.
        oldest = max(0, length - (last - first) - window + 1) if window > 0 else 0
        blocks = options["block_table"][index, : math.ceil(length / key_cache.shape[2])].long()
        keys, values = (
            cache[blocks]
            .transpose(0, 1)
            .flatten(1, 2)[:, oldest:length]
            .repeat_interleave(group, 0)
            for cache in (key_cache, value_cache)
        )
        scores = query[first:last].transpose(0, 1) @ keys.mT * options["scale"]
        if cap:
            scores = cap * (scores / cap).tanh()
        behind = torch.arange(length - (last - first), length)[:, None] - torch.arange(
            oldest, length
        )
        hidden = (behind < 0) | (behind >= (window if window > 0 else length))
        output[first:last] = (scores.masked_fill(hidden, -math.inf).softmax(-1) @ values).transpose(
            0, 1
        )


def take_the_best(logits, idx_mapping, temperature, *_, **__):
    assert not temperature[idx_mapping].any(), "evalray never lets vLLM draw a token"
    return logits.argmax(-1)


def token_logprobs(logits, token_ids):
    return logits.float().log_softmax(-1).gather(1, token_ids.long())


def count_ranks(ranks, logits, _stride, token_ids, *_, **__):
    ranks.copy_((logits >= logits.gather(1, token_ids.long()[:, None])).sum(1))


def load_with_any_mask(builder, pointers, mask, *rest, load=InterpreterBuilder.create_masked_load):
    """In the kernel that drafts, Triton's interpreter makes a mask of integers and rejects it."""
    return load(builder, pointers, TensorHandle(mask.data.astype(bool), mask.dtype), *rest)


InterpreterBuilder.create_masked_load = load_with_any_mask
torch.ops._C.init_cpu_memory_env = do_nothing
for kernel in ("gelu_new", "gelu_and_mul", "gelu_tanh_and_mul"):
    setattr(torch.ops._C, kernel, never_called)
_cpu_ops.cpu_attn_get_scheduler_metadata = do_nothing
_cpu_ops.cpu_attn_reshape_and_cache = write_cache
_cpu_ops.cpu_attention_with_kv_cache = attend
# These exist as Triton kernels, which are too slow when interpreted.
sampler.gumbel_sample = take_the_best
logprob.compute_token_logprobs = token_logprobs
# A kernel is called as kernel[grid](...).
logprob._ranks_kernel = defaultdict(lambda: count_ranks)
