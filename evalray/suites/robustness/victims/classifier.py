"""A Hugging Face sequence classifier as the victim."""

from collections.abc import Callable, Sequence
from typing import Any

from evalray.errors import InputError
from evalray.models.classifier import ClassifierSpec
from evalray.models.pretrained import load_tokenizer, window_of
from evalray.models.torch_backend.cpu.linear import pack_linear_layers
from evalray.suites.base import Worker
from evalray.suites.robustness.labels import listed
from evalray.suites.robustness.settings import RobustnessSettings
from evalray.suites.robustness.victims.base import Prediction, Query, Victim

# The same logits with less work, from the BERT-like classifiers whose insides are known.

_LIKE_BERT = ("bert", "roberta", "xlm-roberta", "camembert", "electra")


def take_shortcuts(network: Any, needs_gradients: bool) -> None:
    family = network.config.model_type
    # Code that comes with a model may pool in a way of its own.
    if not type(network).__module__.startswith("transformers.models."):
        return
    if family == "distilbert":
        after_attention = network.base_model.transformer.layer[-1].sa_layer_norm
    elif family in _LIKE_BERT and not network.config.chunk_size_feed_forward:
        after_attention = network.base_model.encoder.layer[-1].attention.output
    else:
        return
    # The head reads the first token only, so the last layer's feed-forward part needs no other.
    after_attention.register_forward_pre_hook(lambda _, inputs: tuple(one[:, :1] for one in inputs))
    if network.device.type == "cpu" and not needs_gradients:
        pack_linear_layers(network, network.dtype)


# No token is this long, so what lies beyond is not worth tokenizing.
_CHARACTERS_A_TOKEN = 100


class ClassifierVictim(Victim):
    kind = "classifier"

    def __init__(self, spec: ClassifierSpec, settings: RobustnessSettings) -> None:
        self._spec, self._settings, names = spec, settings, settings.label
        # An encoder-decoder reads the text twice, so no word has a share of its own.
        self.has_gradients = not spec.checkpoint.is_encoder_decoder
        self.classes, self.revision = tuple(names or spec.labels), spec.checkpoint.revision
        model, own = spec.checkpoint.name, spec.labels
        problem = spec.checkpoint.config.get("problem_type")
        if len(own) < 2 or problem in ("regression", "multi_label_classification"):
            raise InputError(
                f"'{model}' gives scores that are not a choice of one class among several. Write "
                "a function that turns them into a label, and give it as -m module:function."
            )
        if len(self.classes) != len(own):
            raise InputError(
                f"'{model}' has {len(own)} classes, {listed(own)}, and --label names "
                f"{len(names)}. Give one --label for each, in that order, or none."
            )
        if len(set(self.classes)) < len(own):
            raise InputError(f"'{model}' has two classes of one name. Name each with --label.")

    def load(self, worker: Worker) -> dict[str, str]:

        self.classifier = self._spec.load(worker.device, worker.threads, self._settings.dtype)
        tokenizer = self.classifier.tokenizer
        self.classifier.window = self._window(tokenizer)
        # GPT-2's unknown token is also its end token, at which a classifier stops reading.
        unknown = tokenizer.unk_token if tokenizer.unk_token != tokenizer.eos_token else None
        self.mask = tokenizer.mask_token or unknown or ""
        dtype = str(self.classifier.network.dtype).removeprefix("torch.")
        take_shortcuts(self.classifier.network, self._settings.mode == "gradient")
        return {"backend": "torch", "device": worker.device, "dtype": dtype}

    def classify(self, queries: Sequence[Query]) -> list[Prediction]:
        size = self._settings.batch_size or len(queries) or 1
        batches = (queries[start : start + size] for start in range(0, len(queries), size))
        return [answer for batch in batches for answer in self._classify(batch)]

    def _classify(self, queries: Sequence[Query]) -> list[Prediction]:
        room = self.classifier.window * _CHARACTERS_A_TOKEN
        sides = ([text[:room] for text in side] for side in zip(*queries, strict=True))
        logits, cut = self.classifier.logits(*sides)
        return [
            Prediction.of(self.classes, row, is_cut or max(map(len, query)) > room)
            for query, row, is_cut in zip(queries, logits.tolist(), cut.tolist(), strict=True)
        ]

    def token_counter(self) -> Callable[[Query], int]:
        tokenizer = load_tokenizer(self._spec.checkpoint, self._spec.flag)
        cutting = {"truncation": True, "max_length": self._window(tokenizer)}
        return lambda query: len(tokenizer(*query, **cutting)["input_ids"])

    def _window(self, tokenizer: Any) -> int:
        own = window_of(self._spec.checkpoint, tokenizer)
        return min(own, self._settings.max_model_len or own)
