"""Prompts that begin alike, as with demonstrations or one context, have that part read once."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

Ids = tuple[int, ...]
# Fewer shared tokens than this are not worth a copy, or a further call of the model.
LEAST_SHARED = 16
# Nor is less than this share of the rest: what follows a loan cannot use a GPU's fastest attention.
_LEAST_SHARE = 1 / 16


@dataclass(frozen=True)
class Loan:
    """`ids` takes its first `length` tokens from the reading of `lender`."""

    ids: Ids
    lender: Ids = ()
    length: int = 0


def common_length(first: Ids, second: Ids) -> int:
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def waves(prompts: Iterable[Ids], already_read: Iterable[Ids]) -> Iterator[list[Loan]]:
    """The prompts in groups, each of which borrows only from what was read before it."""
    waiting, read = sorted(prompts), sorted(already_read)
    while waiting:
        wave: list[Loan] = []
        later = []
        for ids in waiting:
            loan = _best_loan(ids, read)
            gain = common_length(ids[:-1], wave[-1].ids) - loan.length if wave else 0
            if _is_worth(gain, len(ids) - loan.length):
                later.append(ids)
            else:
                wave.append(loan)
        yield wave
        for loan in wave:
            insort(read, loan.ids)
        waiting = later


def widest_first(prompts: Sequence[Ids], widths: Sequence[int]) -> list[int]:
    """The prompts' indices by falling width, but with those that begin alike side by side."""
    # A tree of blocks of tokens. Its branches are numbered in the order of their widest prompt.
    branches: dict[tuple[int, Ids], int] = {}
    paths: dict[int, list[int]] = {}
    for index in sorted(range(len(prompts)), key=lambda index: -widths[index]):
        ids, path = prompts[index], [-1]
        for start in range(0, len(ids), LEAST_SHARED):
            branch = path[-1], ids[start : start + LEAST_SHARED]
            path.append(branches.setdefault(branch, len(branches)))
        paths[index] = path
    return sorted(paths, key=paths.__getitem__)


def _best_loan(ids: Ids, read: Sequence[Ids]) -> Loan:
    """In sorted order the closest prompt is a neighbour. The last token is read, for its logits."""
    place = bisect_left(read, ids)
    neighbours = read[max(0, place - 1) : place + 1]
    loans = (Loan(ids, other, common_length(ids[:-1], other)) for other in neighbours)
    best = max(loans, key=lambda loan: loan.length, default=Loan(ids))
    return best if _is_worth(best.length, len(ids)) else Loan(ids)


def _is_worth(shared: int, unread: int) -> bool:
    return shared >= max(LEAST_SHARED, _LEAST_SHARE * unread)
