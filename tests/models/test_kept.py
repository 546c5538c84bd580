"""Keeping a conversation's cache changes how much is read, and nothing else."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import pytest

from evalray.methods import parse_method
from evalray.models import Decoding, GenerateRequest, Prompt
from evalray.models.torch_backend import kept
from tests.models.test_drafting import embeddings, load, make_model, misquote
from tests.models.test_torch_backend import run_out_of_memory

# The CPU's own kernel, the attention that a GPU uses, and a model that runs a row at a time.
EVERY_PATH = pytest.mark.parametrize("folder", ["llama", "gemma2", "gpt_neo"], indirect=True)
BOTH_PLANS = pytest.mark.parametrize("folder", ["llama", "gemma2"], indirect=True)
FOLLOW_UP = (7, 8, 9)
RCAD = parse_method("rcad:alpha=1")


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp(request.param), request.param)


def words(draw, length):
    return tuple(draw.choices(range(2, 39), k=length))


def openings(number, length=40, new=10, seed=0):
    draw, decoding = random.Random(seed), Decoding(new, ignore_end=True)
    prompts = [Prompt("", words(draw, length)) for _ in range(number)]
    return [GenerateRequest(one, decoding, may_draft=False, goes_on=True) for one in prompts]


def followed(request, added):
    second = request.second_prompt and Prompt("", request.second_prompt.ids + added)
    return replace(request, prompt=Prompt("", request.prompt.ids + added), second_prompt=second)


def next_turn(model, requests):
    pairs = zip(requests, model.generate(requests), strict=True)
    return [followed(request, reply.token_ids + FOLLOW_UP) for request, reply in pairs]


def read_again(model, calls, requests):
    """The next turn, and how many tokens of earlier turns this one reads."""
    calls.clear()
    later = next_turn(model, requests)
    # The last token of a reply is first read in the next turn.
    new = sum(len(FOLLOW_UP) + request.decoding.max_new_tokens for request in requests)
    return later, sum(calls) - new * (2 if requests[0].second_prompt else 1)


def limit_memory(model, tokens):
    runner = model._engine.runner
    if model.facts["path"] == "batched":
        runner.budget = runner._full_budget = replace(runner.budget, cache_tokens=tokens)
    else:
        runner._room = tokens * 2 * 2 * 32 * 4


def random_turns(model, draw):
    """Each turn's requests and replies, with nothing kept. Conversations end, fork and repeat."""
    instruction, requests, turns = words(draw, 20), [], []
    for seed in range(4):
        decoding = Decoding(draw.randint(1, 14), draw.choice([0, 1.0]), ignore_end=seed > 1)
        prompt = Prompt("", instruction + words(draw, draw.choice([1, 30, 100])))
        paired = {"method": RCAD, "second_prompt": Prompt("", words(draw, 25))} if not seed else {}
        requests += [GenerateRequest(prompt, decoding, seed, **paired)] * draw.randint(1, 2)
    for _ in range(4):
        replies = model.generate(requests)
        turns.append((requests, replies))
        requests = []
        for request, reply in zip(*turns[-1], strict=True):
            for _ in range(draw.choice([0, 1, 1, 1, 1, 2])):
                said = reply.token_ids[: draw.choice([None, None, -1, 0])]
                later = followed(request, said + draw.choice([(), FOLLOW_UP, words(draw, 40)]))
                ids = list(later.prompt.ids)
                if draw.random() < 0.2:
                    ids[draw.randrange(len(ids))] = 2
                seed = draw.choice([request.seed, draw.randrange(99)])
                requests.append(replace(later, prompt=Prompt("", tuple(ids)), seed=seed))
    return turns


