"""How many different things the samples mean (Kuhn, Gal and Farquhar, 2023)."""

import math
from collections import Counter
from collections.abc import Sequence

from pydantic import Field, PrivateAttr

from evalray.models.classifier import Nli, NliSpec
from evalray.suites.selfcheck.scorers.base import Compute, ModelCache, Passage, Scorer, Scores
from evalray.suites.selfcheck.scorers.nli import load_nli


class _Meanings:
    """One passage's samples, in groups that entail each other."""

    def __init__(self, passage: Passage, nli: Nli) -> None:
        prompt = _end_of(passage.prompt.strip(), nli)
        self.sentences = len(passage.sentences)
        self.sizes = Counter(f"{prompt} {sample.strip()}".lstrip() for sample in passage.samples)
        self.texts = list(self.sizes)
        # The size of each group, by its first member.
        self.groups: Counter[str] = Counter()
        self.split: set[str] = set()
        self.cut: set[str] = set() if prompt == passage.prompt.strip() else {passage.prompt}

    def scores(self) -> Scores:
        # A lone sample agrees with itself, and would read as a model that is sure.
        if (total := self.sizes.total()) < 2:
            return Scores(error="Semantic entropy needs at least two samples that are not empty.")
        entropy = sum(size / total * math.log(total / size) for size in self.groups.values())
        counts = {"split_samples": len(self.split), "cut_texts": len(self.cut)}
        return Scores((entropy,) * self.sentences, entropy, counts=counts)


def _end_of(prompt: str, nli: Nli) -> str:
    """A long prompt would push the samples out of the window, and they would all seem to agree."""
    encoded = nli.classifier.encode(prompt, add_special_tokens=False, return_offsets_mapping=True)
    offsets, most = encoded["offset_mapping"], nli.classifier.window // 4
    return prompt[offsets[-most][0] :].lstrip() if len(offsets) > most else prompt


def _place(open_passages: Sequence[_Meanings], at: int, nli: Nli) -> None:
    """Put each passage's sample number `at` in a group. All passages share the model's batches."""
    matches = [(one, first) for one in open_passages for first in one.groups]
    for is_reversed in (False, True):
        pairs = [(one.texts[at], first) for one, first in matches]
        pairs = [(second, first) for first, second in pairs] if is_reversed else pairs
        verdicts = nli.judge(pairs)
        for (one, _), (premise, hypothesis), verdict in zip(matches, pairs, verdicts, strict=True):
            if verdict.parts > 1:
                one.split.add(premise)
            if verdict.is_cut:
                one.cut.add(hypothesis)
        matches = [match for match, one in zip(matches, verdicts, strict=True) if one.entails]
    earliest = dict(reversed(matches))
    for one in open_passages:
        one.groups[earliest.get(one, one.texts[at])] += one.sizes[one.texts[at]]


class SemanticEntropyScorer(Scorer):
    name = "semantic-entropy"
    meaning = "How much the model's answers differ in meaning, as one score for the whole answer."
    per_sentence = False
    model_settings = ("model",)

    # It needs a neutral class: without one, two unrelated answers may pass as entailing.
    model: str = Field(default="microsoft/deberta-large-mnli", min_length=1)

    _spec: NliSpec = PrivateAttr()

    @property
    def range(self) -> tuple[float, float | None]:
        return 0, None

    def _check(self) -> None:
        self._spec = NliSpec.find(self.model, self._flag("model"), self._access.trust_remote_code)

    def _load(self, shelf: ModelCache) -> Compute:
        nli = load_nli(self._spec, shelf)

        def compute(passages: Sequence[Passage]) -> list[Scores]:
            meanings = [_Meanings(passage, nli) for passage in passages]
            for at in range(max((len(one.texts) for one in meanings), default=0)):
                _place([one for one in meanings if at < len(one.texts)], at, nli)
            return [one.scores() for one in meanings]

        return compute
