"""Dimensions as a worker gets them, and a tiny masked language model."""

import cloudpickle

from evalray.suites.robustness.dimensions import (
    AuxiliaryModels,
    DimensionSettings,
    VariantRequest,
    find_dimension,
)

TOOLBOX = AuxiliaryModels("cpu", 1)
REVIEW = (
    "The film is a quiet, beautiful story about two old friends who watched the river change, "
    "and it never feels long."
)


def make(name, setting="general", corpus=(), **options):
    found = find_dimension(name, setting, DimensionSettings.parse(options), corpus)
    dimension = cloudpickle.loads(cloudpickle.dumps(found))
    dimension.load(TOOLBOX)
    return dimension


def variants(dimension, text, degree, attempts=5, seed=0, choose=None):
    [example] = dimension.prepare([text])
    [made] = dimension.perturb([VariantRequest(example, degree, attempts, seed)], choose)
    return made


def replacements(dimension, text, attempts=200):
    """All that each word of the text became."""
    found = {word: set() for word in text.split()}
    for variant in variants(dimension, text, 1.0, attempts):
        for old, new in zip(text.split(), variant.text.split(), strict=True):
            found[old] |= {new} - {old}
    return found


def make_masked_lm(folder):
    import torch
    from transformers import BertConfig, BertForMaskedLM, BertTokenizer

    words = REVIEW.lower().replace(",", "").replace(".", "").split()
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", ".", "##s", "##ing", "not"]
    tokens += dict.fromkeys([*words, "young", "new", "short", "ugly", "good", "bad"])
    tokens += ["movie", "films", "picture", "cinema", "tale", "narrative"]
    tokenizer = BertTokenizer({token: number for number, token in enumerate(tokens)})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(
        vocab_size=len(tokens),
        num_hidden_layers=1,
        max_position_embeddings=48,
        initializer_range=0.5,
        **sizes,
    )
    torch.manual_seed(0)
    BertForMaskedLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
