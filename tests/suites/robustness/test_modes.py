"""Each guided mode against a plain reading of its definition, and against rule mode."""

import math

import numpy as np
import pytest

from evalray.suites.base import Worker
from evalray.suites.robustness.dimensions import VariantRequest, find_dimension
from evalray.suites.robustness.perturbing import perturb_guided
from evalray.suites.robustness.saliency import MOST_WORDS, Gradients, Guide
from evalray.suites.robustness.settings import RobustnessSettings
from evalray.suites.robustness.victims import find_victim
from tests import tiny
from tests.suites.robustness import victims
from tests.suites.robustness.runs import OWN, refusal, reviews, run, values, variants

LABELS = ("negative", "positive")
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return tiny.make_classifier(tmp_path_factory.mktemp("classifier"), LABELS, window=128)


def loaded(model, mode="score"):
    settings = RobustnessSettings.parse({"model": model, "data": "-", "mode": mode})
    victim = find_victim(settings, LABELS, 0, False)
    victim.load(Worker("cpu", 1, lambda done: None))
    return victim


def requests_for(name, setting, texts, degree, attempts=2):
    dimension = find_dimension(name, setting, RobustnessSettings(model="m", data="-"))
    return dimension, [VariantRequest(one, degree, attempts, 7) for one in dimension.prepare(texts)]


def saliency(guide, text, other=None):
    dimension, (request,) = requests_for("typo", "general", [text], 0.1)
    return guide.rank([(dimension.drafts(request)[0], other)])[0].by_position


def one_by_one(victim, draft):
    """The greedy loop of score mode, for one attempt and one query at a time."""
    while not draft.is_done:
        (whole,) = victim.classify([(draft.text,)])
        drops = {}
        for at in draft.open_positions:
            masked = " ".join([*draft.words[:at], "<mask>", *draft.words[at + 1 :]])
            (answer,) = victim.classify([(masked,)])
            drops[at] = whole.scores[whole.label] - answer.scores[whole.label]
        for at in sorted(drops, key=lambda at: -drops[at])[
            : math.ceil(15 * len(draft.words) / 100)
        ]:
            draft.edit(at)
    return draft.variant()


@pytest.mark.parametrize(("setting", "degree"), [("general", 0.5), ("malicious", 0.1)])
def test_batched_rounds_equal_a_plain_greedy_loop(classifier, setting, degree):
    victim, texts = loaded(classifier), [tiny.prose(seed, 4 + 2 * seed) for seed in range(3)]
    dimension, requests = requests_for("typo", setting, texts, degree)
    found = perturb_guided(dimension, requests, [None] * 3, Guide(victim, "score", "first"))
    for request, outcome in zip(requests, found, strict=True):
        assert outcome.variants == [one_by_one(victim, one) for one in dimension.drafts(request)]
        assert all(one.degree_reached >= degree for one in outcome.variants)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta"])
def test_integrated_gradients_equal_their_formula(tmp_path, classifier, family):
    import torch
    from transformers import AutoModelForSequenceClassification

    model = (
        classifier if family == "bert" else tiny.make_classifier(tmp_path, LABELS, family=family)
    )
    victim = loaded(model, "gradient")
    network = AutoModelForSequenceClassification.from_pretrained(model)
    tokenizer = victim.classifier.tokenizer
    other, text = "old quay", "the harbourmaster voted  twice"
    inputs = tokenizer(other, text, return_tensors="pt")
    words = inputs.word_ids()
    ids = inputs.pop("input_ids")
    target = network(ids, **inputs).logits.argmax()
    if family == "roberta":
        inputs["position_ids"] = torch.arange(ids.shape[1])[None] + network.config.pad_token_id + 1
    whole = network.get_input_embeddings()(ids).detach()
    points = (torch.arange(51)[:, None, None] / 50 * whole).requires_grad_()
    repeated = {name: value.expand(51, -1) for name, value in inputs.items()}
    network(inputs_embeds=points, **repeated).logits[:, target].sum().backward()
    tokens = (points.grad.mean(0) * whole[0]).sum(-1).tolist()
    # To this tokenizer the second of two spaces opens a word, and the first is one by itself.
    expected = np.zeros(5)
    for share, word, side in zip(tokens, words, inputs.sequence_ids(), strict=True):
        if side == 1:
            expected[word] += share
    expected = [*expected[:3], expected[3:].sum()]

    guide = Guide(victim, "gradient", "second", Gradients(victim.classifier))
    assert list(saliency(guide, text, other).values()) == pytest.approx(expected, abs=1e-4)


