from dataclasses import replace

import numpy as np
import pytest

from evalray.suites.selfcheck.scorers import Passage, split_sentences
from tests import tiny
from tests.suites.selfcheck.scorers.support import BIOGRAPHY, GOLDEN, load, passage, score


def plain_scores(folder, given, layer, space):
    """Each sentence alone through all layers of the stock model."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)

    @torch.no_grad()
    def vectors(text):
        ids = torch.tensor([tokenizer(space + text)["input_ids"]])
        hidden = model(ids, output_hidden_states=True).hidden_states[layer][0].numpy()
        return hidden / np.linalg.norm(hidden, axis=1, keepdims=True)

    def f(first, second):
        cosines = vectors(first) @ vectors(second).T
        recall, precision = cosines[1:-1].max(1).mean(), cosines[:, 1:-1].max(0).mean()
        return 2 * precision * recall / (precision + recall)

    return np.array(
        [
            [max(f(own, other) for other in split_sentences(sample)) for sample in given.samples]
            for own in given.sentences
        ]
    )


@pytest.mark.parametrize("space", ["", " "])
def test_scores_equal_a_plain_computation(models, space):
    given = passage()
    spec = f"bertscore:model={models.encoder},layer=2,baseline=0.4,leading_space={bool(space)}"
    expected = 1 - (plain_scores(models.encoder, given, 2, space) - 0.4) / 0.6
    scores = score(spec, given)
    assert scores.sentences == pytest.approx(expected.mean(1), abs=1e-5)
    assert scores.against == tuple(expected.argmax(1))


def test_short_sentences_are_dropped_unless_a_sample_has_no_other(models):
    short = Passage("the lamp.", ("the lamp.",), ("the lamp.",))
    beside = replace(short, samples=("the lamp. the ferry crossed the river.",))
    long = replace(short, samples=(tiny.prose(0, 300),))
    alone, dropped, cut = load(f"bertscore:model={models.encoder},layer=1,rescale=false")(
        [short, beside, long]
    )
    assert alone.passage == pytest.approx(0, abs=1e-6)
    assert dropped.passage > 0.01
    assert (dropped.counts, cut.counts) == ({}, {"cut_texts": 1})


@pytest.mark.pretrained
def test_roberta_large_gives_the_scores_of_the_reference():
    expected = GOLDEN["bertscore"]["with_leading_space"]["rescaled"]
    assert score("bertscore", BIOGRAPHY).sentences == pytest.approx(expected, abs=1e-4)
