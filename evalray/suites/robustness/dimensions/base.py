"""What every dimension does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, ClassVar, Literal, NamedTuple

from evalray.hashing import derive_seed
from evalray.suites.robustness.dimensions.settings import DimensionSettings
from evalray.suites.robustness.dimensions.text import Example
from evalray.suites.robustness.dimensions.toolbox import AuxiliaryModels

Setting = Literal["malicious", "general"]


class Variant(NamedTuple):
    text: str
    degree_reached: float = 0.0
    # The tables, rules or kinds of addition that made it, sorted and joined by "+".
    source: str | None = None


@dataclass(frozen=True)
class VariantRequest:
    """For the variants of one prepared example at one degree."""

    example: Example
    degree: float
    attempts: int
    # From the run's seed and the example's id.
    seed: int


# For each (index of a request, texts), the index of the text that the victim does worst on.
Choose = Callable[[Sequence[tuple[int, Sequence[str]]]], Sequence[int]]


class Dimension(ABC):
    """Made and checked on the driver, then pickled to the workers, which load it."""

    # The first is used where the one asked for is not among them.
    settings: ClassVar[tuple[Setting, ...]] = ("general",)

    def __init__(
        self, name: str, setting: Setting, options: DimensionSettings, corpus: Sequence[str] = ()
    ) -> None:
        self.name = name
        self.setting = setting if setting in self.settings else self.settings[0]
        self.options = options
        self.identity: dict[str, Any] = {"setting": self.setting} | self.check(corpus)

    def check(self, corpus: Sequence[str]) -> dict[str, Any]:
        """Find what `load` needs, without weights, and return all that decides the variants.

        `corpus` is the data's first texts.
        """
        return {}

    def load(self, toolbox: AuxiliaryModels) -> None:  # noqa: B027
        """Load models and tables, once in each worker."""

    def prepare(self, texts: Sequence[str]) -> list[Example]:
        """The work that all degrees share."""
        return [Example(text) for text in texts]

    @abstractmethod
    def perturb(
        self, requests: Sequence[VariantRequest], choose: Choose | None = None
    ) -> list[list[Variant]]:
        """At least one variant for each request. Some may repeat, or equal the original."""

    def generators(self, request: VariantRequest) -> list[Random]:
        """One for each attempt, whatever the batch, the worker and the other degrees."""
        seed = derive_seed(request.seed, self.name, float(request.degree))
        return [Random(seed << 32 | attempt) for attempt in range(request.attempts)]


def joined(sources: set[str]) -> str | None:
    return "+".join(sorted(sources)) or None
