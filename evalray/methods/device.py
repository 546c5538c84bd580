"""Moving numbers between the host and the device that holds the logits.

Each time that the host waits for a GPU, the GPU then idles until it is given more work. So uploads
do not wait, and downloads wait together.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from evalray.hashing import BITS, keyed_bits, keyed_states, keyed_uniform


def upload(integers: ArrayLike, beside: Tensor) -> Tensor:
    """The integers as an int64 tensor on the device of `beside`."""
    tensor = torch.from_numpy(np.asarray(integers, np.int64))
    # Only a copy from pinned memory is sure not to wait.
    return tensor if beside.is_cpu else tensor.pin_memory().to(beside.device, non_blocking=True)


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy one device's tensors to the host. Copies are made in order, so only the last waits."""
    early = [tensor.to("cpu", non_blocking=True) for tensor in tensors[:-1]]
    return early + [tensor.cpu() for tensor in tensors[-1:]]


def uniform(seeds: Sequence[int], steps: Sequence[int], keys: Tensor, purpose: str) -> Tensor:
    """The numbers of `keyed_uniform`, computed on the device that holds the keys."""
    if keys.is_cpu:
        return torch.from_numpy(keyed_uniform(seeds, steps, keys.numpy(), purpose))
    bits: Tensor = keyed_bits(upload(keyed_states(seeds, steps, purpose), keys), keys)
    return (bits.double() + 0.5) / 2.0**BITS
