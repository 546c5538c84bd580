"""A checkpoint runs as it was saved, with all that matters of it, or is refused."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers

from evalray.errors import InputError
from evalray.methods import Message
from evalray.models import Decoding, GenerateRequest, ModelSettings, ScoreRequest, load_model
from evalray.models.backends import ModelSpec
from evalray.models.checkpoint import find_checkpoint
from evalray.models.pretrained import read_weights
from evalray.models.tokenizer import load_tokenizer
from tests import tiny
from tests.models.contract import reference, zoo

MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
QWEN_SIGHT = {"depth": 1, "num_heads": 2, "embed_dim": 16, "out_hidden_size": 32}
# As Gemma 3 has them from 4B up.
GEMMA = {"sliding_window": 4, "sliding_window_pattern": 2}
GEMMA |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
MULTIMODAL = {
    "gemma3": ("batched", GEMMA, {}),
    "mistral3": ("batched", {"model_type": "mistral"}, {"model_type": "pixtral"}),
    "llava": ("batched", {}, {}),
    "qwen2_vl": ("stepwise", MROPE, QWEN_SIGHT),
    "llama4": ("stepwise", {"num_local_experts": 2, "intermediate_size_mlp": 16}, {}),
}


def load(folder):
    return load_model(ModelSettings(model=str(folder), device="cpu"))


def read(folder, job, **options):
    kind = getattr(transformers, f"AutoModelFor{job}" if job else "AutoModel")
    return read_weights(find_checkpoint(str(folder)), kind, "--flag", "float32", **options)


def add_weights(folder, *names):
    with zoo.weights_of(folder) as weights:
        weights |= {name: torch.ones(2) for name in names}


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_checkpoint_runs_its_text_model(tmp_path, family):
    path, text, vision = MULTIMODAL[family]
    tiny.make_multimodal(tmp_path, family, text=text, vision=vision)
    stock = transformers.AutoModelForMultimodalLM.from_pretrained(tmp_path).eval()

    model, prompter = load(tmp_path)
    with model:
        prompts = [prompter.build(Message(tiny.prose(n, 3 + n)), "chat") for n in range(2)]
        requests = [GenerateRequest(prompt, Decoding(5)) for prompt in prompts]
        results, scored = model.generate(requests), ScoreRequest(prompts[0].ids)
        reference.assert_score(stock, scored, model.score([scored])[0])
        assert model.facts["path"] == path

    for request, result in zip(requests, results, strict=True):
        reference.assert_greedy(stock, prompter.tokenizer, request, result)


def test_reading_any_network_turns_off_cudnn_attention_for_every_thread(tiny_encoder):
    torch.backends.cuda.enable_cudnn_sdp(True)
    with ThreadPoolExecutor() as pool:
        pool.submit(read, tiny_encoder, "").result()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_processor_s_template_that_reads_only_parts_gets_the_text(tmp_path):
    parts = "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    tiny.make_model(tmp_path, tokenizer=tiny.make_tokenizer(chat_template=None))
    template = {"chat_template": tiny.CHATML.replace("{{ m.content }}", parts)}
    (tmp_path / "chat_template.json").write_text(json.dumps(template))

    prompt = load_tokenizer(str(tmp_path)).chat(Message("Where?", "Be brief."))

    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\nWhere?<|im_end|>" in prompt.text


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
        ("gpt_neox", ["gpt_neox.layers.0.attention.rotary_emb.inv_freq"]),
        ("llama", ["model.layers.0.self_attn.rotary_emb.cos_cached", "v_head.summary.weight"]),
        ("llama", ["vision_tower.blocks.0.weight", "model.mm_projector.0.weight"]),
        ("llama", ["model.mtp_layers.0.norm.weight", "model.layers.2.eh_proj.weight"]),
        ("llama", ["model.layers.0.self_attn.k_scale"]),
    ],
)
def test_harmless_leftovers_are_passed_over(tmp_path, family, names):
    tiny.make_model(tmp_path, family, num_nextn_predict_layers=1)
    wanted = read(tmp_path, "CausalLM").state_dict()
    add_weights(tmp_path, *names)

    torch.testing.assert_close(read(tmp_path, "CausalLM").state_dict(), wanted)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.2.mlp.up_proj.weight",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "lm_head.bias",
        "score.weight",
    ],
)
def test_other_leftovers_are_refused(tmp_path, name):
    add_weights(tiny.make_model(tmp_path), name)

    with pytest.raises(InputError, match=rf"would go unused, such as {name}\. Check"):
        load(tmp_path)


def test_an_encoder_may_leave_a_head_and_later_layers_but_no_part_of_a_layer(tmp_path):
    tiny.make_classifier(tmp_path, ["no", "yes"])
    assert len(read(tmp_path, "", num_hidden_layers=1).encoder.layer) == 1

    add_weights(tmp_path, "bert.encoder.layer.0.output.dense.weight_scale")
    for job in ("", "SequenceClassification"):
        with pytest.raises(InputError, match=r"--flag: .* is quantised"):
            read(tmp_path, job)


def test_a_method_of_quantising_that_transformers_lacks_is_refused(tmp_path):
    tiny.make_model(tmp_path)
    zoo.update_json(tmp_path / "config.json", quantization_config={"quant_method": "harbour"})

    with pytest.raises(InputError, match=r"the method harbour.*that it was made from"):
        load(tmp_path)


def test_a_weight_of_another_shape_is_named(tmp_path):
    tiny.make_model(tmp_path)
    zoo.update_json(tmp_path / "config.json", intermediate_size=48)

    with pytest.raises(InputError, match=r"down_proj.weight in the shape \[32, 64\]"):
        load(tmp_path)


@pytest.mark.parametrize("named", [True, False])
def test_a_masked_model_is_no_language_model(tmp_path, named):
    config = transformers.AutoConfig.from_pretrained(tiny.make_encoder(tmp_path))
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    if not named:
        zoo.update_json(tmp_path / "config.json", architectures=None)

    with pytest.raises(InputError, match="is a BertForMaskedLM" if named else "those after them"):
        load(tmp_path)
    assert read(tmp_path, "MaskedLM").cls


@pytest.mark.parametrize(
    ("config", "file", "message"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "none", "is a LlamaForSequence"),
        ({"use_bidirectional_attention": True}, "none", "see those after them"),
        ({}, "modules.json", "a sentence encoder"),
    ],
)
def test_a_decoder_trained_for_another_job_is_refused_at_once(tmp_path, config, file, message):
    zoo.update_json(Path(tiny.make_model(tmp_path), "config.json"), **config)
    (tmp_path / file).touch()

    with pytest.raises(InputError, match=message):
        ModelSpec.find(ModelSettings(model=str(tmp_path)))


def test_a_tagger_is_no_classifier_though_its_weights_fit(tmp_path):
    tiny.make_classifier(tmp_path, ["O", "PERSON"])
    zoo.update_json(tmp_path / "config.json", architectures=["BertForTokenClassification"])

    with pytest.raises(InputError, match="Give a classifier of whole texts"):
        read(tmp_path, "SequenceClassification")


@pytest.mark.parametrize(("marker", "same"), [("<think>", True), ("[THINK]", False)])
def test_runs_whose_thinking_was_graded_are_not_reused(tmp_path, marker, same):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens([marker], special_tokens=True)
    folder = tiny.make_model(tmp_path, tokenizer=tokenizer)
    plain = find_checkpoint(folder).revision

    assert (ModelSpec.find(ModelSettings(model=folder)).revision == plain) == same


@pytest.mark.pretrained
def test_an_old_checkpoint_with_attention_masks_loads():
    assert read("distilbert/distilgpt2", "CausalLM").config.model_type == "gpt2"
