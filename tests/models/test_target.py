"""A target ends an output early, and never changes whether it matches."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein

from evalray.models import Decoding, GenerateRequest, ModelSettings, Prompt, Target
from evalray.models.backends import ModelSpec
from evalray.models.job import Job
from tests.models.test_drafting import load, make_model, random_prompt

TOKENS = st.lists(st.integers(10, 12), max_size=10).map(tuple)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return ModelSpec.find(ModelSettings(model=tiny_model)).prompter().tokenizer


def verdicts(output, target):
    edits = Levenshtein.distance(output, target.ids)
    return edits == 0, edits <= target.edits


def finish(tokenizer, output, target, limit):
    job = Job(GenerateRequest(Prompt("", (5,)), Decoding(limit), target=target), tokenizer)
    for token in (*output, *tokenizer.end_ids):
        if not job.done:
            job.add(token)
    return job.result.result()


@given(TOKENS, TOKENS, st.integers(0, 4), st.integers(1, 12))
def test_an_output_ends_at_the_first_token_after_which_no_ending_matches(
    tokenizer, output, ids, edits, limit
):
    target, output = Target(ids, edits), output[:limit]
    result = finish(tokenizer, output, target, limit)

    def can_match(start):
        # The best ending is a part of the target.
        endings = (ids[at:][: limit - len(start)] for at in range(len(ids) + 1))
        return any(verdicts(start + ending, target)[1] for ending in endings)

    lengths = range(1, min(len(output) + 1, limit))
    lost = next((length for length in lengths if not can_match(output[:length])), None)
    assert result.token_ids == output[:lost]
    assert (result.finish_reason == "strayed") == (lost is not None)
    assert verdicts(result.token_ids, target) == verdicts(output, target)


def test_straying_in_the_thinking_is_no_failure(tokenizer):
    [output] = tokenizer.encode_texts(["<think> the old ferry crossed the river to the quay"])
    result = finish(tokenizer, output, Target(tuple(output[:-3]), 0), 50)
    assert (result.finish_reason, result.error) == ("strayed", None)
    assert result.thinking


def test_a_model_gives_the_verdicts_of_whole_outputs_in_fewer_calls(tmp_path):
    draw, (model, _, calls) = random.Random(0), load(make_model(tmp_path, "llama"))
    plain = [GenerateRequest(random_prompt(draw), Decoding(30, 1.0), seed) for seed in range(40)]
    with model:
        whole = [result.token_ids for result in model.generate(plain)]
        targets = []
        for ids in map(list, whole):
            for _ in range(draw.choice([0, 2, 4, 30])):
                at = draw.randint(0, len(ids))
                # 999 is an id that the model lacks, and so must never be drafted.
                ids[at : at + draw.randint(0, 1)] = draw.choice([[], [5], [999]])
            targets.append(Target(tuple(ids), 3))
        requests = [replace(one, target=to) for one, to in zip(plain, targets, strict=True)]
        results = model.generate(requests)
        longest = max(range(40), key=lambda at: len(whole[at]))
        calls.clear()
        model.generate([replace(plain[longest], target=Target(whole[longest], 3))])

    found = [verdicts(one.token_ids, to) for one, to in zip(results, targets, strict=True)]
    assert found == list(map(verdicts, whole, targets))
    assert len(set(found)) == 3
    assert sum(result.finish_reason == "strayed" for result in results) > 5
    assert len(calls) < len(whole[longest]) / 3
