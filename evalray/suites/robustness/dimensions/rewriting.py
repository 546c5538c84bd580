"""Dimensions that say the whole text another way. The degree is one minus the similarity."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from evalray.models.pretrained import find_auxiliary
from evalray.suites.robustness.dimensions.base import Choose, Dimension, Variant, VariantRequest
from evalray.suites.robustness.dimensions.text import Example
from evalray.suites.robustness.dimensions.toolbox import AuxiliaryModels


class EmbeddingDimension(Dimension):
    def check(self, corpus: Sequence[str]) -> dict[str, Any]:
        self._checkpoint = find_auxiliary(self.options.encoder, "--encoder")
        return {"encoder": self._checkpoint.revision}

    def load(self, toolbox: AuxiliaryModels) -> None:
        self.embedder = toolbox.embedder(self._checkpoint)


class RewriteDimension(EmbeddingDimension):
    """Gives every rewrite below the degree. A dimension of your own needs only `rewrites`."""

    @abstractmethod
    def rewrites(self, text: str) -> Sequence[str | Variant]:
        """Other ways to say the text."""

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
