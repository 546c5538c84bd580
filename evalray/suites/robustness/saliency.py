"""How much each word matters to the victim, by its labels, its scores or its gradients.

The gradients are the integrated gradients of Sundararajan et al. (2017).
"""

import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalray.errors import EvalrayError, InputError
from evalray.models.classifier import Classifier
from evalray.models.pretrained import BATCH_TOKENS, batches_by_length
from evalray.suites.robustness.dimensions import Draft
from evalray.suites.robustness.victims import Prediction, Query, Victim, query_of

# Only the start of a long text is ranked: most victims read no more, and each word costs a query.
MOST_WORDS, _MOST_CHARACTERS = 512, 20_000
_QUERIES_AT_ONCE = 8192
GRADIENT_PASSES = 51

# The path from the all-zero embeddings to the text's, with both ends.
_POINTS = np.linspace(0, 1, GRADIENT_PASSES)
# A backward pass keeps every layer's activations.
_BUDGETS = {"cpu": BATCH_TOKENS["cpu"], "cuda": BATCH_TOKENS["cuda"] // 4}


@dataclass(frozen=True)
class Saliency:
    by_position: dict[int, float] = field(default_factory=dict)
    # What the method costs, though a text that was seen before is not computed again.
    queries: int = 0
    error: str | None = None


@dataclass(frozen=True)
class _Subject:
    """The start of a draft, and the words in it that may still change."""

    text: str
    other_text: str | None
    positions: tuple[int, ...]
    word_ends: tuple[int, ...]
    # The characters after `text`.
    unread: int
    draft: Draft = field(compare=False)

    @classmethod
    def of(cls, draft: Draft, other_text: str | None) -> "_Subject":
        ends = tuple(end for _, end in draft.spans[:MOST_WORDS] if end <= _MOST_CHARACTERS)
        positions = tuple(at for at in draft.open_positions if at < len(ends))
        text, end = draft.text, ends[-1] if ends else 0
        return cls(text[:end], other_text, positions, ends, len(text) - end, draft)

    def masked(self, mask: str) -> Iterator[str]:
        for position in self.positions:
            text = self.draft.masked(position, mask or None)
            yield text[: len(text) - self.unread]


class Gradients:
    """Integrated gradients of a classifier, over its word embeddings.

    A hook scales the embeddings. Given `inputs_embeds` instead of ids, RoBERTa would number its
    positions differently, and a decoder would not find its last token.
    """

    def __init__(self, classifier: Classifier) -> None:
        if not classifier.tokenizer.is_fast:
            raise InputError(
                "--mode gradient needs a tokenizer that says where its tokens lie in a text. "
                "Give a model that has a tokenizer.json, or use --mode score."
            )
        self._classifier, self._lock = classifier, threading.Lock()
        # Other threads classify meanwhile, and the hook must leave their passes alone.
        self._own = threading.local()
        classifier.network.get_input_embeddings().register_forward_hook(self._scale)

    def of_words(
        self, queries: Sequence[Query], side: int, word_ends: Sequence[Sequence[int]]
    ) -> list[NDArray[np.float64]]:
        """Each word's share in the predicted class's logit. A word past the window has none."""
        classifier = self._classifier
        encoded = classifier.encode(
            *map(list, zip(*queries, strict=True)),
            truncation=True,
            max_length=classifier.window,
            return_offsets_mapping=True,
        )
        names = [name for name in ("input_ids", "token_type_ids") if name in encoded]
        rows = [{name: encoded[name][at] for name in names} for at in range(len(queries))]
        shares = self._of_tokens(rows, classifier.logits_of(rows).argmax(axis=1).tolist())
        found = []
        for at, ends in enumerate(word_ends):
            words = np.zeros(len(ends))
            spans = zip(encoded.sequence_ids(at), encoded["offset_mapping"][at], strict=True)
            for token, (sequence, (start, _)) in enumerate(spans):
                if sequence == side and (word := bisect_right(ends, start)) < len(ends):
                    words[word] += shares[at][token]
            found.append(words)
        return found

    def _of_tokens(
        self, rows: Sequence[dict[str, list[int]]], targets: Sequence[int]
    ) -> list[NDArray[np.float64]]:
        network = self._classifier.network
        shares = [np.zeros(len(row["input_ids"])) for row in rows]
        passes = [(at, point) for at in range(len(rows)) if len(shares[at]) for point in _POINTS]
        budget = _BUDGETS["cpu" if network.device.type == "cpu" else "cuda"]
        pad = network.config.get_text_config().pad_token_id
        lengths = [len(shares[at]) for at, _ in passes]
        for batch in batches_by_length(lengths, 0 if pad is None else budget):
            owners, points = zip(*(passes[one] for one in batch), strict=True)
            inputs = _padded([rows[at] for at in owners], pad or 0)
            products = self._products(inputs, points, [targets[at] for at in owners])
            for at, product in zip(owners, products, strict=True):
                shares[at] += product[: len(shares[at])] / len(_POINTS)
        if not all(np.isfinite(own).all() for own in shares):
            raise EvalrayError(
                "The classifier's gradients are NaN or infinite. Use --dtype float32."
            )
        return shares

    def _products(
        self, padded: dict[str, list[list[int]]], points: Sequence[float], targets: Sequence[int]
    ) -> NDArray[np.float32]:
        """[rows, tokens]: each embedding times the gradient at the row's point on the path."""
        import torch

        own, device = self._own, self._classifier.network.device
        inputs = {name: torch.tensor(rows, device=device) for name, rows in padded.items()}
        with self._lock, torch.enable_grad():
            own.points = torch.tensor(points, dtype=torch.float32, device=device)
            try:
                logits = self._classifier.network(**inputs).logits
                chosen = logits.gather(1, torch.tensor(targets, device=device)[:, None])
                (gradient,) = torch.autograd.grad(chosen.sum(), own.scaled)
                products = (gradient.float() * own.whole.float()).sum(-1)
            finally:
                own.points = own.whole = own.scaled = None
        found: NDArray[np.float32] = products.cpu().numpy()
        return found

    def _scale(self, _module: Any, _inputs: Any, embedded: Any) -> Any:
        own = self._own
        if getattr(own, "points", None) is None:
            return None
        own.whole = embedded.detach()
        own.scaled = (own.whole * own.points[:, None, None]).to(embedded.dtype).requires_grad_()
        # Some models add their positions in place, which a leaf does not allow.
        return own.scaled.clone()


class Guide:
    """Ranks words for one shard's attempts, and remembers the originals that all start from."""

    def __init__(
        self, victim: Victim, mode: str, side: str, gradients: Gradients | None = None
    ) -> None:
        self.mode = mode
        self._victim, self._side, self._gradients = victim, side, gradients
        self._answers: dict[Query, Prediction] = {}
        self._shares: dict[Query, list[float]] = {}

    def classify(
        self, texts: Sequence[tuple[str, str | None]], remember: bool = False
    ) -> list[Prediction]:
        """Each text comes with the other text of its pair."""
        queries = [query_of(text, other, self._side) for text, other in texts]
        fresh = [query for query in dict.fromkeys(queries) if query not in self._answers]
        answers = dict(zip(fresh, self._victim.classify(fresh), strict=True))
        if remember:
            self._answers |= answers
        return [answers.get(query) or self._answers[query] for query in queries]

    def rank(
        self, drafts: Sequence[tuple[Draft, str | None]], remember: bool = False
    ) -> list[Saliency]:
        """The saliency of each draft's open words. Drafts that are alike are ranked once."""
        subjects = [_Subject.of(draft, other) for draft, other in drafts]
        found = dict.fromkeys(subjects, Saliency())
        measure = self._by_gradients if self._gradients else self._by_masking
        # A single word needs no ranking.
        for batch in _batches([one for one in found if len(one.positions) > 1]):
            found.update(zip(batch, measure(batch, remember), strict=True))
        return [found[subject] for subject in subjects]

    def _by_masking(self, subjects: Sequence[_Subject], remember: bool) -> Iterator[Saliency]:
        texts = [
            (text, subject.other_text)
            for subject in subjects
            for text in (subject.text, *subject.masked(self._victim.mask))
        ]
        answers = iter(self.classify(texts, remember))
        for subject in subjects:
            whole, *masked = own = [next(answers) for _ in range(len(subject.positions) + 1)]
            if error := next((one.error for one in own if one.error), None):
                yield Saliency({}, len(own), error)
                continue
            drops = [self._drop(whole, one) for one in masked]
            yield Saliency(dict(zip(subject.positions, drops, strict=True)), len(own))

    def _drop(self, whole: Prediction, masked: Prediction) -> float:
        if self.mode == "decision":
            return float(masked.label != whole.label)
        if not (whole.label and whole.scores and whole.label in (masked.scores or {})):
            raise InputError(
                "--mode score needs a score for every class, and the function returns none, or "
                "only some. Return them all, or use --mode decision."
            )
        return support(whole, whole.label) - support(masked, whole.label)

    def _by_gradients(self, subjects: Sequence[_Subject], remember: bool) -> Iterator[Saliency]:
        assert self._gradients is not None
        queries = [query_of(one.text, one.other_text, self._side) for one in subjects]
        ends = {q: s.word_ends for q, s in zip(queries, subjects, strict=True)}
        fresh = [query for query in ends if query not in self._shares]
        side = int(self._side == "second")
        found = self._gradients.of_words(fresh, side, [ends[q] for q in fresh]) if fresh else []
        shares = {query: words.tolist() for query, words in zip(fresh, found, strict=True)}
        if remember:
            self._shares |= shares
        for query, subject in zip(queries, subjects, strict=True):
            words = shares.get(query) or self._shares[query]
            yield Saliency({at: words[at] for at in subject.positions}, GRADIENT_PASSES + 1)


def support(answer: Prediction, label: str | None) -> float:
    """The class's score; from a victim that gives none, whether it chose the class."""
    if label and answer.scores and label in answer.scores:
        return answer.scores[label]
    return float(answer.label == label)


def _batches(subjects: Sequence[_Subject]) -> Iterator[list[_Subject]]:
    batch: list[_Subject] = []
    queries = 0
    for subject in subjects:
        batch.append(subject)
        queries += len(subject.positions) + 1
        if queries >= _QUERIES_AT_ONCE:
            yield batch
            batch, queries = [], 0
    if batch:
        yield batch


def _padded(rows: Sequence[dict[str, list[int]]], pad: int) -> dict[str, list[list[int]]]:
    width = max(len(row["input_ids"]) for row in rows)
    rows = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in rows]
    return {
        name: [row[name] + [filler] * (width - len(row[name])) for row in rows]
        for name, filler in (dict.fromkeys(rows[0], 0) | {"input_ids": pad}).items()
    }
