"""Moving numbers between the host and the device that holds the logits.

Each time that the host waits for a GPU, the GPU then idles until it is given more work. So uploads
do not wait, and downloads wait together.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from evalray.hashing import BITS, keyed_bits, keyed_states


def upload(integers: ArrayLike, beside: Tensor) -> Tensor:
    """The integers as an int64 tensor on the device of `beside`."""
    tensor = torch.from_numpy(np.asarray(integers, np.int64))
    # Only a copy from pinned memory is sure not to wait.
    return tensor if beside.is_cpu else tensor.pin_memory().to(beside.device, non_blocking=True)


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy one device's tensors to the host. Copies are made in order, so only the last waits."""
    early = [tensor.to("cpu", non_blocking=True) for tensor in tensors[:-1]]
    return early + [tensor.cpu() for tensor in tensors[-1:]]


def uniform(seeds: Sequence[int], steps: Sequence[int], keys: Tensor, *purposes: str) -> Tensor:
    """For each purpose the numbers of `keyed_uniform`, made on the device that holds the keys."""
    states = keyed_states(seeds, steps, purposes)
    if keys.is_cpu:
        bits = torch.from_numpy(keyed_bits(states, keys.numpy()))
    else:
        bits = keyed_bits(upload(states, keys), keys)
    return bits.double().add_(0.5).div_(2.0**BITS)
