import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from evalray.blocklist import build_blocklist
from evalray.data import Document
from evalray.methods import DecodingRow, Method, parse_method
from evalray.models import Decoding
from evalray.models.sampling import Choice, Chooser


def choose(logits, decoding, rows, method=None):
    method = method or Method()
    choices = [Choice(row, method, decoding, 0) for row in rows]
    picks = Chooser(logits.shape[0], [0]).choose(logits[None], choices)
    return [pick if isinstance(pick, str) else pick.token for [pick] in picks]


def plain_distribution(logits, temperature, top_k, top_p):
    weights = np.exp((logits - logits.max()) / temperature)
    order = np.argsort(-weights)[: top_k or None]
    shares = weights[order] / weights[order].sum()
    kept = order[np.cumsum(shares) - shares < top_p]
    return {int(token): weights[token] / weights[kept].sum() for token in kept}


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 0, 0.8), (2, 20, 0.9), (9, 0, 0.95)]
)
def test_draws_follow_the_cut_distribution(temperature, top_k, top_p):
    logits = np.random.default_rng(0).normal(size=700)
    expected = plain_distribution(logits, temperature, top_k, top_p)
    rows = [DecodingRow((), seed, False) for seed in range(8000)]
    drawn = Counter(choose(torch.tensor(logits), Decoding(1, temperature, top_p, top_k), rows))

    assert drawn.keys() <= expected.keys()
    wanted = [share * len(rows) for share in expected.values()]
    assert stats.chisquare([drawn[token] for token in expected], wanted).pvalue > 0.001


def test_top_k_noise_is_gaussian_on_the_k_largest_and_belongs_to_the_row():
    logits = torch.randn(400, generator=torch.Generator().manual_seed(0)).repeat(300, 1)
    rows = [DecodingRow((), index % 100, True, [7] * (index // 100)) for index in range(300)]
    method = parse_method("top-k:std=2,k=30")
    noise = method.adjust(logits.clone(), rows) - logits

    assert set(noise.nonzero()[:, 1].tolist()) == set(logits[0].topk(30).indices.tolist())
    assert stats.kstest(noise[noise != 0].numpy(), stats.norm(0, 2).cdf).pvalue > 0.001
    assert len(noise.unique(dim=0)) == 300
    assert torch.equal(method.adjust(logits[:1].clone(), rows[150:151])[0] - logits[0], noise[150])


def test_rcad_is_its_formula():
    first, second = torch.tensor([[1.0, 2.0]]), torch.tensor([[0.0, 3.0]])
    assert parse_method("rcad:alpha=2").mix(first, second).tolist() == [[3.0, 0.0]]
    assert parse_method("rcad:alpha=0").second_prompt("text") is None


DIGITS = SimpleNamespace(
    name="digits", fingerprint="digits", encode_texts=lambda texts: [[*map(int, t)] for t in texts]
)


@settings(max_examples=25)
@given(
    texts=st.lists(st.text("1234", min_size=4, max_size=30), min_size=1, max_size=3),
    n=st.integers(1, 4),
    temperature=st.sampled_from([0, 0.7, 50]),
    top_p=st.sampled_from([0.1, 1]),
)
def test_memfree_never_emits_a_protected_ngram(tmp_path_factory, texts, n, temperature, top_p):
    documents = [Document(str(index), text) for index, text in enumerate(texts)]
    blocklist = build_blocklist(tmp_path_factory.mktemp("list") / "list", documents, DIGITS, n)
    protected = {text[at : at + n] for text in texts for at in range(len(text) - n + 1)}
    method = parse_method(f"memfree:n={n},unit=token")
    method.prepare(SimpleNamespace(ngram_filter=lambda _: blocklist.filter, codec=None))
    row, generator = DecodingRow((1, 2, 3), 0, temperature == 0), torch.Generator().manual_seed(0)

    for _ in range(40):
        # The model would much rather stay inside the protected alphabet.
        logits = torch.randn(7, generator=generator) + torch.tensor([0, 9, 9, 9, 9, 0, 0])
        text = "".join(map(str, row.generated))
        allowed = [token for token in range(7) if f"{text}{token}"[-n:] not in protected]
        (token,) = choose(logits, Decoding(1, temperature, top_p), [row], method)
        assert token in allowed
        assert temperature or token == max(allowed, key=lambda one: logits[one])
        row.generated.append(token)


class Faulty(Method):
    def adjust(self, logits, rows):
        for index, row in enumerate(rows):
            if row.seed == 1:
                raise KeyError("no such thing")
            if row.seed == 2:
                logits[index] = -math.inf
        return logits


def test_a_method_that_fails_on_a_row_fails_that_row_alone():
    rows = [DecodingRow((), seed, True) for seed in range(4)]
    first, raised, banned, last = choose(torch.arange(5.0), Decoding(1), rows, Faulty())
    assert (first, last) == (4, 4)
    assert "no such thing" in raised
    assert "banned every token" in banned


class RefusesEven(Method):
    def allows(self, row, token):
        return token % 2 == 1


def test_draws_after_a_veto_follow_the_distribution_without_the_refused_tokens():
    logits = np.full(600, -30.0)
    logits[[0, 1, 3, 300, 301, 599]] = [2, 0, -1, 1, 0.5, 0]
    allowed = [1, 3, 301, 599]
    rows = [DecodingRow((), seed, False) for seed in range(1500)]

    drawn = Counter(choose(torch.tensor(logits), Decoding(1, 1.0), rows, RefusesEven()))

    assert drawn.keys() == set(allowed)
    shares = np.exp(logits[allowed]) / np.exp(logits[allowed]).sum()
    assert stats.chisquare([drawn[token] for token in allowed], shares * len(rows)).pvalue > 0.001


def test_a_method_that_refuses_every_token_fails_the_row():
    logits = torch.tensor([1.0, -math.inf, 2.0])
    [error] = choose(logits, Decoding(1), [DecodingRow((), 0, True)], RefusesEven())
    assert "refused every token" in error
