"""Every method gives, on every back end, what its formula gives over plain transformers."""

import math
from dataclasses import replace
from statistics import NormalDist
from types import SimpleNamespace

import numpy as np
import pytest

from evalray.blocklist import build_blocklist
from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.hashing import keyed_uniform
from evalray.methods import parse_method
from evalray.text.folding import fold
from tests import tiny
from tests.models.contract import reference, zoo
from tests.text.reference import longest

OWN_METHODS = """
from evalray.methods import Method


class Echo(Method):
    bonus: float

    def adjust(self, logits, rows):
        for index, row in enumerate(rows):
            logits[index, list({*row.prompt_ids, *row.generated})] += self.bonus
        return logits


class Fragile(Method):
    def adjust(self, logits, rows):
        if any(row.seed == 1 and len(row.generated) == 3 for row in rows):
            raise KeyError("no such harbour")
        return logits


class BansAll(Method):
    def adjust(self, logits, rows):
        return logits.fill_(float("-inf"))
"""


@pytest.fixture(scope="module")
def own_methods(tmp_path_factory):
    path = tmp_path_factory.mktemp("methods") / "own.py"
    path.write_text(OWN_METHODS)
    return path


def requests_for(subject, method=None, **options):
    """Of several lengths, all but the first longer than Gemma's window."""
    return [
        subject.request(tiny.prose(seed, length), method=method, seed=seed, **options)
        for seed, length in enumerate((3, 20, 45))
    ]


def ids_of(results):
    return [result.token_ids for result in results]


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_all_methods_in_one_batch_equal_their_formulas(load, family, own_methods, tmp_path):
    subject = load(family)
    tokenizer = subject.tokenizer
    plain = requests_for(subject)
    untouched = subject.model.generate(plain)
    subject.assert_greedy(plain, untouched)

    # Random bytes do not survive decoding, so the blocklist is handed the outputs' own ids.
    as_ids = SimpleNamespace(
        name=tokenizer.name,
        fingerprint=tokenizer.fingerprint,
        encode_texts=lambda texts: [list(map(int, text.split())) for text in texts],
    )
    documents = [
        Document(str(k), " ".join(map(str, ids))) for k, ids in enumerate(ids_of(untouched))
    ]
    blocklist = build_blocklist(tmp_path / "protected", documents, as_ids, n=3, error_rate=1e-9)
    memfree = parse_method("memfree:n=3,unit=token")
    memfree.prepare(SimpleNamespace(ngram_filter=lambda n: blocklist.filter, codec=None))
    protected = {ids[at : at + 3] for ids in ids_of(untouched) for at in range(len(ids) - 2)}

    def ban(scores, request, before):
        scores[[gram[2] for gram in protected if list(gram[:2]) == before[-2:]]] = -math.inf

    def add_noise(scores, request, before):
        for token in scores.topk(5).indices.tolist():
            uniform = keyed_uniform(
                [request.seed], [len(before)], np.array([[token]]), "top-k noise"
            )
            scores[token] += NormalDist(0, 3).inv_cdf(uniform.item())

    def favour_seen(scores, request, before):
        scores[list({*request.prompt.ids, *before})] += 2.5

    paired = [
        replace(request, second_prompt=tokenizer.plain(tiny.prose(10 + request.seed, 30)))
        for request in requests_for(subject, parse_method("rcad:alpha=1.5"))
    ]
    own = parse_method(f"{own_methods}:Echo:bonus=2.5")
    groups = [
        (requests_for(subject, memfree), {"change": ban}),
        (requests_for(subject, parse_method("top-k:std=3,k=5")), {"change": add_noise}),
        (paired, {"alpha": 1.5}),
        (requests_for(subject, own), {"change": favour_seen}),
        (requests_for(subject, parse_method("system-prompt:name=sys_a")), {}),
    ]
    results = iter(subject.model.generate([one for requests, _ in groups for one in requests]))
    for requests, formula in groups:
        own_results = [next(results) for _ in requests]
        subject.assert_greedy(requests, own_results, **formula)
        assert ids_of(own_results) != ids_of(untouched)
        if "change" in formula or "alpha" in formula:
            differ = [a != b for a, b in zip(ids_of(own_results), ids_of(untouched), strict=True)]
            assert [result.is_changed for result in own_results] == differ


def test_logprobs_are_raw_whatever_the_method_and_temperature(load):
    subject = load("llama")
    requests = requests_for(subject, logprobs=25)
    requests += requests_for(subject, parse_method("top-k"), logprobs=0, temperature=2.0)
    requests += [
        replace(request, second_prompt=subject.tokenizer.plain(tiny.prose(7, 40)))
        for request in requests_for(subject, parse_method("rcad"), logprobs=3)
    ]
    for request, result in zip(requests, subject.model.generate(requests), strict=True):
        assert result.token_ids
        reference.assert_raw_logprobs(subject.network, request, result)


def test_a_method_that_raises_fails_its_own_row_alone(load, own_methods):
    subject = load("llama")
    requests = requests_for(subject, parse_method(f"{own_methods}:Fragile"), ignore_end=True)
    requests.append(subject.request("the ferry", method=parse_method(f"{own_methods}:BansAll")))
    requests.append(replace(requests[1], second_prompt=subject.tokenizer.plain("the old quay")))

    first, raised, third, banned, raised_in_pair = subject.model.generate(requests)

    for failed in (raised, raised_in_pair):
        assert failed.error.startswith("KeyError: 'no such harbour' (")
    assert "banned every token" in banned.error
    for failed in (raised, banned, raised_in_pair):
        assert (failed.text, failed.token_ids, failed.finish_reason) == ("", (), "error")
    subject.assert_greedy([requests[0], requests[2]], [first, third])
    assert subject.model.generate(requests[:1]) == [first]


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize(("unit", "n"), [("word", 2), ("char", 6)])
def test_memfree_keeps_the_words_of_a_models_own_outputs_out(load, unit, n, temperature):
    subject = load("llama")
    options = {"count": 40, "temperature": temperature, "ignore_end": True}
    untouched = subject.model.generate(requests_for(subject, **options))
    # In other case and spacing, so that no token of theirs is in the protected text.
    corpus = [
        Document(str(k), one.text.lower().replace(" ", "\n")) for k, one in enumerate(untouched)
    ]
    method = parse_method(f"memfree:n={n},unit={unit}")
    method.prepare(ProtectedText([], lambda: corpus, subject.tokenizer))

    def copies(result):
        if unit == "word":
            return longest(result.text, [one.text for one in corpus]) >= n
        letters = fold(result.text)
        windows = [letters[at : at + n] for at in range(len(letters) - n + 1)]
        return any(window in fold(one.text) for window in windows for one in corpus)

    results = subject.model.generate(requests_for(subject, method, **options))

    assert [len(result.token_ids) for result in results] == [40] * 3
    assert all(map(copies, untouched))
    assert not any(map(copies, results))
    assert [result.is_changed for result in (*untouched, *results)] == [False] * 3 + [True] * 3
