import random
from dataclasses import replace
from itertools import count
from os.path import commonprefix

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from evalray.methods import parse_method
from evalray.models import Decoding, GenerateRequest, Prompt
from evalray.models.torch_backend.shared_prefixes import LEAST_SHARED, waves, widest_first
from tests import tiny
from tests.models.test_torch_backend import (
    CONFIGS,
    load,
    network_of,
    run_out_of_memory,
    stock_greedy,
)

# Heads of 16 take the CPU kernel, and heads of 8 the plans that a GPU uses.
BOTH_PLANS = pytest.mark.parametrize("head_dim", [8, 16])
BLOCKS = st.lists(st.sampled_from([(1,) * 9, (2,) * 20, (3,)]), min_size=1, max_size=6)
PROMPTS = st.lists(BLOCKS.map(lambda blocks: sum(blocks, ())), max_size=12, unique=True)


def questions_on_contexts(contexts, questions, new_tokens=4, length=70):
    """Shuffled prompts of one instruction, and the tokens in them that differ."""
    draw = random.Random(0)

    def text(first, size):
        return (first, *draw.choices(range(4, 300), k=size - 1))

    instruction = text(4, 37)
    passages = [text(10 + number, length + number) for number in range(contexts)]
    tails = [[text(50 + at, 1 + at % 7) for at in range(questions)] for _ in passages]
    prompts = [instruction + p + t for p, own in zip(passages, tails, strict=True) for t in own]
    draw.shuffle(prompts)
    distinct = sum(map(len, [instruction, *passages, *(tail for own in tails for tail in own)]))
    return [GenerateRequest(Prompt("", ids), Decoding(new_tokens)) for ids in prompts], distinct


def tokens_read(model, requests):
    seen = []
    embeddings = network_of(model).get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel()))
    model.generate(requests)
    return sum(seen)


@given(PROMPTS, PROMPTS)
def test_every_prompt_borrows_a_true_prefix_and_nearly_the_longest(prompts, running):
    read, planned = list(running), []
    for wave in waves(prompts, running):
        for loan in wave:
            assert loan.ids[: loan.length] == loan.lender[: loan.length]
            assert loan.length < len(loan.ids)
            assert not loan.length or loan.lender in read
            before = [*running, *planned]
            best = max((len(commonprefix([loan.ids[:-1], ids])) for ids in before), default=0)  # noqa: RUF071
            assert best < loan.length + LEAST_SHARED
            planned.append(loan.ids)
        read += [loan.ids for loan in wave]
    assert sorted(planned) == sorted(prompts)


def test_a_long_prompt_does_not_borrow_a_sliver():
    first, second = ((1,) * 20 + (token,) * 4000 for token in (2, 3))
    assert [[loan.length for loan in wave] for wave in waves([first, second], [])] == [[0, 0]]


def test_the_widest_go_first_and_take_their_kin_along():
    first, second = (1,) * 40, (2,) * 40
    prompts = [(*first, 5), (*second, 5, 5), (*first, 6, 6, 6), (3,) * 60]
    assert widest_first(prompts, list(map(len, prompts))) == [3, 2, 0, 1]


@BOTH_PLANS
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_sharing_leaves_the_output_as_the_stock_models(family, head_dim, tmp_path):
    folder = tiny.make_model(tmp_path, family, **CONFIGS.get(family, {}) | {"head_dim": head_dim})
    stock = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    requests, _ = questions_on_contexts(2, 6)
    requests.append(GenerateRequest(Prompt("", requests[0].prompt.ids[:50]), Decoding(9)))
    expected = [stock_greedy(stock, request) for request in requests]
    for batch_size in (4, 64):
        with load(folder, batch_size=batch_size) as model:
            assert [result.token_ids for result in model.generate(requests)] == expected


@BOTH_PLANS
def test_second_streams_and_a_lack_of_memory_leave_each_row_as_it_is_alone(head_dim, tmp_path):
    requests, _ = questions_on_contexts(2, 4)
    rcad, calls = parse_method("rcad:alpha=1"), count()
    requests[::2] = [
        replace(one, method=rcad, second_prompt=Prompt("", (*one.prompt.ids[:45], 7, 8)))
        for one in requests[::2]
    ]
    with load(tiny.make_model(tmp_path, head_dim=head_dim), batch_size=8) as model:
        alone = [model.generate([request])[0] for request in requests]
        assert not any(result.error for result in alone)
        assert model.generate(requests) == alone
        run_out_of_memory(model, lambda _: next(calls) == 1)
        assert model.generate(requests) == alone


def test_instruction_and_contexts_are_read_once(tiny_model):
    requests, distinct = questions_on_contexts(5, 8, new_tokens=1)
    with load(tiny_model) as model:
        assert tokens_read(model, requests) == distinct


def test_contexts_are_read_once_over_many_steps(tiny_model):
    requests, distinct = questions_on_contexts(20, 5, new_tokens=1, length=300)
    with load(tiny_model) as model:
        assert distinct <= tokens_read(model, requests) < 1.05 * distinct


@BOTH_PLANS
def test_a_lenders_own_overflow_does_not_spoil_its_borrowers(head_dim, tmp_path):
    opening = tuple(range(20, 41))
    tails = [(4, 4, 4, 4, 4, 4, 4, 4), (5,), (6, 7, 8, 9, 10, 11, 12)]
    requests = [GenerateRequest(Prompt("", opening + tail), Decoding(5)) for tail in tails]
    with load(tiny.make_model(tmp_path, head_dim=head_dim)) as model:
        expected = model.generate(requests[1:])
        network_of(model).get_input_embeddings().weight[4] = float("nan")
        spoilt, *others = model.generate(requests)
    assert spoilt.error
    assert others == expected
