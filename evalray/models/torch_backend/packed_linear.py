"""Linear layers with weights in oneDNN's own layout. torch would repack them at every call."""

import os

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

# The layout is chosen for about this many rows, and serves any number.
_USUAL_ROWS = 64
# oneDNN and torch each keep the code made for the last 1,024 shapes, at about a megabyte apiece.
# Packed texts come in every length, so a long run would slowly fill both. Read at first use.
_KEPT_SHAPES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
        self._bias = bias
        self._lone_size = weight.shape[1] if weight.dtype == torch.bfloat16 else None

    def forward(self, rows: Tensor) -> Tensor:
        # oneDNN sums a lone row in another order, which in half precision is enough to make a
        # reply depend on what else is in the batch. So it is given that row twice.
        is_doubled = rows.numel() == self._lone_size and rows.ndim > 1
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            torch.cat((rows, rows)) if is_doubled else rows,
            self._packed,
            self._bias,
            "none",
            [],
            "",
        )
        return product[:1] if is_doubled else product


def pack_linear_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Does nothing where oneDNN has no fast code for this processor and type."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if not (is_x86 and torch.backends.mkldnn.is_available()):
        return
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if dtype == torch.float32 or (dtype == torch.bfloat16 and has_bfloat16):
        for name, value in _KEPT_SHAPES.items():
            os.environ.setdefault(name, value)
        _pack_children(model)


def _pack_children(parent: nn.Module) -> None:
    for name, layer in parent.named_children():
        if type(layer) is nn.Linear:
            setattr(parent, name, PackedLinear(layer.weight.data, layer.bias))
        elif type(layer) is Conv1D:
            setattr(parent, name, PackedLinear(layer.weight.data.T, layer.bias))
        elif type(layer) is NewGELUActivation:
            # The same function, in one pass over the rows instead of eight.
            setattr(parent, name, nn.GELU("tanh"))
        # An adapter's layers read their weights directly.
        elif not type(layer).__module__.startswith("peft."):
            _pack_children(layer)
