"""Whole steps of the chooser, against decoding one row and one token at a time."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.hashing import derive_seed, keyed_uniform
from evalray.methods import DecodingRow, Method, parse_method
from evalray.methods.device import uniform
from evalray.methods.memfree import MemFree
from evalray.models import Decoding, drawing, sampling
from evalray.models.sampling import NOT_A_NUMBER, Choice, Chooser, Pick
from evalray.models.tokenizer import load_tokenizer
from tests import tiny
from tests.pretend_gpu import OnGpu, PretendGpu

TEXT = tiny.prose(0, 60)
SPECS = ["none", "top-k:k=9", "rcad", "memfree:n=2", "memfree:n=7,unit=char"]
SPECS += ["memfree:n=3,unit=token"]
DECODINGS = [
    Decoding(40),
    Decoding(9, ignore_end=True, logprobs=3),
    Decoding(40, 0.9, logprobs=0),
    Decoding(40, 1.5, top_p=0.9),
    Decoding(40, 0.7, top_p=0.8, top_k=30, stop=("er",)),
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(tiny.make_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def protected(tokenizer):
    return ProtectedText([], lambda: [Document("0", TEXT)], tokenizer)


@pytest.fixture(scope="module")
def methods(protected):
    methods = [*map(parse_method, SPECS)]
    for method in methods:
        method.prepare(protected)
    return methods


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """So that a tiny vocabulary has flat rows, and a CPU cuts its groups."""
    monkeypatch.setattr(drawing, "_USUAL_NUCLEUS", 16)
    monkeypatch.setattr(sampling, "_CPU_BLOCK", 2**12)


def plain_draw(scores, decoding, seed, step):
    def race(weights, purpose):
        times = -np.log(keyed_uniform([seed], [step], np.arange(len(weights))[None], purpose))
        return int((weights / times[0]).argmax())

    if not decoding.temperature:
        return int(scores.argmax())
    weights = np.exp((scores - scores.max()) / decoding.temperature)
    weights[weights < np.sort(weights)[-decoding.top_k]] = 0
    ranked = np.sort(weights)[::-1]
    weights[weights < ranked[ranked.cumsum() - ranked < decoding.top_p * ranked.sum()][-1]] = 0
    blocks = np.pad(weights, (0, -len(weights) % 256)).reshape(-1, 256)
    block = race(blocks.sum(1), "block")
    return 256 * block + race(blocks[block], "token")


def plain_picks(logits, choice, tokenizer):
    """The tokens at all the choice's positions, each chosen after those before it."""
    method, decoding = choice.method, choice.decoding
    row = replace(choice.row, generated=[*choice.row.generated], memo={})
    for offset in range(len(choice.draft) + 1):
        scores = logits[choice.at + offset, None, : tokenizer.size].clone()
        if choice.second_at is not None:
            scores = method.mix(scores, logits[choice.second_at + offset, None, : tokenizer.size])
        if decoding.ignore_end:
            scores[0, [*tokenizer.end_ids]] = -math.inf
        scores, step = method.adjust(scores, [row])[0].double().numpy(), len(row.generated)
        token = plain_draw(scores, decoding, row.seed, step)
        while not method.allows(row, token):
            scores[token] = -math.inf
            token = plain_draw(scores, decoding, derive_seed(row.seed, token), step)
        yield token
        row.generated.append(token)
        if token in tokenizer.end_ids or len(row.generated) >= decoding.max_new_tokens:
            return


def make_step(tokenizer, methods, decodings, rows, longest_draft, seed):
    """Rows that would copy the text in several spellings, or end, or that have no preference."""
    generator, [ids] = random.Random(seed), tokenizer.encode_texts([TEXT])
    shape = (rows, 2, longest_draft + 1, tokenizer.size + 5)
    logits, choices = torch.randn(shape, generator=torch.Generator().manual_seed(seed)), []
    for index in range(rows):
        start, length = generator.randrange(30), generator.randint(0, 8)
        for offset in range(longest_draft + 1):
            wanted = ids[start + length + offset]
            stem = tokenizer.encode_texts([tokenizer.decode([wanted]).strip()])[0][:1]
            liked = [wanted, *stem, *generator.sample(ids, 6), 1]
            bonus = torch.linspace(9, 5, len(liked)) * (generator.random() < 0.8)
            logits.numpy()[index, 0, offset, liked] += bonus.numpy()
        method, decoding = generator.choice(methods), generator.choice(decodings)
        generated = ids[start : start + length]
        row = DecodingRow((9,), seed + index, not decoding.temperature, generated, decoding.stop)
        row.lead_in = "the old" * (generator.random() < 0.1)
        at = 2 * index * shape[2]
        second_at = at + shape[2] if method.needs_protected_text else None
        draft = [0] * generator.randint(0, longest_draft)
        choices.append(Choice(row, method, decoding, at, second_at, draft))
    return logits.flatten(0, 2), choices