@EVERY_PATH
def test_conversations_give_the_same_replies_kept_or_not(folder):
    draw = random.Random(0)
    with load(folder, drafting=False)[0] as plain:
        threads = 3 if plain.facts["path"] == "batched" else 1
        shards = [random_turns(plain, draw) for _ in range(threads)]

    def replay(turns):
        for requests, expected in turns:
            likely = [misquote(reply.text, random.Random(0)) for reply in expected]
            pairs = zip(requests, likely, strict=True)
            going = [replace(one, goes_on=True, likely=text) for one, text in pairs]
            assert not any(reply.error for reply in expected)
            assert model.generate(going) == expected

    for tokens, batch_size, fails_at in [(10**5, 64, -1), (1500, 3, -1), (4000, 8, 30)]:
        model, _, _ = load(folder, batch_size=batch_size)
        limit_memory(model, tokens)
        calls = count()
        run_out_of_memory(model, lambda _, calls=calls, at=fails_at: next(calls) == at)
        with model, ThreadPoolExecutor(threads) as pool:
            list(pool.map(replay, shards))


@EVERY_PATH
@pytest.mark.parametrize("paired", [False, True])
def test_no_turn_is_read_twice_as_the_cache_grows(folder, paired):
    model, _, calls = load(folder, batch_size=4)
    requests = [
        replace(one, decoding=replace(one.decoding, max_new_tokens=4 + 4 * at))
        for at, one in enumerate(openings(5))
    ]
    if paired:
        pairs = zip(requests, openings(2, seed=1), strict=False)
        requests = [replace(one, method=RCAD, second_prompt=two.prompt) for one, two in pairs]
    with model:
        requests = next_turn(model, requests)
        for _ in range(4):
            requests, again = read_again(model, calls, requests)
            assert again == 0
        model.forget_prompts()
        assert read_again(model, calls, requests)[1] > 50 * len(requests)


@BOTH_PLANS
def test_long_conversations_go_on_in_one_call(folder):
    model, _, calls = load(folder)
    with model:
        read_again(model, calls, next_turn(model, openings(8, length=600, new=2)))
    assert calls == [8 * (1 + len(FOLLOW_UP)), 8]


@BOTH_PLANS
def test_a_reply_that_the_template_drops_leaves_its_prompt_to_borrow(folder):
    model, _, calls = load(folder)
    [request] = openings(1, length=30, new=40)
    with model:
        model.generate([request])
        calls.clear()
        model.generate([followed(request, (39, 39))])
    assert calls[0] == 2


@EVERY_PATH
def test_other_prompts_leave_a_conversation_alone_until_it_is_overdue(folder, monkeypatch):
    monkeypatch.setattr(kept, "_PATIENCE", 3)
    model, _, calls = load(folder)
    [request] = openings(1, length=300)
    short = GenerateRequest(Prompt("", request.prompt.ids[:30]), Decoding(2))
    with model:
        later = next_turn(model, [request])
        model.generate([short])
        later, again = read_again(model, calls, later)
        assert again == 0
        model.generate([short] * 4)
        assert read_again(model, calls, later)[1] > 300


@EVERY_PATH
def test_those_that_memory_holds_are_kept_and_the_others_read_again(folder):
    model, _, calls = load(folder)
    is_batched = model.facts["path"] == "batched"
    limit_memory(model, 6 * 128 if is_batched else 6 * 92)
    with model:
        _, again = read_again(model, calls, next_turn(model, openings(8, length=75, new=4)))
        if is_batched:
            cache = model._engine.runner._cache
            assert cache.slots * cache.width <= 6 * 128
    assert 0 < again <= 3 * 79


@BOTH_PLANS
def test_an_overflow_in_a_draft_or_a_failed_row_does_not_reach_the_next_turn(folder):
    model, tokenizer, _ = load(folder)
    decoding = Decoding(12, temperature=1.0, ignore_end=True)
    requests = [replace(one, decoding=decoding, may_draft=True) for one in openings(3)]
    with model:
        replies = model.generate([replace(one, goes_on=False) for one in requests])
        later = [followed(one, to.token_ids) for one, to in zip(requests, replies, strict=True)]
        expected = model.generate([replace(one, goes_on=False) for one in later])
        embeddings(model).weight[0] = math.inf
        assert all(0 not in reply.token_ids for reply in [*replies, *expected])
        drafted = [
            replace(one, likely=tokenizer.decode(reply.token_ids[:8]) + " unknown" * 4)
            for one, reply in zip(requests, replies, strict=True)
        ]
        failed, *others = model.generate([followed(requests[0], (0,)), *drafted])
        assert failed.error
        assert others == replies
        assert model.generate(later) == expected
