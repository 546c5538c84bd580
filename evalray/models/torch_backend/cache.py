"""Keys and values in fixed slots, written in place."""

from torch import Tensor
from torch.nn.functional import pad


class SlotCache:
    """Per layer, one tensor of [keys or values, slot, head, position, dimension].

    A layer is allocated at its first use, so it takes that layer's device, type and shape.
    """

    def __init__(self, slots: int, width: int) -> None:
        self.slots, self.width = slots, width
        self.layers: dict[int, Tensor] = {}
        # A plan may interleave this many positions, which can then be copied only together.
        self.grain = 1

    def layer(self, index: int, like: Tensor) -> Tensor:
        if index not in self.layers:
            _, heads, _, size = like.shape
            self.layers[index] = like.new_empty(2, self.slots, heads, self.width, size)
        return self.layers[index]

    def copy(self, source: int, target: int) -> None:
        for layer in self.layers.values():
            layer[:, target] = layer[:, source]

    def lend(self, source: int, targets: list[int], length: int) -> None:
        """Begin the targets with the source's first `length` positions."""
        length = -(-length // self.grain) * self.grain
        for layer in self.layers.values():
            start = layer[:, source, :, :length]
            # A masked NaN, from the source's own tokens or the slot's last user, spoils a product.
            layer[:, targets] = pad(start, (0, 0, 0, self.width - length))[:, None]

    def resize(self, slots: int, width: int, live: int) -> None:
        """Keep the first `live` slots. Layer by layer, so that memory never doubles."""
        kept = min(width, self.width)
        for index in list(self.layers):
            old = self.layers[index]
            new = old.new_empty(2, slots, old.shape[2], width, old.shape[4])
            new[:, :live, :, :kept] = old[:, :live, :, :kept]
            new[:, :live, :, kept:] = 0
            self.layers[index] = new
        self.slots, self.width = slots, width


class Scratch(SlotCache):
    """For sequences that are read in one call and not continued: all layers use one tensor."""

    def layer(self, index: int, like: Tensor) -> Tensor:
        return super().layer(like.device.index or 0, like)