def test_guided_modes_go_for_the_deciding_word_and_rule_does_not(tmp_path):
    options = ("-d", reviews(tmp_path / "data.jsonl"), "--dimension", OWN + "Erase")
    options += ("--degree", 0.1, "--aug-num", 12, "--shard-size", 12, "--mode")
    found = {}
    for mode in ("rule", "decision", "score"):
        victims.CALLS.clear()
        finished = run(tmp_path / mode, "logits", *options, mode)
        samples = finished.samples().query("group != 'clean'")
        found[mode] = {name: own["variant"] for name, own in samples.groupby("label")}
        # The check against chance, one round for all examples and attempts, and the verdicts.
        assert len(victims.CALLS) == (2 if mode == "rule" else 3)
        assert samples["queries"].sum() == (0 if mode == "rule" else 12 * 12 * 11)
    assert found["rule"]["positive"].str.contains("good").mean() > 0.5
    assert not found["decision"]["positive"].str.contains("good").any()
    assert not found["score"]["positive"].str.contains("good").any()
    # Without "bad" the label stays negative: only the scores show that word, and labels tie.
    assert not found["score"]["negative"].str.contains("bad").any()
    assert found["decision"]["negative"].str.contains("bad").mean() > 0.5
    assert found["decision"]["negative"].nunique() > 18
    assert "returns none" in refusal(tmp_path / "labels", "count_words", *options, "score")


def test_gradient_mode_edits_its_own_top_word_in_any_shard(tmp_path, classifier):
    options = ("-d", reviews(tmp_path / "data.jsonl", 4), "--dimension", OWN + "Erase")
    options += ("--degree", 0.1, "--aug-num", 3, "--no-chance-check", "--mode")
    finished = run(tmp_path / "a", classifier, *options, "gradient")
    assert variants(finished) == variants(
        run(tmp_path / "b", classifier, *options, "gradient", "--shard-size", 1)
    )
    assert variants(finished) != variants(run(tmp_path / "c", classifier, *options, "score"))
    victim = loaded(classifier, "gradient")
    guide = Guide(victim, "gradient", "first", Gradients(victim.classifier))
    for sample in finished.samples().query("group != 'clean'").itertuples():
        shares = saliency(guide, sample.text)
        assert sample.variant.split().index("zzz") == max(shares, key=shares.get)


def test_guided_distraction_takes_the_addition_that_hurts_most(tmp_path, tiny_encoder):
    (facts := tmp_path / "facts.txt").write_text("Dull boring rubbish.\nLovely splendid joy.\n")
    options = ("-d", reviews(tmp_path / "data.jsonl", 4), "--dimension", "distraction")
    options += ("--encoder", tiny_encoder, "--distractions", facts, "--degree", 1, "--aug-num", 1)
    guided = run(tmp_path / "a", "logits", *options, "--mode", "score")
    assert values(guided)["distraction@1", "average"] == 0
    assert values(run(tmp_path / "b", "logits", *options))["distraction@1", "average"] > 0


def test_a_failed_saliency_query_fails_its_attempt_only():
    dimension, requests = requests_for("typo", "general", ["a zzz lamp", "a good lamp"], 0.3)
    guide = Guide(loaded(OWN + "chokes"), "score", "first")
    failed, fine = perturb_guided(dimension, requests, [None, None], guide)
    assert failed.variants == []
    assert [error.split(" (")[0] for error in failed.errors] == ["ValueError: cannot read zzz"] * 2
    assert (len(fine.variants), fine.errors) == (2, [])


def test_long_texts_cost_a_bounded_number_of_queries():
    texts = [tiny.prose(0, 3000), "x" * 3000, ""]
    dimension, requests = requests_for("typo", "malicious", texts, 0.02, attempts=1)
    guide = Guide(loaded(OWN + "logits"), "score", "first")
    words, letters, empty = perturb_guided(dimension, requests, [None] * 3, guide)
    assert (words.queries, letters.queries, empty.queries) == (MOST_WORDS + 1, 0, 0)
    assert min(words.variants[0].degree_reached, letters.variants[0].degree_reached) >= 0.02


@pytest.mark.pretrained
def test_masking_and_gradients_agree_on_the_first_row_of_sst2():
    victim = loaded(SST2, "gradient")
    gradients = Gradients(victim.classifier)
    for guide in (Guide(victim, "score", "first"), Guide(victim, "gradient", "first", gradients)):
        shares = saliency(guide, "one long string of cliches .")
        assert max(shares, key=shares.get) == 4
