"""A DeBERTa-v3 classifier on the CPU, without the work that its logits do not need.

transformers projects the table of relative positions again in every layer of every call, computes
on padding, and takes every token through the last layer though only the first is read.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from evalray.models.torch_backend.packed_linear import pack_linear_layers


def suits(network: Any) -> bool:
    config = network.config
    return (
        type(network).__name__ == "DebertaV2ForSequenceClassification"
        and (network.device.type, network.dtype) == ("cpu", torch.float32)
        and config.relative_attention
        and getattr(config, "share_att_key", False)
        and set(config.pos_att_type or ()) == {"c2p", "p2c"}
        and not getattr(config, "conv_kernel_size", 0)
    )


@dataclass(frozen=True)
class _Output:
    logits: Tensor


class LeanDeberta:
    """Called like the network that it takes over, with rows padded on the right."""

    def __init__(self, network: Any) -> None:
        self._network, self.config, self.device = network, network.config, network.device
        self._encoder = network.deberta.encoder
        self._heads: int = self.config.num_attention_heads
        with torch.inference_mode():
            table = self._encoder.get_rel_embedding()
            self._positions = [
                (self._split(own.query_proj(table)), self._split(own.key_proj(table)))
                for own in (layer.attention.self for layer in self._encoder.layer)
            ]
        self._span = len(table) // 2
        pack_linear_layers(self._encoder.layer, torch.float32)

    def __call__(self, attention_mask: Tensor, **inputs: Tensor) -> _Output:
        padded = self._network.deberta.embeddings(mask=attention_mask, **inputs)
        places = (self._encoder.get_rel_pos(padded)[0] + self._span).clamp(0, 2 * self._span - 1)
        hidden, lengths = padded[attention_mask.bool()], attention_mask.sum(1)
        firsts, sizes = lengths.cumsum(0) - lengths, lengths.tolist()
        for layer, positions in zip(self._encoder.layer, self._positions, strict=True):
            own, is_last = layer.attention.self, layer is self._encoder.layer[-1]
            keys, values = own.key_proj(hidden).split(sizes), own.value_proj(hidden).split(sizes)
            hidden = hidden[firsts] if is_last else hidden
            queries = own.query_proj(hidden).split(1 if is_last else sizes)
            rows = zip(queries, keys, values, strict=True)
            mixed = torch.cat([self._attend(row, positions, places) for row in rows])
            hidden = layer.attention.output(mixed, hidden)
            hidden = layer.output(layer.intermediate(hidden), hidden)
        return _Output(self._network.classifier(self._network.pooler(hidden[:, None])))

    def _attend(
        self, row: tuple[Tensor, Tensor, Tensor], positions: tuple[Tensor, Tensor], places: Tensor
    ) -> Tensor:
        query, key, value = map(self._split, row)
        places = places[: query.shape[1], : key.shape[1]]
        low, high = int(places[0, -1]), int(places[-1, 0]) + 1
        asking, asked = (table[:, low:high].mT for table in positions)
        places = (places - low).expand(self._heads, -1, -1)
        # Content to position, and position to content.
        bias = (query @ asked).gather(2, places)
        bias += (key @ asking).gather(2, places.mT).mT
        scale = (3 * query.shape[2]) ** -0.5
        mixed = scaled_dot_product_attention(
            query[None], key[None], value[None], bias.mul_(scale)[None], scale=scale
        )
        return mixed[0].transpose(0, 1).flatten(1)

    def _split(self, rows: Tensor) -> Tensor:
        """[heads, rows, size]."""
        return rows.view(len(rows), self._heads, -1).transpose(0, 1)
