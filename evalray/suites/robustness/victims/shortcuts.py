"""The same logits with less work, from the BERT-like classifiers whose insides are known."""

from typing import Any

from evalray.models.torch_backend.cpu.linear import pack_linear_layers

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
