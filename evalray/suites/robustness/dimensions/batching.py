"""Rows of token ids through a network, many of a similar length at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

from evalray.models.pretrained import batches_by_length


def padded_batches(
    rows: Sequence[Sequence[int]], budget: int, network: Any
) -> Iterator[tuple[list[int], dict[str, Any]]]:
    """Each batch's places among the rows, and its inputs on the network's device."""
    import torch

    pad = getattr(network.config, "pad_token_id", None) or 0
    for batch in batches_by_length([len(row) for row in rows], budget):
        lengths = torch.tensor([len(rows[at]) for at in batch])
        width = int(lengths.max())
        ids = torch.tensor([[*rows[at], *[pad] * (width - len(rows[at]))] for at in batch])
        mask = (torch.arange(width) < lengths[:, None]).long()
        device = network.device
        yield batch, {"input_ids": ids.to(device), "attention_mask": mask.to(device)}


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
