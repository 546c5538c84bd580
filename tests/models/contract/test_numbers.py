"""Scores, batches, lengths, seeds and numerics."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

import pytest

from evalray.methods import DecodingRow
from evalray.models import Prompt, ScoreRequest
from evalray.models.sampling import NOT_A_NUMBER, Choice, Chooser, Pick
from tests import tiny
from tests.models.contract import reference, zoo


def ids_of(subject, seed, count):
    return subject.tokenizer.plain(tiny.prose(seed, count)).ids[:count]


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_scores_equal_teacher_forcing_alone_in_a_batch_and_again(load, family):
    subject = load(family)
    shapes = [(2, 1), (9, 1), (70, 69), (70, 68), (90, 40), (120, 100), (zoo.CONTEXT, 200)]
    # The texts share their openings, which a prefix cache may then supply.
    requests = [ScoreRequest(ids_of(subject, 0, length), start) for length, start in shapes]

    for some in (requests[4:5], requests, requests):
        for request, score in zip(some, subject.model.score(some), strict=True):
            reference.assert_score(subject.network, request, score)


def test_a_score_ends_with_the_token_that_takes_it_under_its_floor(load):
    subject = load("llama")
    requests = [ScoreRequest(ids_of(subject, seed, 24 + seed), 10) for seed in range(12)]
    expected = [reference.sampled_logprobs(subject.network, request) for request in requests]
    # Each floor lies between the sums before and after another token; the last is never reached.
    counts = [*range(1, 12), 25]
    floors = [sum(own[:n]) - own[n - 1] / 2 for own, n in zip(expected, counts, strict=True)]
    floors[-1] = -1e9
    floored = [replace(one, floor=floor) for one, floor in zip(requests, floors, strict=True)]
    for score, own, count in zip(subject.model.score(floored), expected, counts, strict=True):
        assert score.logprobs == pytest.approx(own[:count], abs=reference.TOLERANCE)
        assert len(score.ranks) == count


def test_scores_under_a_temperature_and_top_k(load):
    subject = load("llama")
    prompt = ids_of(subject, 1, 10)
    ids = (*prompt, *reference.greedy(subject.network, prompt, 4, ()), 7, 8)
    requests = [ScoreRequest(ids, 10, temperature, k) for temperature, k in ((0.5, 2), (1, 1))]
    for request, score in zip(requests, subject.model.score(requests), strict=True):
        expected = reference.sampled_logprobs(subject.network, request)
        assert expected[3] > expected[-1] == -math.inf
        assert score.logprobs == pytest.approx(expected, abs=reference.TOLERANCE)


def test_the_greedy_continuation_has_rank_one(load):
    subject = load("llama")
    request = subject.request(tiny.prose(2, 10))
    (result,) = subject.model.generate([request])
    ids = request.prompt.ids

    (score,) = subject.model.score([ScoreRequest(ids + result.token_ids, len(ids))])

    assert score.ranks == (1,) * len(result.token_ids) != ()


def test_no_probability_comes_from_zero_tokens(load):
    subject = load("gpt2")
    ids = ids_of(subject, 0, 6)

    *empty, last = subject.model.score([ScoreRequest(ids, start) for start in (0, 6, 7, 5)])

    assert all(score.error and not score.logprobs for score in empty)
    assert len(last.logprobs) == 1
    assert subject.model.score([]) == subject.model.generate([]) == []


def test_a_row_is_the_same_alone_and_among_others(load_anywhere):
    subject = load_anywhere("gpt2")
    requests = [subject.request(tiny.prose(k, 2 + 9 * (k % 7)), count=2 + k % 5) for k in range(20)]

    together = subject.model.generate(requests)

    assert [subject.model.generate([requests[k]])[0] for k in (0, 13, 19)] == [
        together[k] for k in (0, 13, 19)
    ]


def test_scores_and_new_rows_join_a_running_batch(load):
    subject = load("llama")
    long = [subject.request(tiny.prose(k, 9), count=40, ignore_end=True) for k in range(2)]
    late = [subject.request(tiny.prose(5, 60), count=3)]
    scoring = ScoreRequest(ids_of(subject, 6, 50), 10)
    running, shares = Event(), []

    def progress(share):
        shares.append(share)
        running.set()

    with ThreadPoolExecutor() as pool:
        first = pool.submit(subject.model.generate, long, progress)
        assert running.wait(60)
        second = pool.submit(subject.model.generate, late)
        (score,) = subject.model.score([scoring])

    reference.assert_score(subject.network, scoring, score)
    subject.assert_greedy(long + late, first.result() + second.result())
    assert sum(shares) == pytest.approx(len(long))


def test_a_row_that_is_too_long_fails_alone_and_uncut(load_anywhere):
    subject = load_anywhere("gpt2")
    fits, too_long = (subject.request(" the" * (zoo.CONTEXT - room), count=4) for room in (4, 3))

    whole, refused = subject.model.generate([fits, too_long])

    assert (whole.error, whole.finish_reason) == (None, "length")
    assert (refused.text, refused.finish_reason) == ("", "error")
    assert refused.error


def test_max_model_len_bounds_both_streams_and_scoring(load):
    subject = load("llama", max_model_len=40)
    request = subject.request("the ferry", count=4)
    long = Prompt("", ids_of(subject, 0, 37))

    results = subject.model.generate(
        [request, replace(request, prompt=long), replace(request, second_prompt=long)]
    )
    scores = subject.model.score([ScoreRequest(ids_of(subject, 0, size)) for size in (40, 41)])

    assert [one.error is None for one in results + scores] == [True, False, False, True, False]
    assert all("the model's 40" in one.error for one in results + scores if one.error)


def test_an_id_that_the_model_lacks_fails_its_row_alone(load):
    subject = load("llama")
    request = subject.request("the ferry", count=2)
    ids = (5, subject.tokenizer.size + 100, 6)

    bad, good = subject.model.generate([replace(request, prompt=Prompt("", ids)), request])

    assert bad.error
    assert subject.model.score([ScoreRequest(ids)])[0].error
    subject.assert_greedy([request], [good])


def test_the_checkpoints_decoding_defaults_change_nothing(load):
    usual, opinionated = load("llama"), load("opinionated")
    requests = [
        usual.request(tiny.prose(seed, 40), seed=seed, temperature=temperature)
        for seed in range(2)
        for temperature in (0.0, 1.0)
    ]

    assert opinionated.model.generate(requests) == usual.model.generate(requests)


def test_a_seed_repeats_its_sample_and_other_seeds_differ(load_anywhere):
    subject = load_anywhere("llama")
    requests = [subject.request("the old ferry", 8, seed=k, temperature=1.0) for k in range(4)]

    samples = subject.model.generate(requests)

    assert len({sample.text for sample in samples}) == 4
    assert subject.model.generate(requests[:1:-1]) == samples[:1:-1]


@pytest.mark.parametrize("cut", [{}, {"top_p": 0.6}, {"top_k": 4}], ids=str)
def test_a_sample_is_the_same_on_every_back_end(load, cut):
    subject = load("qwen")
    chooser = Chooser(subject.tokenizer.size, subject.tokenizer.end_ids)
    requests = [subject.request("the quay", 8, seed=k, temperature=0.8, **cut) for k in range(3)]

    for request, result in zip(requests, subject.model.generate(requests), strict=True):
        logits = reference.logits_after(subject.network, request.prompt.ids, result.token_ids)
        assert result.token_ids
        for step, token in enumerate(result.token_ids):
            row = DecodingRow(
                request.prompt.ids, request.seed, False, list(result.token_ids[:step])
            )
            choice = Choice(row, request.method, request.decoding, step)
            assert chooser.choose(logits, [choice]) == [[Pick(token)]]


def test_padding_ids_are_never_chosen(load):
    subject = load("qwen")
    size = subject.tokenizer.size
    requests = [subject.request(tiny.prose(k, 8), seed=k, temperature=k / 2) for k in range(4)]
    assert reference.logits_after(subject.network, requests[0].prompt.ids, []).argmax() >= size

    tokens = [token for result in subject.model.generate(requests) for token in result.token_ids]

    assert tokens
    assert max(tokens) < size


def test_nan_is_an_error_and_stays_in_its_row(load):
    subject = load("scripted")
    bad, good = subject.request(f"the{zoo.NAN_WORD} old", 3), subject.request("the old", 3)
    bad_second = replace(good, second_prompt=bad.prompt)

    *failed, healthy = subject.model.generate([bad, bad_second, good])
    *unscored, score = subject.model.score(
        [
            ScoreRequest(bad.prompt.ids),
            ScoreRequest(bad.prompt.ids, 2),
            ScoreRequest(good.prompt.ids),
        ]
    )

    assert all(NOT_A_NUMBER in one.error for one in failed + unscored)
    assert (healthy.text, score.error) == (" grey old grey", None)
    assert subject.model.generate([good] * 3) == [healthy] * 3
