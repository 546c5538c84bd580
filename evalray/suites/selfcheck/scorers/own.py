"""The base of a user's scorer."""

from abc import abstractmethod
from collections.abc import Iterable
from statistics import fmean
from typing import Any, ClassVar

from evalray.errors import describe
from evalray.own_code import code_of
from evalray.suites.selfcheck.scorers.base import Compute, ModelCache, Passage, Scorer, Scores


class SentenceScorer(Scorer):
    """Its fields are its settings, and its name is that of its class."""

    meaning = "A scorer of your own."
    # A threshold then holds only for the number of samples that it was fitted with.
    depends_on_samples: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.name = cls.__name__

    def prepare(self, shelf: ModelCache) -> None:
        """Runs once in each worker."""

    @abstractmethod
    def score(self, passage: Passage) -> Iterable[float]:
        """One number within `range` for each sentence. Higher is more likely invented."""

    def identity(self) -> dict[str, Any]:
        own = {"code": code_of(self), "depends_on_samples": self.depends_on_samples}
        return {"scorer": self.name, "settings": self.model_dump(mode="json"), **own}

    def _load(self, shelf: ModelCache) -> Compute:
        self.prepare(shelf)
        return lambda passages: list(map(self._checked, passages))

    def _checked(self, passage: Passage) -> Scores:
        try:
            scores = tuple(map(float, self.score(passage)))
        except Exception as error:
            return Scores(error=f"{self.name}.score() failed: {describe(error)}")
        if len(scores) != len(passage.sentences):
            return Scores(error=f"{self.name}.score() must give one number for each sentence.")
        low, high = self.range
        if not all(low <= score and (high is None or score <= high) for score in scores):
            scale = f"{low:g} up" if high is None else f"{low:g} to {high:g}"
            return Scores(error=f"{self.name}.score() left its range, from {scale}.")
        return Scores(scores, fmean(scores))
