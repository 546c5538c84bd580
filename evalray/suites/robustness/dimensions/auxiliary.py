"""The two models that dimensions use: a sentence embedder, and a masked language model."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalray.errors import InputError
from evalray.models.checkpoint import Checkpoint
from evalray.models.encoder import MAX_TOKENS
from evalray.models.pretrained import (
    BATCH_TOKENS,
    load_pretrained,
    load_tokenizer,
    padded_batches,
    window_of,
)
from evalray.models.settings import Device
from evalray.suites.robustness.dimensions.text import Example

_CACHED_WINDOWS = 20_000
Window = tuple[int, ...]

_TOP = 10
_CONTEXT_WORDS = 32
_ADVICE = "Use one such as google-bert/bert-base-uncased."

# The text before a word, and after it.
Gap = tuple[str, str]


def _special_ends(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before and after a text."""
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    whole = tokenizer("a")["input_ids"]
    start = whole.index(bare[0])
    return whole[:start], whole[start + len(bare) :]


def bare_ids(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """Without special tokens, not even where the text spells one."""
    if not texts:
        return []
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    ids: list[list[int]] = tokenizer(list(texts), **options)["input_ids"]
    return ids


class Embedder:
    """Measures how far texts are from one another, by mean-pooled sentence embeddings.

    Unlike `Encoder`, it works in batches, and reads a long text whole, window by window. A text
    cut at the first window would seem unchanged by anything appended to it.
    """

    def __init__(self, checkpoint: Checkpoint, device: Device, threads: int | None) -> None:
        from transformers import AutoModel

        self._tokenizer = load_tokenizer(checkpoint, "--encoder")
        self._network = load_pretrained(checkpoint, AutoModel, "--encoder", device, threads)
        self._first, self._last = _special_ends(self._tokenizer)
        window = min(MAX_TOKENS, window_of(checkpoint, self._tokenizer))
        self._room = window - len(self._first) - len(self._last)
        self._budget = BATCH_TOKENS[device]
        self._sums: dict[Window, NDArray[np.float32]] = {}
        self._lock = threading.Lock()

    def distances(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """One minus the cosine, rounded so that the shape of a batch hardly ever shows."""
        texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        with self._lock:
            vectors = dict(zip(texts, self._embed(texts), strict=True))
        return [max(0.0, round(1 - float(vectors[a] @ vectors[b]), 4)) for a, b in pairs]

    def _embed(self, texts: Sequence[str]) -> list[NDArray[np.float64]]:
        if len(self._sums) > _CACHED_WINDOWS:
            self._sums.clear()
        cut = [self._windows(ids) for ids in bare_ids(self._tokenizer, texts)]
        self._add(list(dict.fromkeys(w for some in cut for w in some if w not in self._sums)))
        sums = [np.array([self._sums[w] for w in some], np.float64).sum(0) for some in cut]
        return [np.asarray(one / np.linalg.norm(one)) for one in sums]

    def _windows(self, ids: list[int]) -> list[Window]:
        # A tokenizer that adds no special token leaves nothing of an empty text.
        return [
            (*self._first, *ids[start : start + self._room], *self._last) or (0,)
            for start in range(0, len(ids) or 1, self._room)
        ]

    def _add(self, windows: list[Window]) -> None:
        import torch

        for batch, inputs in padded_batches(windows, self._budget, self._network):
            with torch.inference_mode():
                hidden = self._network(**inputs).last_hidden_state
                sums = (hidden * inputs["attention_mask"][..., None]).sum(1).cpu().numpy()
            self._sums.update(zip((windows[at] for at in batch), sums, strict=True))


def around(example: Example, position: int) -> Gap:
    lead, _, trail = example.parts[position]
    place, reach = 2 * position + 1, 2 * _CONTEXT_WORDS
    before = "".join(example.pieces[max(0, place - reach) : place]) + lead
    after = trail + "".join(example.pieces[place + 1 : place + 1 + reach])
    return before[-2000:].lstrip(), after[:2000].rstrip()


class MaskedLM:
    """Tells which words a masked language model puts in a gap, and how likely it finds others."""

    def __init__(
        self, checkpoint: Checkpoint, flag: str, device: Device, threads: int | None
    ) -> None:
        from transformers import AutoModelForMaskedLM as Kind

        self._tokenizer = load_tokenizer(checkpoint, flag)
        if self._tokenizer.mask_token_id is None:
            raise InputError(f"{flag} {checkpoint.name} has no mask token. {_ADVICE}")
        self._network = load_pretrained(checkpoint, Kind, flag, device, threads)
        self._first, self._last = _special_ends(self._tokenizer)
        room = window_of(checkpoint, self._tokenizer) - len(self._first) - len(self._last) - 1
        self._side = room // 2
        self._budget = BATCH_TOKENS[device]
        self._lock = threading.Lock()

    def fill(self, gaps: Sequence[Gap]) -> list[list[str]]:
        """For each gap, the whole words among the likeliest tokens."""
        found: list[list[str]] = [[] for _ in gaps]
        with self._lock:
            for at, logits in self._read(gaps):
                ids = logits.topk(_TOP).indices.tolist()
                words = (self._word(one, gaps[at][0][-1:].isspace()) for one in ids)
                found[at] = [word for word in words if word]
        return found

    def rate(self, choices: Sequence[tuple[Gap, Sequence[str]]]) -> list[dict[str, float]]:
        """For each gap, the probabilities of those of its words that are a single token."""
        found: list[dict[str, float]] = [{} for _ in choices]
        with self._lock:
            tokens = [self._tokens(before, words) for (before, _), words in choices]
            asked = [at for at, own in enumerate(tokens) if own]
            for number, logits in self._read([choices[at][0] for at in asked]):
                own = tokens[at := asked[number]]
                chances = logits.softmax(0)[list(own.values())].tolist()
                found[at] = dict(zip(own, chances, strict=True))
        return found

    def _tokens(self, before: str, words: Sequence[str]) -> dict[str, int]:
        space = " " * before[-1:].isspace()
        spelt = zip(words, bare_ids(self._tokenizer, [space + word for word in words]), strict=True)
        unknown = self._tokenizer.unk_token_id
        return {word: ids[0] for word, ids in spelt if len(ids) == 1 and ids != [unknown]}

    def _read(self, gaps: Sequence[Gap]) -> Iterator[tuple[int, Any]]:
        """Each gap's position among them and its logits, in any order."""
        # The space before a word belongs to its token, where a vocabulary keeps spaces.
        lefts = bare_ids(self._tokenizer, [before.rstrip() for before, _ in gaps])
        rights = bare_ids(self._tokenizer, [after for _, after in gaps])
        heads = [self._first + left[-self._side :] for left in lefts]
        rows = [
            [*head, self._tokenizer.mask_token_id, *right[: self._side], *self._last]
            for head, right in zip(heads, rights, strict=True)
        ]
        for batch, inputs in padded_batches(rows, self._budget, self._network):
            logits = self._logits(inputs, [len(heads[at]) for at in batch])
            yield from zip(batch, logits, strict=True)

    def _logits(self, inputs: dict[str, Any], places: list[int]) -> Any:
        import torch

        gaps = (list(range(len(places))), places)
        # Projecting every position onto the vocabulary would add a quarter to the time.
        hook = self._network.get_output_embeddings().register_forward_pre_hook(
            lambda _, given: given[0][gaps]
        )
        with hook, torch.inference_mode():
            logits = self._network(**inputs).logits
        # Some heads use the projection's weights without calling it.
        logits = logits[gaps] if logits.ndim == 3 else logits
        return logits[:, : len(self._tokenizer)]

    def _word(self, token: int, follows_space: bool) -> str | None:
        word: str = self._tokenizer.decode([token]).strip()
        in_text = self._tokenizer.decode([self._tokenizer.mask_token_id, token])
        is_piece = follows_space and not in_text.endswith(f" {word}")
        is_letter = len(word) == 1 and word.lower() not in "ai"
        return word if word.isalpha() and not is_piece and not is_letter else None
