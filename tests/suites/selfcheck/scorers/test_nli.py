import math
from dataclasses import replace

import numpy as np
import pytest

from evalray.models.classifier import Nli, NliVerdict
from evalray.suites.selfcheck.scorers import ModelCache, Passage, parse_scorer
from tests import tiny
from tests.suites.selfcheck.scorers.support import load, passage, score


@pytest.mark.parametrize(("family", "premise"), [("nli", "sample"), ("deberta", "sentence")])
def test_scores_equal_the_stock_model_on_one_pair_at_a_time(models, family, premise):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    folder, step = getattr(models, family), 1 if premise == "sentence" else -1
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)

    def contradiction(*pair):
        logits = model(**tokenizer(*pair[::step], return_tensors="pt")).logits[0]
        return float(logits[:2].softmax(0)[0])

    passages = [passage(0), passage(1, sentences=2, samples=4, words=20)]
    for given, scores in zip(
        passages, load(f"nli:model={folder},premise={premise}")(passages), strict=True
    ):
        table = np.array([[contradiction(a, b) for b in given.samples] for a in given.sentences])
        assert scores.sentences == pytest.approx(table.mean(1), abs=1e-5)
        assert scores.against == tuple(table.argmax(1))


def test_deberta_takes_the_lean_path_and_is_loaded_once(models):
    shelf = ModelCache()
    for name in ("nli", "semantic-entropy"):
        parse_scorer(f"{name}:model={models.deberta}").find().load(shelf)
    (nli,) = shelf._loaded.values()
    assert type(nli.classifier.network).__name__ == "LeanDeberta"


def test_a_long_sample_is_split_and_counted(models):
    given = replace(passage(), samples=("the lamp.", tiny.prose(0, 400)))
    assert score(f"nli:model={models.nli}", given).counts == {"split_samples": 1}


@pytest.fixture
def asked(monkeypatch):
    """A text entails another if it has all its words."""
    seen = []

    def judge(_, pairs):
        seen.extend(pairs)
        return [NliVerdict(set(b.split()) <= set(a.split()), 0, 0) for a, b in pairs]

    monkeypatch.setattr(Nli, "judge", judge)
    return seen


def test_semantic_entropy_groups_samples_that_entail_each_other(models, asked):
    cases = {
        ("a b", "b a", "a", "c", "a b", "a"): [3, 2, 1],
        ("a", "a", "a a"): [3],
        ("a", "a b", "a b c"): [1, 1, 1],
    }
    passages = [Passage("x. y.", ("x.", "y."), samples, "Who?") for samples in (*cases, ("a", ""))]
    *found, lone = load(f"semantic-entropy:model={models.nli}")(passages)
    for sizes, scores in zip(cases.values(), found, strict=True):
        entropy = -sum(size / sum(sizes) * math.log(size / sum(sizes)) for size in sizes)
        assert (*scores.sentences, scores.passage) == pytest.approx([entropy] * 3)
    assert "at least two samples" in lone.error
    assert all(text.startswith("Who? ") for pair in asked for text in pair)


def test_a_long_prompt_does_not_push_the_samples_out_of_the_window(models):
    given = replace(passage(sentences=1), prompt=tiny.prose(0, 500))
    assert score(f"semantic-entropy:model={models.nli}", given).counts == {"cut_texts": 1}


@pytest.mark.pretrained
def test_a_real_model_tells_agreement_from_contradiction():
    shelf, model = ModelCache(), "cross-encoder/nli-deberta-v3-small"
    nli, entropy = (
        parse_scorer(f"{name}:model={model}").find().load(shelf)
        for name in ("nli", "semantic-entropy")
    )
    claims = ("The bridge is open.", "The bridge is closed.")
    agrees, differs = nli([Passage("", claims, ("The bridge is open.",))])[0].sentences
    assert agrees < 0.1 < 0.9 < differs
    samples = ("It is in Paris.", "It stands in Paris.", "It is in Rome.", "It stands in Rome.")
    (scores,) = entropy([Passage("", ("Paris.",), samples, "Where is the tower?")])
    assert scores.passage == pytest.approx(math.log(2))
