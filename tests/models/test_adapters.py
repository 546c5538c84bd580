"""An adapter scores as the model did that it was saved from, or is refused."""

import peft
import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
)

from evalray.errors import InputError
from evalray.models import ModelSettings, ScoreRequest, load_model
from evalray.models.pretrained import load_pretrained
from evalray.models.validation import find_language_model
from evalray.unlearning.learner import load_trainable
from tests import tiny
from tests.models.contract import zoo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

SIZE = 412
BOTH = ["embed_tokens", "lm_head"]


def lora(*targets, **options):
    return peft.LoraConfig(r=4, target_modules=["q_proj", *targets], **options)


# Each with the change in the number of tokens.
ADAPTERS = {
    "plain": (lora(), 0),
    "head": (lora("lm_head"), 0),
    "embeddings": (lora("embed_tokens"), 0),
    "both": (lora(*BOTH), 0),
    "kept tied": (lora("embed_tokens", ensure_weight_tying=True), 0),
    "dora": (lora("lm_head", use_dora=True), 0),
    "rslora": (lora("v_proj", use_rslora=True, rank_pattern={"v_proj": 2}), 0),
    "pissa": (lora(init_lora_weights="pissa"), 0),
    "repeated layers": (lora(layer_replication=[(0, 2), (0, 1)]), 0),
    "saved head": (lora(modules_to_save=["lm_head", "norm"]), 0),
    "added tokens": (lora(modules_to_save=BOTH), 2),
    "added, adapted": (lora(*BOTH), 2),
    "added, untrained": (lora(), 2),
    "fewer tokens": (lora(), -4),
    "trainable tokens": (lora(trainable_token_indices=[5, SIZE + 1]), 2),
    "only tokens": (peft.TrainableTokensConfig(token_indices=[5, 9]), 0),
    "ia3": (peft.IA3Config(), 0),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {
        tied: tiny.make_model(
            tmp_path_factory.mktemp("base"), vocab_size=SIZE, tie_word_embeddings=tied
        )
        for tied in (False, True)
    }


def train(folder, base, config, added=0, kind=AutoModelForCausalLM, **saving):
    """Saves the adapter, and returns the model in memory."""
    torch.manual_seed(0)
    network = kind.from_pretrained(base)
    if added:
        network.resize_token_embeddings(SIZE + added, mean_resizing=False)
    trained = peft.get_peft_model(network, peft.PeftConfig.from_peft_type(**config.to_dict()))
    for weight in trained.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    trained.save_pretrained(folder, **saving)
    return trained.eval()


def logprobs(network, ids):
    with torch.no_grad():
        every = network(input_ids=torch.tensor([ids])).logits[0].float().log_softmax(1)
    return every[range(len(ids) - 1), ids[1:]].tolist()


def load(folder, **settings):
    return load_model(ModelSettings(model=str(folder), device="cpu", **settings))[0]


def score(folder, ids, **settings):
    with load(folder, **settings) as model:
        return model.score([ScoreRequest(ids)])[0].logprobs


@pytest.mark.parametrize(
    ("name", "tied"),
    [*((name, True) for name in ADAPTERS), ("added tokens", False), ("added, untrained", False)],
)
def test_an_adapter_scores_and_is_trained_on_as_under_peft(tmp_path, bases, name, tied):
    config, added = ADAPTERS[name]
    ids = (*range(4, 20), SIZE + added - 1, 5, 9)
    wanted = pytest.approx(logprobs(train(tmp_path, bases[tied], config, added), ids), abs=1e-3)

    trainable = load_trainable(find_language_model(str(tmp_path)), "float32")
    trainable.save_pretrained(tmp_path / "merged")

    assert score(tmp_path, ids) == wanted
    assert logprobs(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), ids) == wanted
    if name == "plain":
        assert trainable.lm_head.weight is trainable.model.embed_tokens.weight


