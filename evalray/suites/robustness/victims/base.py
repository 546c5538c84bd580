"""What the suite asks of the model under test, which RobTest calls the victim."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from evalray.suites.base import Worker

# One text, or a pair in the data's order.
Query = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Prediction:
    # None where the query failed, or a reply names no class.
    label: str | None = None
    # Logits or log-probabilities, by class.
    scores: Mapping[str, float] | None = None
    # The model did not read the end of the text.
    is_cut: bool = False
    reply: str | None = None
    error: str | None = None
    # None where the model writes no reply.
    refused: bool | None = None

    @classmethod
    def of(
        cls, classes: Sequence[str], scores: Sequence[float], is_cut: bool = False
    ) -> "Prediction":
        by_class = dict(zip(classes, scores, strict=True))
        return cls(max(by_class, key=by_class.__getitem__), by_class, is_cut)


def query_of(text: str, other_text: str | None, side: str) -> Query:
    """`text` is the side that is perturbed."""
    if other_text is None:
        return (text,)
    return (other_text, text) if side == "second" else (text, other_text)


class Victim(ABC):
    """Made in the driver, where it loads no weights. Once loaded, threads may share it."""

    kind: ClassVar[str]
    # In the order of their numbers.
    classes: tuple[str, ...]
    revision: str
    # What takes a word's place when its saliency is measured. Nothing deletes the word.
    mask = ""

    @abstractmethod
    def load(self, worker: Worker) -> dict[str, str]:
        """Returns facts for the manifest."""

    @abstractmethod
    def classify(self, queries: Sequence[Query]) -> list[Prediction]: ...

    def identity(self) -> dict[str, Any]:
        return {"model": self.revision, "classes": list(self.classes)}

    def token_counter(self) -> Callable[[Query], int]:
        """Works before `load`, and counts 0 where no tokenizer is at hand."""
        return lambda query: 0

    def close(self) -> None:  # noqa: B027
        """Free what `load` took."""