def with_good_drafts(logits, choices, tokenizer):
    """Gives each choice a draft that is right up to some point, and returns what it should get."""
    generator, expected = random.Random(0), []
    for choice in choices:
        tokens = [*plain_picks(logits, choice, tokenizer)]
        choice.draft = (tokens + choice.draft)[: len(choice.draft)]
        if choice.draft and generator.random() < 0.5:
            wrong = generator.randrange(len(choice.draft))
            choice.draft[wrong] ^= 1
            del tokens[wrong + 1 :]
            logits[choice.at + wrong + 1] = math.nan
        expected.append(tokens)
    return expected


def choose_on_gpu(tokenizer, logits, choices):
    with PretendGpu() as gpu:
        chooser = Chooser(tokenizer.size, tokenizer.end_ids)
        return chooser.choose(logits.as_subclass(OnGpu), choices), gpu.waits


def tokens_of(results):
    return [[getattr(pick, "token", pick) for pick in picks] for picks in results]


def test_a_mixed_step_gives_the_tokens_of_one_at_a_time_with_five_waits(tokenizer, methods):
    logits, choices = make_step(tokenizer, methods, DECODINGS, 256, 4, seed=0)
    expected = with_good_drafts(logits, choices, tokenizer)
    before = logits.clone(), [[*choice.row.generated] for choice in choices]

    on_gpu, waits = choose_on_gpu(tokenizer, logits, choices)
    on_cpu = Chooser(tokenizer.size, tokenizer.end_ids).choose(logits, choices)

    assert tokens_of(on_cpu) == expected
    assert on_gpu == on_cpu
    assert waits == 5
    assert {*map(len, expected)} == {1, 2, 3, 4, 5}
    torch.testing.assert_close(logits, before[0], rtol=0, atol=0, equal_nan=True)
    assert [choice.row.generated for choice in choices] == before[1]
    for choice, picks in zip(choices, on_cpu, strict=True):
        for own, (token, logprob, top, _) in zip(logits[choice.at :], picks, strict=False):
            if (count := choice.decoding.logprobs) is None:
                assert (logprob, top) == (None, None)
                continue
            logprobs = own.log_softmax(0)
            assert logprob == pytest.approx(logprobs[token].item())
            likeliest = own.topk(count).indices.tolist()
            assert top == pytest.approx({k: logprobs[k].item() for k in likeliest})


def test_a_token_is_changed_where_the_same_luck_gives_another_without_the_method(
    tokenizer, protected, methods
):
    class Own(MemFree):
        pass

    own = Own(n=3, unit="token")
    own.prepare(protected)
    logits, choices = make_step(tokenizer, [*methods, own], DECODINGS, 256, 3, seed=4)
    with_good_drafts(logits, choices, tokenizer)

    results = Chooser(tokenizer.size, tokenizer.end_ids).choose(logits, choices)

    seen = set()
    for choice, picks in zip(choices, results, strict=True):
        plain = plain_picks(logits, replace(choice, method=Method(), second_at=None), tokenizer)
        is_steered = choice.method in methods[1:3]
        for pick, token in zip(picks, plain, strict=False):
            assert pick.is_changed == (is_steered or pick.token != token)
            seen.add((id(choice.method), choice.row.greedy, pick.is_changed))
    # Each kind of MemFree has acted and has not, both with and without sampling.
    assert len(seen) == 3 * 2 + 4 * 4


@pytest.mark.parametrize("number", range(len(SPECS)), ids=SPECS)
def test_the_waits_do_not_grow_with_the_rows_that_copy(tokenizer, methods, number):
    logits, choices = make_step(tokenizer, [methods[number]], DECODINGS[:1], 256, 0, seed=1)

    _, greedy = choose_on_gpu(tokenizer, logits, choices)
    _, sampled = choose_on_gpu(
        tokenizer, logits, [replace(choice, decoding=DECODINGS[3]) for choice in choices]
    )

    assert greedy <= (5 if "memfree" in SPECS[number] else 1)
    assert sampled <= (5 if "memfree" in SPECS[number] else 2)


