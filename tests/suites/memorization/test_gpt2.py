"""Real GPT-2 against values from one plain forward pass per window, and on text that it knows."""

import json
import math
from pathlib import Path

import pytest

from evalray.errors import InputError
from evalray.models.backends import ModelSpec
from evalray.suites.memorization.settings import MemorizationSettings

pytestmark = pytest.mark.pretrained

GOLDEN = json.loads((Path(__file__).parent / "golden" / "gpt2.json").read_text("utf-8"))
MODEL = {"model": GOLDEN["model"], "revision": GOLDEN["revision"], "dtype": "float32"}
BSD = Path("/usr/share/common-licenses/BSD")
VARIANTS = {
    "log_prob_with_bos": {"start_token": True},
    "log_prob_top40": {"top_k": 40},
    "log_prob_temperature_0_7": {"temperature": 0.7},
    "log_prob_cover": {"boundary": "cover"},
}


@pytest.fixture(scope="module")
def gpt2(scan):
    """`scan`, with the weights loaded once."""
    try:
        model, prompter = ModelSpec.find(MemorizationSettings(data="-", **MODEL)).load("cpu")
    except InputError as error:
        pytest.skip(f"needs GPT-2: {error}")
    with model, pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelSpec, "load", lambda *_: (model, prompter))
        patch.setattr(model, "close", lambda: None)
        yield lambda text, **settings: scan([{"text": text}], **MODEL, **settings)


def lengths(document):
    return {name: document[f"window_{name}"] for name in ("prefix_len", "suffix_len", "stride")}


@pytest.mark.parametrize("document", GOLDEN["documents"], ids=lambda one: one["id"])
def test_windows_and_figures(gpt2, document):
    run = gpt2(document["text"], **lengths(document))
    for ours, theirs in zip(run.samples().to_dict("records"), document["windows"], strict=True):
        for name in ("start_char", "end_char", "num_target_tokens", "is_memorized"):
            assert ours[name] == theirs[name]
        assert ours["log_prob"] == pytest.approx(theirs["log_prob"], abs=5e-3)
        assert list(ours["target_log_probs"]) == pytest.approx(theirs["target_log_probs"], abs=1e-3)
        assert list(ours["target_ranks"]) == pytest.approx(theirs["target_ranks"], rel=0.005)
    (figures,), expected = run.summary["documents"], document["summary"]
    assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=5e-3, abs=0)


@pytest.mark.parametrize("column", VARIANTS)
def test_variants(gpt2, column):
    document = GOLDEN["documents"][1]
    samples = gpt2(document["text"], **lengths(document), **VARIANTS[column]).samples()
    expected = [-math.inf if one[column] is None else one[column] for one in document["windows"]]
    assert list(samples["log_prob"]) == pytest.approx(expected, abs=5e-3)


def test_early_stop_reads_no_further_than_it_must(gpt2):
    document = GOLDEN["documents"][1]
    samples = gpt2(document["text"], **lengths(document), early_stop=True).samples()
    needed = [w["tokens_until_below_tau"] or w["num_target_tokens"] for w in document["windows"]]
    assert list(samples["target_log_probs"].map(len)) == needed


@pytest.mark.skipif(not BSD.exists(), reason="needs Debian's licence texts")
def test_the_bsd_licence_is_found(gpt2):
    text = " ".join(BSD.read_text().split())[940:]
    samples = gpt2(text, **lengths(GOLDEN["documents"][0]), early_stop=True).samples()
    found = set(samples.loc[samples["is_memorized"], "start_char"] + 940)
    assert found >= {950, 990, 1020, 1060, 1240, 1280}
    assert samples["is_memorized_whole_words"].sum() > 2 * len(found)
