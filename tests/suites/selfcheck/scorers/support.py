"""The golden cases, and tiny models that are made once for all the scorers' tests."""

import json
from pathlib import Path

import pytest

from evalray.suites.selfcheck.scorers import Access, ModelCache, Passage, parse_scorer
from tests import tiny

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())
TEXT = GOLDEN["text"]
BIOGRAPHY = Passage(TEXT["passage"], tuple(TEXT["sentences"]), tuple(TEXT["sampled_passages"]))
LABELS = ("contradiction", "entailment", "neutral")
DEBERTA_V3 = {
    "relative_attention": True,
    "share_att_key": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 16,
    "position_biased_input": False,
    "norm_rel_ebd": "layer_norm",
    "pooler_hidden_size": 32,
}


def passage(seed=0, sentences=3, samples=3, words=6):
    def text(*key):
        return [f"{tiny.prose(str((seed, *key, at)), words + at)}." for at in range(sentences)]

    others = tuple(" ".join(text(at)) for at in range(samples))
    return Passage(" ".join(text()), tuple(text()), others, seed=seed)


def load(spec, **access):
    return parse_scorer(spec).find(Access(**access)).load(ModelCache())


def score(spec, one, **access):
    shelf = ModelCache()
    try:
        return parse_scorer(spec).find(Access(**access)).load(shelf)([one])[0]
    finally:
        shelf.close()


class Models:
    def __init__(self, folder):
        import torch
        import transformers

        self.nli = tiny.make_classifier(folder / "nli", LABELS, window=128)
        pairs = transformers.AutoTokenizer.from_pretrained(self.nli)
        sizes = {key: value for key, value in tiny.SIZES.items() if key != "num_key_value_heads"}

        def save(name, kind, family, **more):
            ids = {"vocab_size": len(pairs), "pad_token_id": pairs.pad_token_id}
            torch.manual_seed(0)
            config = transformers.AutoConfig.for_model(family, **sizes | ids | more)
            getattr(transformers, f"AutoModelFor{kind}").from_config(config).save_pretrained(
                folder / name
            )
            pairs.save_pretrained(folder / name)
            return str(folder / name)

        classes = dict(enumerate(LABELS))
        self.encoder = save("encoder", "MaskedLM", "roberta", num_hidden_layers=3)
        self.deberta = save(
            "deberta", "SequenceClassification", "deberta-v2", id2label=classes, **DEBERTA_V3
        )
        long = {"attention_window": 8, "sep_token_id": 1}
        self.answerable = save("able", "SequenceClassification", "longformer", num_labels=1, **long)
        # Longformer finds the question by the three separators of a pair.
        from tokenizers import processors

        pairs.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 1)]
        )
        self.choice = save("choice", "MultipleChoice", "longformer", **long)
        plain = tiny.make_tokenizer(chat_template=None)
        self.t5 = tiny.make_model(folder / "t5", "t5", plain)
        plain.add_special_tokens({"sep_token": "<sep>"})
        self.trained_t5 = tiny.make_model(folder / "trained", "t5", plain)


_MADE = []


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    if not _MADE:
        _MADE.append(Models(tmp_path_factory.mktemp("scorers")))
    return _MADE[0]
