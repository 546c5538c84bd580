"""Tiny models, each with quirks that real checkpoints have."""

import json
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests import tiny

# vLLM's attention wants heads of at least 32 numbers.
SIZES = {"hidden_size": 128, "initializer_range": 0.15, "max_position_embeddings": 256}
CONTEXT = SIZES["max_position_embeddings"]
FAMILIES = ("llama", "qwen", "gemma", "gpt2")

DROPS_SYSTEM = tiny.CHATML.replace("in messages", "in messages if m.role != 'system'")
REJECTS_SYSTEM = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No system role.') }}{% endif %}"
    "{{ bos_token }}" + tiny.CHATML
)
# Each of these tokens is followed by the next, whatever came before.
SCRIPTS = (
    ("\n", " harbour", " ferry", "<|im_end|>", " old", " grey", " old"),
    (" stone", " keeper", "</s>", " old"),
    (" voted", " twelve", "<|im_start|>", " old"),
    ("<think>", " lamp", " river", "</think>", " bridge", " market", " noon", "<|im_end|>"),
    (" quiet", "<think>"),
)
NAN_WORD = " tower"

REMOTE_CODE = """
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel

Path({mark!r}).touch()


class HarbourConfig(LlamaConfig):
    model_type = "harbour"


class HarbourBody(LlamaModel):
    config_class = HarbourConfig

    def __init__(self, config):
        super().__init__(config)


class HarbourModel(LlamaForCausalLM):
    config_class = HarbourConfig
"""


@contextmanager
def weights_of(folder, name="model.safetensors"):
    weights = load_file(Path(folder, name))
    yield weights
    save_file(weights, Path(folder, name), {"format": "pt"})


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def llama(folder):
    """The tokenizer adds a start token, and so does the template."""
    tokenizer = tiny.make_tokenizer("{{ bos_token }}" + tiny.CHATML, adds_start=True)
    tiny.make_model(folder, "llama", tokenizer, **SIZES)


def qwen(folder):
    """No start token, a template that drops system turns, and padding that wins every choice."""
    tokenizer = tiny.make_tokenizer(DROPS_SYSTEM)
    size = len(tokenizer)
    tiny.make_model(folder, "qwen3", tokenizer, **SIZES, head_dim=32, vocab_size=size + 64)
    with weights_of(folder) as weights:
        weights["lm_head.weight"][size:] *= 4


def gemma(folder):
    """A sliding window in one layer of two, and a template that rejects system turns."""
    tiny.make_model(
        folder,
        "gemma3_text",
        tiny.make_tokenizer(REJECTS_SYSTEM, adds_start=True),
        **SIZES,
        head_dim=32,
        query_pre_attn_scalar=32,
        sliding_window=16,
        layer_types=["sliding_attention", "full_attention"],
    )
    with weights_of(folder) as weights:
        # With tied embeddings a random Gemma would only repeat its last token.
        weights["model.norm.weight"][::2] = -2


def gpt2(folder):
    """No template, no pad token, and learned positions."""
    tiny.make_model(folder, "gpt2", tiny.make_tokenizer(chat_template=None), **SIZES)


def t5(folder):
    tiny.make_model(folder, "t5", tiny.make_tokenizer(chat_template=None))


def opinionated(folder):
    """The Llama, with decoding defaults of its own."""
    llama(folder)
    update_json(
        folder / "generation_config.json",
        do_sample=True,
        temperature=0.1,
        top_k=1,
        top_p=0.1,
        repetition_penalty=50.0,
        no_repeat_ngram_size=1,
        max_new_tokens=2,
        suppress_tokens=list(range(4, 200)),
    )


def scripted(folder):
    """Follows SCRIPTS. Its tokenizer, config and generation config each name one end id."""
    template = tiny.CHATML + "{% if enable_thinking %}<think>{% endif %}"
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.add_tokens(["<think>", "</think>"])

    def id_of(word):
        (token,) = tokenizer.encode(word)
        return token

    tiny.make_model(folder, "llama", tokenizer, **SIZES, eos_token_id=id_of("<|im_start|>"))
    update_json(folder / "generation_config.json", eos_token_id=[id_of("<|im_end|>")])
    with weights_of(folder) as weights:
        for name, weight in weights.items():
            if "o_proj" in name or "down_proj" in name or "lm_head" in name:
                weight.zero_()
        embeddings = weights["model.embed_tokens.weight"]
        for word, following in {pair for script in SCRIPTS for pair in pairwise(script)}:
            weights["lm_head.weight"][id_of(following)] += embeddings[id_of(word)]
        embeddings[id_of(NAN_WORD)] = torch.nan


def adapter(folder, **options):
    """LoRA on the Llama."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    llama(folder / "base")
    options = {"target_modules": ["q_proj", "v_proj", "down_proj"]} | options
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(folder / "base"), LoraConfig(r=4, **options)
    )
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.3)
    model.save_pretrained(folder)


def remote_code(folder):
    """The Llama under a type that only its own code knows. That code leaves a file, `ran`."""
    llama(folder)
    (folder / "harbour.py").write_text(REMOTE_CODE.format(mark=str(folder / "ran")))
    classes = {
        "AutoConfig": "harbour.HarbourConfig",
        "AutoModel": "harbour.HarbourBody",
        "AutoModelForCausalLM": "harbour.HarbourModel",
    }
    update_json(folder / "config.json", model_type="harbour", auto_map=classes)
