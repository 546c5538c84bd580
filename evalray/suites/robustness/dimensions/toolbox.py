"""The models that dimensions and validity measures share in a worker."""

from evalray.models.checkpoint import Checkpoint
from evalray.models.settings import Device
from evalray.suites.robustness.dimensions.embedding import Embedder
from evalray.suites.robustness.dimensions.tagging import Tagger


class AuxiliaryModels:
    def __init__(self, device: Device = "cpu", threads: int | None = None) -> None:
        self.device: Device = device
        self.threads = threads
        self._embedders: dict[str, Embedder] = {}
        self._taggers: dict[str | None, Tagger] = {}

    def embedder(self, checkpoint: Checkpoint) -> Embedder:
        if checkpoint.revision not in self._embedders:
            self._embedders[checkpoint.revision] = Embedder(checkpoint, self.device, self.threads)
        return self._embedders[checkpoint.revision]

    def tagger(self, parser: str | None) -> Tagger:
        if parser not in self._taggers:
            self._taggers[parser] = Tagger(parser)
        return self._taggers[parser]
