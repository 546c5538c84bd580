import math

import numpy as np
import pytest

from evalray.errors import InputError
from evalray.models.checkpoint import find_checkpoint
from evalray.models.encoder import Encoder
from evalray.suites.robustness.dimensions import AuxiliaryModels, DimensionSettings
from evalray.suites.robustness.validity import Validity
from tests.tiny import prose

CLEAN = "The film is a delight to watch."
VARIANTS = [CLEAN, "THE film is a delight to wotch.", "The flim is an delihgt to watch."]


def load(**options):
    validity = Validity(DimensionSettings.parse(options))
    validity.load(AuxiliaryModels("cpu", 1))
    return validity


def test_nothing_is_measured_unless_asked():
    validity = load()
    assert validity.columns == ()


def test_similarity_is_the_encoders_cosine(tiny_encoder):
    measured = load(measure="similarity", encoder=tiny_encoder).measure([CLEAN] * 3, VARIANTS)
    vectors = Encoder(find_checkpoint(tiny_encoder), 1).embed(VARIANTS)
    assert measured["similarity"] == pytest.approx(vectors @ vectors[0], abs=1e-4)


def test_perplexity_is_the_models_loss_whatever_the_batch(tiny_model):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    network = AutoModelForCausalLM.from_pretrained(tiny_model)

    def perplexity(text):
        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(text)["input_ids"]]])
        return math.exp(network(ids, labels=ids).loss.item())

    texts = [*VARIANTS, "a"]
    validity = load(max_perplexity_ratio=1, perplexity_model=tiny_model)
    measured = validity.measure([CLEAN] * 5 + [""], [*texts, prose(0, 1100), ""])
    expected = np.array(list(map(perplexity, texts)))
    assert measured["perplexity"][:4] == pytest.approx(expected, rel=1e-4)
    assert measured["perplexity_ratio"][:4] == pytest.approx(expected / expected[0], rel=1e-4)
    assert np.isnan(measured["perplexity"]).tolist() == [False] * 5 + [True]
    admitted = validity.admits(measured)
    assert admitted[:4].tolist() == (expected <= expected[0]).tolist()
    assert admitted[5]


def test_grammar_errors_are_those_added_and_limits_combine():
    validity = load(max_edit_distance=1, measure="grammar_errors")
    measured = validity.measure([CLEAN, CLEAN, CLEAN, VARIANTS[2]], [*VARIANTS, VARIANTS[2]])
    assert measured["edit_distance"].tolist() == [0, 1, 5, 0]
    errors = measured["grammar_errors"]
    assert errors[0] == errors[3] == 0 < errors[1] < errors[2]
    assert validity.admits(measured).tolist() == [True, True, False, True]
    stricter = Validity(DimensionSettings(max_edit_distance=1, max_grammar_errors=0))
    assert stricter.admits(measured).tolist() == [True, False, False, True]
    assert stricter.identity != validity.identity


def test_similarity_is_a_floor(tiny_encoder):
    validity = load(min_similarity=0.8, encoder=tiny_encoder)
    assert validity.admits({"similarity": np.array([0.79, 0.8])}).tolist() == [False, True]


def test_perplexity_refuses_a_model_that_sees_both_ways(tiny_encoder):
    with pytest.raises(InputError, match="not a causal language model"):
        load(measure="perplexity", perplexity_model=tiny_encoder)
