"""The models that dimensions and validity measures share in a worker."""

from typing import TYPE_CHECKING

from evalray.errors import InputError
from evalray.models.checkpoint import Checkpoint, find_checkpoint

if TYPE_CHECKING:
    from evalray.suites.robustness.dimensions.embedding import Embedder


class Toolbox:
    def __init__(self, device: str = "cpu", threads: int | None = None) -> None:
        self.device = device
        self.threads = threads
        self._embedders: dict[str, Embedder] = {}

    def embedder(self, checkpoint: Checkpoint) -> "Embedder":
        from evalray.suites.robustness.dimensions.embedding import Embedder

        if checkpoint.revision not in self._embedders:
            self._embedders[checkpoint.revision] = Embedder(checkpoint, self.device, self.threads)
        return self._embedders[checkpoint.revision]


def find_model(model: str, flag: str) -> Checkpoint:
    try:
        return find_checkpoint(model)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None