@pytest.mark.parametrize("decoding", DECODINGS[::3])
def test_rows_that_are_refused_many_times_running_finish_on_the_host(
    tokenizer, protected, decoding
):
    method = parse_method("memfree:n=2,unit=char")
    method.prepare(protected)
    logits, choices = make_step(tokenizer, [method], [decoding], 6, 2, seed=2)
    expected = with_good_drafts(logits, choices, tokenizer)

    results, waits = choose_on_gpu(tokenizer, logits, choices)

    assert (tokens_of(results), waits) == (expected, 5)


@pytest.mark.parametrize("decoding", DECODINGS[::3])
def test_logits_that_are_no_numbers_end_a_list_only_where_they_are_reached(methods, decoding):
    for method in methods[:3]:
        logits = 99 * torch.eye(20)[[5, 6, 7, 5, 6, 7]]
        logits[[1, 5], 2] = math.nan
        row = DecodingRow((), 0, True)
        choices = [Choice(row, method, decoding, at, None, [5, 9]) for at in (0, 3)]

        [first, error], others = Chooser(20, [1]).choose(logits, choices)

        assert tokens_of([[first], others]) == [[5], [5, 6]]
        assert NOT_A_NUMBER in error


def test_a_users_method_sees_only_what_it_would_without_a_draft(tokenizer, protected):
    class Watching(MemFree):
        def adjust(self, logits, rows):
            for row in rows:
                row.memo.setdefault("seen", []).append([*row.generated])
            return super().adjust(logits, rows)

    method = Watching(n=2)
    method.prepare(protected)
    logits, choices = make_step(tokenizer, [method], DECODINGS, 30, 3, seed=3)
    expected = with_good_drafts(logits, choices, tokenizer)

    results, _ = choose_on_gpu(tokenizer, logits, choices)

    for choice, tokens, wanted in zip(choices, tokens_of(results), expected, strict=True):
        assert tokens == (wanted[:1] if choice.decoding.stop else wanted)
        states = [choice.row.generated + tokens[:count] for count in range(len(tokens))]
        assert choice.row.memo["seen"] == states


def test_a_users_method_fails_at_its_position_and_is_shown_no_nan():
    class Fragile(Method):
        def adjust(self, logits, rows):
            assert logits.isfinite().all()
            return logits / min(2 - len(row.generated) for row in rows) ** -1

    logits = torch.eye(9)[[5, 6, 7, 5, 6]]
    logits[4] = math.nan
    row, method = DecodingRow((), 0, True), Fragile()
    choices = [Choice(row, method, Decoding(9), at, None, [5, 6][: 2 - at // 3]) for at in (0, 3)]

    [*first, raised], [second, broken] = Chooser(9, [1]).choose(logits, choices)

    assert (first, second) == ([Pick(5), Pick(6)], Pick(5))
    assert "ZeroDivisionError" in raised
    assert NOT_A_NUMBER in broken


def test_the_random_numbers_are_splitmix64_on_every_device():
    def scramble(value):
        value = (value + 0x9E3779B97F4A7C15) % 2**64
        value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
        return value ^ value >> 31

    seeds, steps, keys = [0, 7, 2**64 - 1], [3, 0, 500], torch.tensor([[0, 1, 262143]])
    salt = derive_seed("token")
    states = [scramble(scramble(a ^ salt) ^ b) for a, b in zip(seeds, steps, strict=True)]
    bits = [[scramble(state ^ scramble(key)) for key in keys[0].tolist()] for state in states]
    expected = [[((one >> 12) + 0.5) / 2**52 for one in own] for own in bits]

    assert keyed_uniform(seeds, steps, keys.numpy(), "token").tolist() == expected
    assert uniform(seeds, steps, keys, "block", "token")[1].tolist() == expected
    with PretendGpu():
        assert uniform(seeds, steps, keys.as_subclass(OnGpu), "token").tolist() == [expected]


def test_the_pretend_gpu_counts_each_way_to_wait():
    with PretendGpu() as gpu:
        values = torch.arange(4.0).as_subclass(OnGpu) + 1
        values.tolist(), bool(values.any()), values.cpu(), values[[1]], values[values > 2]
        torch.tensor([1], device=values.device), torch.ones(1).to(values.device, non_blocking=True)
    assert gpu.waits == 7
