import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from evalray.errors import InputError
from evalray.models.classifier import ClassifierSpec, NliSpec
from evalray.models.pretrained import batches_by_length
from tests import tiny

LABELS = ("CONTRADICTION", "neutral", "Entailment")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make_classifier(tmp_path_factory.mktemp("nli"), LABELS)


@pytest.fixture(scope="module")
def nli(folder):
    return NliSpec.find(folder, "--nli").load("cpu", 1)


def alone(classifier, *texts):
    inputs = classifier.tokenizer(*texts, truncation=True, return_tensors="pt")
    with torch.inference_mode():
        return classifier.network(**inputs).logits[0].numpy()


def test_batches_hold_each_row_once_within_the_budget():
    lengths = random.Random(0).choices(range(1, 150), k=200)
    batches = list(batches_by_length(lengths, 100))
    assert sorted(at for batch in batches for at in batch) == list(range(200))
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(lengths[at] for at in batch) <= 100


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_row_scores_the_same_alone_and_in_a_batch(tmp_path, family):
    made = tiny.make_classifier(tmp_path, "ab", family=family)
    classifier = ClassifierSpec.find(made, "-m").load("cpu", 1)
    texts = ["", *(tiny.prose(seed % 9, 3 * (seed % 9)) for seed in range(14)), tiny.prose(1, 99)]
    for pairs in (None, [tiny.prose(seed, 4) for seed in range(len(texts))]):
        logits, cut = classifier.logits(texts, pairs)
        rows = zip(*filter(None, (texts, pairs)), strict=True)
        np.testing.assert_allclose(logits, [alone(classifier, *row) for row in rows], atol=1e-4)
        assert cut.tolist() == [False] * 15 + [True]
    assert classifier.logits([])[0].shape == (0, 2)


def test_a_model_without_a_trained_head_is_refused(tiny_encoder):
    with pytest.raises(InputError, match=r"--filter: .* lacks 2 weights"):
        ClassifierSpec.find(tiny_encoder, "--filter").load("cpu", 1)


def test_nli_finds_its_classes_by_name(nli):
    pairs = [(tiny.prose(seed, 9), tiny.prose(seed + 1, 5)) for seed in range(8)]
    for pair, verdict in zip(pairs, nli.judge(pairs), strict=True):
        no, neutral, yes = np.exp(alone(nli.classifier, *pair))
        assert verdict.contradiction == pytest.approx(no / (no + yes), abs=1e-4)
        assert verdict.entails == (yes > max(no, neutral))
        assert (verdict.parts, verdict.is_cut) == (1, False)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(["not_entailment", "entailment"], (1, 0)), (["LABEL_0", "LABEL_1"], None)],
)
def test_nli_never_guesses_its_classes(folder, tmp_path, labels, expected):
    config = json.loads(Path(folder, "config.json").read_text())
    config["id2label"] = dict(enumerate(labels))
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    if expected:
        spec = NliSpec.find(str(tmp_path), "--nli")
        assert (spec.entailment, spec.contradiction) == expected
    else:
        with pytest.raises(InputError, match=r"--nli: .* LABEL_0, LABEL_1"):
            NliSpec.find(str(tmp_path), "--nli")


@pytest.mark.parametrize("long", ["first", "second"])
def test_a_long_text_is_read_whole_in_pieces(nli, monkeypatch, long):
    text, claim = " ".join(f"w{number}é" for number in range(120)), tiny.prose(2, 6)
    step, seen, logits = 1 if long == "first" else -1, [], nli.classifier.logits

    def watched(*sides):
        seen.extend(zip(*sides[::step], strict=True))
        return logits(*sides)

    monkeypatch.setattr(nli.classifier, "logits", watched)
    (verdict,) = nli.judge([(text, claim)[::step]], long)

    assert (verdict.parts, verdict.is_cut) == (len(seen), False)
    assert {other for _, other in seen} == {claim}
    assert all(any(word in piece for piece, _ in seen) for word in text.split())


SUPPORTS, CONTRADICTS, UNRELATED = [0.1, 0.2, 0.7], [0.9, 0.09, 0.01], [0.05, 0.9, 0.05]


@pytest.mark.parametrize(
    ("pieces", "counted"),
    [([CONTRADICTS, SUPPORTS], SUPPORTS), ([CONTRADICTS], CONTRADICTS), ([], UNRELATED)],
)
def test_the_piece_that_speaks_of_the_claim_counts(nli, monkeypatch, pieces, counted):
    def logits(firsts, _):
        rows = [UNRELATED] * (len(firsts) - len(pieces)) + pieces
        return np.log(rows), np.zeros(len(rows), bool)

    monkeypatch.setattr(nli.classifier, "logits", logits)
    (verdict,) = nli.judge([(tiny.prose(0, 200), "a claim")])
    no, _, yes = counted
    assert verdict.contradiction == pytest.approx(no / (no + yes))
    assert verdict.entails == (counted is SUPPORTS)
