"""Tiny random-weight models with a real byte-level tokenizer."""

import random
from functools import cache

WORDS = """
the a of and to in harbour ferry council lamp river bridge market winter stone keeper voted
crossed opened carried painted said seven twelve old grey northern quiet school baker valley
tower season crates pears ladder noon quay herring stripe terrace
""".split()  # noqa: SIM905

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    # Large enough that outputs depend on the context and near-ties are rare.
    "initializer_range": 0.3,
}


def prose(seed, words):
    generator = random.Random(seed)
    return " ".join(generator.choice(WORDS) for _ in range(words))


@cache
def _trained_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=512,
        special_tokens=["<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([prose(0, 3000)], trainer)
    return core.to_str()


def make_tokenizer(chat_template=CHATML, adds_start=False):
    from tokenizers import Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer.from_str(_trained_tokenizer())
    if adds_start:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = chat_template
    return tokenizer


def make_model(folder, family="llama", tokenizer=None, seed=0, **config):
    """Save a model of a transformers `model_type`, and return the folder as a string."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    tokenizer = tokenizer or make_tokenizer()
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    sizes = dict(SIZES)
    if family in ("gpt2", "gpt_neox", "opt", "bloom"):
        del sizes["num_key_value_heads"]
    if family == "t5":
        sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 2, "num_heads": 4}
        ids |= {"pad_token_id": 0, "decoder_start_token_id": 0}
    torch.manual_seed(seed)
    kind = AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM
    kind.from_config(AutoConfig.for_model(family, **sizes | ids | config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_multimodal(folder, family, tokenizer=None, text=None, vision=None):
    import torch
    from transformers import AutoConfig, AutoModelForMultimodalLM

    tokenizer = tokenizer or make_tokenizer()
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    sight = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sight |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    text = SIZES | ids | {"head_dim": 8} | (text or {})
    config = AutoConfig.for_model(family, text_config=text, vision_config=sight | (vision or {}))
    torch.manual_seed(0)
    AutoModelForMultimodalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_encoder(folder):
    import torch
    from transformers import BertConfig, BertModel

    tokenizer = make_tokenizer(chat_template=None, adds_start=True)
    sizes = {key: value for key, value in SIZES.items() if key != "num_key_value_heads"}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_classifier(folder, labels, seed=0, window=64, family="bert"):
    """A sequence classifier whose tokenizer writes pairs as BERT's does."""
    import torch
    from tokenizers import processors
    from transformers import AutoConfig, AutoModelForSequenceClassification

    tokenizer = make_tokenizer(chat_template=None)
    tokenizer.add_special_tokens({"pad_token": "<pad>", "mask_token": "<mask>"})
    tokenizer.cls_token, tokenizer.sep_token = "<s>", "</s>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 1)]
    )
    tokenizer.model_max_length = window
    names = ["input_ids", "token_type_ids"] if family == "bert" else ["input_ids"]
    tokenizer.init_kwargs["model_input_names"] = [*names, "attention_mask"]
    sizes = {key: value for key, value in SIZES.items() if key != "num_key_value_heads"}
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    config = AutoConfig.for_model(family, **sizes | ids, id2label=dict(enumerate(labels)))
    torch.manual_seed(seed)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
