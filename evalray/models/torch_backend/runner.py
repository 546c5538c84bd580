"""What the scheduler needs from the code that calls the network."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from evalray.models.contract import ScoreRequest


@dataclass(eq=False)
class Stream:
    """One sequence of tokens that is being continued."""

    length: int
    # Its row in the logits that the runner returned last.
    row: int
    # The runner's own.
    state: Any = None


class Runner(Protocol):
    def capacity(self, width: int) -> int:
        """How many streams of up to `width` tokens fit at once."""

    def start(self, prompts: Sequence[tuple[int, ...]], width: int) -> tuple[list[Stream], Tensor]:
        """Read the prompts. No stream, new or running, will grow past `width` tokens."""

    def advance(self, streams: Sequence[Stream], tokens: Sequence[int]) -> Tensor:
        """Append a token to each running stream."""

    def release(self, stream: Stream) -> None: ...

    def halve(self, alone: bool) -> bool:
        """Memory ran out: drop every stream and ask for less. False if a lone job cannot fit."""

    def teacher_force(
        self, requests: Sequence[ScoreRequest], positions: int, is_open: Callable[[int], bool]
    ) -> Iterator[tuple[int, Tensor]]:
        """(request, logits of its next scored tokens), with at most `positions` rows in memory.

        A request with a floor is read a little at a time, for as long as it `is_open`.
        """