@pytest.mark.parametrize("name", ["head", "dora", "added tokens", "trainable tokens", "ia3"])
def test_an_adapter_applies_in_half_precision_too(tmp_path, bases, name):
    config, added = ADAPTERS[name]
    ids = tuple(range(4, 60))
    exact = torch.tensor(logprobs(train(tmp_path, bases[True], config, added), ids))

    half, base = (
        torch.tensor(score(one, ids, dtype="bfloat16")) for one in (tmp_path, bases[True])
    )

    assert (half - exact).abs().mean() < (base - exact).abs().mean() / 4


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_an_adapter_on_a_multimodal_model(tmp_path, family):
    base, ids = tiny.make_multimodal(tmp_path / "base", family), tuple(range(4, 20))
    trained = train(tmp_path, base, lora("lm_head"), kind=AutoModelForMultimodalLM)

    assert score(tmp_path, ids) == pytest.approx(logprobs(trained, ids), abs=1e-3)


def test_an_adapter_on_an_encoder_decoder(tmp_path):
    base, ids = tiny.make_model(tmp_path / "base", "t5"), tuple(range(4, 20))
    config = peft.LoraConfig(target_modules=["q", "lm_head"])
    trained = train(tmp_path, base, config, kind=AutoModelForSeq2SeqLM)
    loss = trained(input_ids=torch.tensor([ids[:8]]), labels=torch.tensor([ids[8:]])).loss

    with load(tmp_path) as model:
        (found,) = model.score([ScoreRequest(ids, 8)])

    assert sum(found.logprobs) == pytest.approx(-8 * loss.item(), abs=1e-2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PROMPT_TUNING"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PREFIX_TUNING"),
        (peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1), "ADAPTION_PROMPT"),
        (lora(task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "alora"),
        (lora(task_type="SEQ_CLS"), "an adapter for the task SEQ_CLS"),
    ],
)
def test_other_adapters_are_refused_before_any_weights_load(tmp_path, bases, config, message):
    config.base_model_name_or_path = bases[True]
    config.save_pretrained(tmp_path)
    (tmp_path / "adapter_model.safetensors").touch()

    with pytest.raises(InputError, match=message):
        find_language_model(str(tmp_path))


def test_embeddings_that_were_not_saved_are_not_made_up(tmp_path, bases):
    config = lora(modules_to_save=["embed_tokens"])
    train(tmp_path, bases[False], config, 2, save_embedding_layers=False)

    with pytest.raises(InputError, match="embeddings were not saved"):
        load(tmp_path)


def test_an_adapter_whose_weights_match_nothing_is_refused(tmp_path, bases):
    train(tmp_path, bases[True], lora())
    with zoo.weights_of(tmp_path, "adapter_model.safetensors") as weights:
        for name in list(weights):
            weights[f"_orig_mod.{name}"] = weights.pop(name)

    with pytest.raises(InputError, match="match no layer"):
        load(tmp_path)


def test_an_adapter_for_another_base_is_refused_with_the_cause(tmp_path, bases):
    train(tmp_path, tiny.make_model(tmp_path / "wide", hidden_size=64), lora())
    zoo.update_json(tmp_path / "adapter_config.json", base_model_name_or_path=bases[True])

    with pytest.raises(InputError, match=r"size mismatch.*q_proj.*base_model_name_or_path"):
        load(tmp_path)


def test_an_encoder_is_never_run_without_its_adapter(tmp_path, bases):
    train(tmp_path, bases[True], lora())

    with pytest.raises(InputError, match=r"--encoder: .* is an adapter"):
        load_pretrained(find_language_model(str(tmp_path)), AutoModel, "--encoder", "cpu", None)


@pytest.mark.parametrize(("name", "same"), [("plain", True), ("head", False)])
def test_runs_of_an_adapter_that_was_merged_wrongly_are_not_reused(tmp_path, bases, name, same):
    train(tmp_path, bases[True], ADAPTERS[name][0])

    found = find_language_model(str(tmp_path))

    assert (found.revision == f"{found.weights.revision}+{found.adapter.revision}") == same
