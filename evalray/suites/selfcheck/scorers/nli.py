"""How likely each sample is to contradict a sentence, by an NLI model."""

from collections.abc import Sequence
from itertools import islice
from typing import Literal

from pydantic import Field, PrivateAttr

from evalray.models.classifier import Nli, NliSpec
from evalray.suites.selfcheck.scorers.base import Compute, ModelCache, Passage, Scorer, Scores


def load_nli(spec: NliSpec, shelf: ModelCache) -> Nli:
    from evalray.models import fast_deberta

    def load() -> Nli:
        nli = spec.load(shelf.device, shelf.threads)
        if fast_deberta.suits(nli.classifier.network):
            nli.classifier.network = fast_deberta.LeanDeberta(nli.classifier.network)
        return nli

    return shelf.get((Nli, spec.classifier.checkpoint.weights), load)


class NliScorer(Scorer):
    name = "nli"
    meaning = "How likely the model's other answers are to contradict the sentence."
    model_settings = ("model",)

    model: str = Field(default="MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli", min_length=1)
    # The paper's text has the sample as premise. Its figures come from code that has the sentence.
    premise: Literal["sentence", "sample"] = "sample"

    _spec: NliSpec = PrivateAttr()

    def _check(self) -> None:
        self._spec = NliSpec.find(self.model, self._flag("model"), self._access.trust_remote_code)

    def _load(self, shelf: ModelCache) -> Compute:
        nli = load_nli(self._spec, shelf)
        return lambda passages: self._score(passages, nli)

    def _score(self, passages: Sequence[Passage], nli: Nli) -> list[Scores]:
        leads = self.premise == "sentence"
        pairs = [
            (sentence, sample) if leads else (sample, sentence)
            for passage in passages
            for sentence in passage.sentences
            for sample in passage.samples
        ]
        verdicts = iter(nli.judge(pairs, long="second" if leads else "first"))
        scores = []
        for passage in passages:
            table = [list(islice(verdicts, len(passage.samples))) for _ in passage.sentences]
            by_sample = zip(*table, strict=True)
            counts = {
                "split_samples": sum(any(one.parts > 1 for one in own) for own in by_sample),
                "cut_texts": sum(any(one.is_cut for one in row) for row in table),
            }
            contradictions = [[one.contradiction for one in row] for row in table]
            scores.append(Scores.of_pairs(contradictions, counts))
        return scores
