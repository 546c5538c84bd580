"""Plain transformers, one row at a time and without a cache: what every back end must equal."""

import math
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

TOLERANCE = 1e-3


@cache
def network(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


@torch.no_grad()
def logits_after(model, prompt, generated):
    """Row i predicts `generated[i]`; the last row predicts what would follow."""
    return model(torch.tensor([[*prompt, *generated]])).logits[0, len(prompt) - 1 :].float()


def greedy(model, prompt, count, end_ids):
    generated = []
    while len(generated) < count:
        token = int(logits_after(model, prompt, generated)[-1].argmax())
        if token in end_ids:
            break
        generated.append(token)
    return generated


def assert_greedy(model, tokenizer, request, result, change=None, alpha=None):
    """Each token is the best, near-ties forgiven, after `change(scores, request, before)`."""
    assert result.error is None
    tokens = list(result.token_ids)
    logits = logits_after(model, request.prompt.ids, tokens)
    if request.second_prompt:
        second = logits_after(model, request.second_prompt.ids, tokens)
        logits = logits + alpha * (logits - second)
    allowed = [[token] for token in tokens]
    if result.finish_reason == "stop":
        allowed.append(list(tokenizer.end_ids))
    else:
        assert len(tokens) == request.decoding.max_new_tokens
    for step, candidates in enumerate(allowed):
        scores = logits[step, : tokenizer.size].clone()
        if request.decoding.ignore_end:
            scores[list(tokenizer.end_ids)] = -math.inf
        if change:
            change(scores, request, tokens[:step])
        assert scores[candidates].max() >= scores.max() - TOLERANCE, f"token {step}"


def assert_raw_logprobs(model, request, result):
    logprobs = logits_after(model, request.prompt.ids, result.token_ids).log_softmax(1)
    wanted = [float(logprobs[step, token]) for step, token in enumerate(result.token_ids)]
    assert result.logprobs == pytest.approx(wanted, abs=TOLERANCE)
    assert len(result.top_logprobs) == len(wanted)
    for row, top in zip(logprobs, result.top_logprobs, strict=False):
        best = row.topk(request.decoding.logprobs).values.tolist()
        assert sorted(top.values(), reverse=True) == pytest.approx(best, abs=TOLERANCE)
        assert top == pytest.approx({token: float(row[token]) for token in top}, abs=TOLERANCE)


def sampled_logprobs(model, request):
    """Of every target, under the request's temperature and top k."""
    prompt, targets = request.ids[: request.start], request.ids[request.start :]
    logits = logits_after(model, prompt, targets[:-1]) / request.temperature
    if request.top_k:
        logits[logits < logits.topk(request.top_k).values[:, -1:]] = -math.inf
    return logits.log_softmax(1)[range(len(targets)), targets].tolist()


def assert_score(model, request, score):
    assert score.error is None
    prompt, targets = request.ids[: request.start], request.ids[request.start :]
    logprobs = logits_after(model, prompt, targets[:-1]).log_softmax(1)
    wanted = logprobs.gather(1, torch.tensor(targets)[:, None])
    assert score.logprobs == pytest.approx(wanted[:, 0].tolist(), abs=TOLERANCE)
    best = (logprobs > wanted + TOLERANCE).sum(1) + 1
    worst = (logprobs >= wanted - TOLERANCE).sum(1)
    assert all(
        low <= rank <= high for low, rank, high in zip(best, score.ranks, worst, strict=True)
    )
