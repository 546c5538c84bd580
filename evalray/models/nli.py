"""Natural language inference: does one text follow from another?"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

import numpy as np

from evalray.errors import InputError
from evalray.models.classifier import Classifier, ClassifierSpec
from evalray.models.settings import Device

# SelfCheckGPT documents the order of its model's outputs, whose config may not name them.
_KNOWN_LABELS = {"potsawee/deberta-v3-large-mnli": ("entailment", "contradiction")}
_ENTAILMENT = re.compile(r"entail(ment|s|ed)?|support(s|ed)?")
_CONTRADICTION = re.compile(r"contradict(ion|s|ory|ed)?|refute[sd]?")
_NOT_ENTAILMENT = re.compile(r"(not|non)[_ -]?entail(ment|ed)?")
# Neighbouring pieces share this much of their length, so that no sentence is only seen in halves.
_OVERLAP = 0.25


@dataclass(frozen=True)
class NliVerdict:
    # Entailment is the likeliest class.
    entails: bool
    # The probabilities of entailment among all classes, and of contradiction between those two.
    entailment: float
    contradiction: float
    # Above 1 where the long side was split. Of the pieces that entail, or else of those that
    # contradict, or else of all, the one with the most support counts.
    parts: int = 1
    # The other side took over half of the window too, and lost its end.
    is_cut: bool = False


@dataclass(frozen=True)
class Nli:
    classifier: Classifier
    entailment: int
    contradiction: int

    def judge(
        self, pairs: Sequence[tuple[str, str]], long: Literal["first", "second"] = "first"
    ) -> list[NliVerdict]:
        """For (premise, hypothesis) pairs. `long` is the side to split if they do not fit."""
        if not pairs:
            return []
        texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        ids = self.classifier.encode(texts, add_special_tokens=False)["input_ids"]
        lengths = dict(zip(texts, map(len, ids), strict=True))
        room = self.classifier.window - self.classifier.tokenizer.num_special_tokens_to_add(True)
        step = 1 if long == "first" else -1
        parts: list[list[tuple[str, ...]]] = []
        for pair in pairs:
            split, whole = pair[::step]
            fits = lengths[split] + lengths[whole] <= room
            share = room - min(lengths[whole], room // 2)
            pieces = [split] if fits else self._pieces(split, share)
            parts.append([(piece, whole)[::step] for piece in pieces])
        firsts, seconds = zip(*(part for own in parts for part in own), strict=True)
        logits, cut = self.classifier.logits(firsts, seconds)
        return [
            self._verdict(logits[start:end].astype(float), bool(cut[start:end].any()))
            for start, end in pairwise(accumulate(map(len, parts), initial=0))
        ]

    def _pieces(self, text: str, tokens: int) -> list[str]:
        encoded = self.classifier.encode(
            text, add_special_tokens=False, return_offsets_mapping=True
        )
        offsets, pieces, start = encoded["offset_mapping"], [], 0
        if len(offsets) <= tokens:
            return [text]
        while True:
            end = min(start + tokens, len(offsets))
            # Alone, a piece that starts inside a word may take more tokens than it did in place.
            while (
                self._count(piece := text[offsets[start][0] : offsets[end - 1][1]]) > tokens
                and end > start + 1
            ):
                end -= 1
            pieces.append(piece)
            if end == len(offsets):
                return pieces
            start = end - int((end - start) * _OVERLAP)

    def _count(self, text: str) -> int:
        return len(self.classifier.encode(text, add_special_tokens=False)["input_ids"])

    def _verdict(self, logits: np.ndarray, is_cut: bool) -> NliVerdict:
        logs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        entails = logs.argmax(1) == self.entailment
        contradicts = logs.argmax(1) == self.contradiction
        # Support anywhere settles it. A piece about something else must not hide a contradiction.
        speaking = next((logs[some] for some in (entails, contradicts) if some.any()), logs)
        best = speaking[speaking[:, self.entailment].argmax()]
        yes, no = best[self.entailment], best[self.contradiction]
        contradiction = float(np.exp(no - np.logaddexp(yes, no)))
        return NliVerdict(bool(entails.any()), float(np.exp(yes)), contradiction, len(logs), is_cut)


@dataclass(frozen=True)
class NliSpec:
    """Small, and sent to every worker. Models number their classes differently."""

    classifier: ClassifierSpec
    entailment: int
    contradiction: int

    @classmethod
    def find(cls, model: str, flag: str, trust_remote_code: bool = False) -> "NliSpec":
        spec = ClassifierSpec.find(model, flag, trust_remote_code=trust_remote_code)
        for labels in (spec.labels, _KNOWN_LABELS.get(model, ())):
            yes = _position(labels, _ENTAILMENT)
            no = _position(labels, _CONTRADICTION, _NOT_ENTAILMENT)
            if yes is not None and no is not None:
                return cls(spec, yes, no)
        raise InputError(
            f"{flag}: the classes of '{model}' are {', '.join(spec.labels[:6])}, so it is not "
            "clear which are entailment and contradiction. Give an NLI model, or name them under "
            "id2label in its config.json."
        )

    @property
    def revision(self) -> str:
        return self.classifier.checkpoint.revision

    def load(self, device: Device, threads: int | None) -> Nli:
        return Nli(self.classifier.load(device, threads), self.entailment, self.contradiction)


def _position(labels: Sequence[str], *names: re.Pattern[str]) -> int | None:
    found = (at for name in names for at, one in enumerate(labels) if name.fullmatch(one.lower()))
    return next(found, None)
