"""What every dimension does, and the base of those that rewrite a whole text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, ClassVar, Literal, NamedTuple

from evalray.hashing import derive_seed
from evalray.models.checkpoint import Checkpoint
from evalray.models.pretrained import find_auxiliary
from evalray.models.settings import Device
from evalray.suites.robustness.dimensions.auxiliary import Embedder
from evalray.suites.robustness.dimensions.lexicon import Tagger
from evalray.suites.robustness.dimensions.settings import DimensionSettings
from evalray.suites.robustness.dimensions.text import Example

Setting = Literal["malicious", "general"]

# For each (index of a request, texts), the index of the text that the victim does worst on.
Choose = Callable[[Sequence[tuple[int, Sequence[str]]]], Sequence[int]]


class AuxiliaryModels:
    """The models that dimensions and validity measures share in one worker, on its `device`."""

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


class Variant(NamedTuple):
    """A perturbed text, and the degree that it really reached."""

    text: str
    degree_reached: float = 0.0
    # The tables, rules or kinds of addition that made it, sorted and joined by "+".
    source: str | None = None


@dataclass(frozen=True)
class VariantRequest:
    """Asks for `attempts` variants of one prepared example at one degree."""

    example: Example
    degree: float
    attempts: int
    # From the run's seed and the example's id.
    seed: int


class Dimension(ABC):
    """The base of every way to perturb a text.

    It is made and checked in the driver, then pickled to the workers, which load it. One thread at
    a time uses it. For one of your own, extend `WordDimension`, `RewriteDimension` or
    `EditDimension`.
    """

    # The first is used where the one asked for is not among them.
    settings: ClassVar[tuple[Setting, ...]] = ("general",)

    def __init__(
        self,
        name: str,
        setting: Setting,
        options: DimensionSettings,
        corpus: Sequence[str] = (),
        **own: Any,
    ) -> None:
        # What was typed after a user's class, as in `shout.py:Shout:letters=4`.
        vars(self).update(own)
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
        """Load models and tables. This runs once in each worker.

        Args:
            toolbox: The worker's shared models. Load yours on `toolbox.device`.
        """

    def prepare(self, texts: Sequence[str]) -> list[Example]:
        """Make an `Example` of each text, doing the work that all degrees share."""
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


class EmbeddingDimension(Dimension):
    """A dimension whose degree is one minus the similarity to the original."""

    def check(self, corpus: Sequence[str]) -> dict[str, Any]:
        self._checkpoint = find_auxiliary(self.options.encoder, "--encoder")
        return {"encoder": self._checkpoint.revision}

    def load(self, toolbox: AuxiliaryModels) -> None:
        self.embedder = toolbox.embedder(self._checkpoint)


class RewriteDimension(EmbeddingDimension):
    """Says the whole text in other ways. A dimension of your own needs only `rewrites`.

    At each degree, the variants are the rewrites that lie nearer than that to the original.
    """

    @abstractmethod
    def rewrites(self, text: str) -> Sequence[str | Variant]:
        """Say a text in other ways.

        Args:
            text: The original, which has at least one word.

        Returns:
            A list of rewrites, which may be empty.
        """

    def prepare(self, texts: Sequence[str]) -> list[Example]:
        examples = super().prepare(texts)
        found = [self._distinct_rewrites(example) for example in examples]
        pairs = [(text, one.text) for text, some in zip(texts, found, strict=True) for one in some]
        degrees = iter(self.embedder.distances(pairs))
        for example, some in zip(examples, found, strict=True):
            example.prepared = [one._replace(degree_reached=next(degrees)) for one in some]
        return examples

    def _distinct_rewrites(self, example: Example) -> list[Variant]:
        given = self.rewrites(example.text) if example.words else ()
        if isinstance(given, str):
            raise TypeError("rewrites() must return a list of texts, not one string")
        distinct: dict[str, Variant] = {}
        for one in given:
            variant = one if isinstance(one, Variant) else Variant(one)
            if variant.text.split() not in ([], example.words):
                distinct.setdefault(variant.text, variant)
        return [distinct[text] for text in sorted(distinct)]

    def perturb(
        self, requests: Sequence[VariantRequest], choose: Choose | None = None
    ) -> list[list[Variant]]:
        return [
            [one for one in request.example.prepared if one.degree_reached < request.degree]
            or [Variant(request.example.text)]
            for request in requests
        ]
