"""Sequence classifiers, and natural language inference (NLI): does one text entail another?"""

import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from evalray.errors import EvalrayError, InputError
from evalray.models.checkpoint import Checkpoint
from evalray.models.pretrained import (
    BATCH_TOKENS,
    batches_by_length,
    find_auxiliary,
    load_pretrained,
    load_tokenizer,
    window_of,
)
from evalray.models.settings import Device

Encoding = Mapping[str, Sequence[int]]

# SelfCheckGPT documents the order of its model's outputs, whose config may not name them.
_KNOWN_LABELS = {"potsawee/deberta-v3-large-mnli": ("entailment", "contradiction")}
_ENTAILMENT = re.compile(r"entail(ment|s|ed)?|support(s|ed)?")
_CONTRADICTION = re.compile(r"contradict(ion|s|ory|ed)?|refute[sd]?")
_NOT_ENTAILMENT = re.compile(r"(not|non)[_ -]?entail(ment|ed)?")
# Neighbouring pieces share this much of their length, so that no sentence is only seen in halves.
_OVERLAP = 0.25


class Classifier:
    """A row's logits do not depend on its neighbours, rounding aside. Threads may share it."""

    def __init__(self, tokenizer: Any, network: Any, labels: tuple[str, ...], window: int) -> None:
        self.tokenizer, self.network, self.labels, self.window = tokenizer, network, labels, window
        self._budget = BATCH_TOKENS["cpu" if network.device.type == "cpu" else "cuda"]
        # A decoder finds a row's last token by the padding id. Without one it takes single rows.
        self._pad: int | None = network.config.get_text_config().pad_token_id
        # Encoding sets flags on the shared Rust tokenizer.
        self._encoding, self._computing = threading.Lock(), threading.Lock()

    def encode(self, *texts: Any, **options: Any) -> Any:
        """The tokenizer's own call, made safe for threads."""
        with self._encoding:
            return self.tokenizer(*texts, verbose=False, **options)

    def logits(
        self, texts: Sequence[str], pairs: Sequence[str] | None = None
    ) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """[rows, classes], and the rows that lost the end of their longer text to the window."""
        if not texts:
            return self.logits_of([]), np.zeros(0, bool)
        sides = [list(side) for side in (texts, pairs) if side is not None]
        rows = _rows(self.encode(*sides))
        cut = np.array([len(row["input_ids"]) > self.window for row in rows])
        if long := np.flatnonzero(cut).tolist():
            again = [[side[at] for at in long] for side in sides]
            shortened = self.encode(*again, truncation=True, max_length=self.window)
            for at, row in zip(long, _rows(shortened), strict=True):
                rows[at] = row
        return self.logits_of(rows), cut

    def logits_of(self, encodings: Sequence[Encoding]) -> NDArray[np.float32]:
        """For rows of `input_ids`, and `token_type_ids` where needed, that fit the window."""
        places: dict[tuple[tuple[int, ...], ...], int] = {}
        order = [places.setdefault(_key(row), len(places)) for row in encodings]
        distinct = list(dict(zip(order, encodings, strict=True)).values())
        lengths = [len(row["input_ids"]) for row in distinct]
        logits = np.empty((len(distinct), len(self.labels)), np.float32)
        for batch in batches_by_length(lengths, 0 if self._pad is None else self._budget):
            logits[batch] = self._forward([distinct[at] for at in batch])
        if not np.isfinite(logits).all():
            raise EvalrayError("A classifier gave NaN or infinity. Use --dtype float32.")
        return logits[order]

    def _forward(self, rows: Sequence[Encoding]) -> NDArray[np.float32]:
        import torch

        # A tokenizer that adds no special token leaves nothing of an empty text.
        width = max(1, *(len(row["input_ids"]) for row in rows))
        inputs = {"input_ids": np.full((len(rows), width), self._pad or 0, np.int64)}
        if "token_type_ids" in rows[0]:
            inputs["token_type_ids"] = np.zeros((len(rows), width), np.int64)
        mask = np.zeros((len(rows), width), np.int64)
        for at, row in enumerate(rows):
            mask[at, : max(1, len(row["input_ids"]))] = 1
            for name, values in inputs.items():
                values[at, : len(row[name])] = row[name]
        tensors = {
            name: torch.from_numpy(values).to(self.network.device)
            for name, values in (inputs | {"attention_mask": mask}).items()
        }
        with self._computing, torch.inference_mode():
            logits: NDArray[np.float32] = self.network(**tensors).logits.float().cpu().numpy()
        return logits


def _rows(batch: Mapping[str, Sequence[Sequence[int]]]) -> list[Encoding]:
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def _key(row: Encoding) -> tuple[tuple[int, ...], ...]:
    return tuple(row["input_ids"]), tuple(row.get("token_type_ids", ()))


@dataclass(frozen=True)
class ClassifierSpec:
    """A classifier before it is loaded, which is small enough to send to every worker."""

    checkpoint: Checkpoint
    # The flag that named the model, for messages.
    flag: str

    @classmethod
    def find(
        cls, model: str, flag: str, revision: str | None = None, trust_remote_code: bool = False
    ) -> "ClassifierSpec":
        return cls(find_auxiliary(model, flag, revision, trust_remote_code), flag)

    @property
    def labels(self) -> tuple[str, ...]:
        """By output. A config that names none has LABEL_0 and so on."""
        config = self.checkpoint.config
        if names := config.get("id2label"):
            return tuple(str(names[key]) for key in sorted(names, key=int))
        return tuple(f"LABEL_{at}" for at in range(config.get("num_labels", 2)))

    def load(self, device: Device, threads: int | None, dtype: str = "float32") -> Classifier:
        from transformers import AutoModelForSequenceClassification as Kind

        tokenizer = load_tokenizer(self.checkpoint, self.flag)
        network = load_pretrained(self.checkpoint, Kind, self.flag, device, threads, dtype)
        return Classifier(tokenizer, network, self.labels, window_of(self.checkpoint, tokenizer))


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
    """An NLI model before it is loaded, with the numbers that it gives its two classes."""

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
