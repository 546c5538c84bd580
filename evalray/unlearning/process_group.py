"""One worker's place among those that train together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        """Whether this is the worker that writes the log and the model."""
        return self.rank == 0

    def parts(self, batch: Sequence[T], most: int) -> Iterator[Sequence[T]]:
        """This worker's share of a batch. All get as many parts, so some parts may be empty."""
        for start in range(0, len(batch), most * self.size):
            yield batch[start : start + most * self.size][self.rank :: self.size]

    def all_reduce(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor with its sum over the workers."""
        if self.size > 1:
            for work in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()

    def barrier(self) -> None:
        if self.size > 1:
            distributed.barrier()
