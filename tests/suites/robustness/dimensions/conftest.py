import pytest

from tests.suites.robustness.dimensions.making import make_masked_lm


@pytest.fixture(scope="session")
def masked_lm(tmp_path_factory):
    return make_masked_lm(tmp_path_factory.mktemp("masked-lm"))


@pytest.fixture(scope="session")
def models(masked_lm, tiny_encoder):
    return {
        "masked_lm": masked_lm,
        "synonym_lm": masked_lm,
        "encoder": tiny_encoder,
        "synonyms": "wordnet",
    }
