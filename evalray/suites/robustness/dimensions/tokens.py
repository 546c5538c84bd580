"""A text's token ids, apart from the special tokens around them."""

from collections.abc import Sequence
from typing import Any


def special_ends(tokenizer: Any) -> tuple[list[int], list[int]]:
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
