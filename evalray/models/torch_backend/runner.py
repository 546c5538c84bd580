"""What the scheduler needs from the code that calls the network."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from evalray.models.contract import ScoreRequest


@dataclass(eq=False)
class Stream:
    """One sequence of tokens that is being continued."""

    length: int
    # Its first row in the logits that the runner returned last.
    row: int
    # The runner's own.
    state: Any = None


class CallLimits(NamedTuple):
    """The most tokens that one call of the network reads, and the most that it gives logits for."""

    tokens: int
    logits: int


class Runner(Protocol):
    @property
    def read_tokens(self) -> int:
        """How many tokens a call should read at most."""

    @property
    def can_take_back(self) -> bool: ...

    def capacity(self, width: int) -> int:
        """How many streams of up to `width` tokens fit at once."""

    def start(self, prompts: Sequence[tuple[int, ...]], width: int) -> tuple[list[Stream], Tensor]:
        """Read the prompts. No stream, new or running, will grow past `width` tokens."""

    def advance(self, streams: Sequence[Stream], tokens: Sequence[Sequence[int]]) -> Tensor:
        """Append some tokens to each running stream, and return the logits after every one."""

    def take_back(self, stream: Stream, count: int) -> None:
        """Forget a stream's last tokens."""

    def release(self, stream: Stream, keep: tuple[int, ...] = ()) -> None:
        """End a stream. While there is room, hold its first tokens, `keep`, for a later prompt."""

    def expect(self, prompt: tuple[int, ...]) -> int:
        """The prompt starts soon. Return how many of its tokens a kept stream holds for it."""

    def forget(self) -> None:
        """Drop the kept streams."""

    def halve(self, alone: bool) -> bool:
        """Memory ran out: drop every stream and ask for less. False if a lone job cannot fit."""

    def teacher_force(
        self, requests: Sequence[ScoreRequest], limits: CallLimits, is_open: Callable[[int], bool]
    ) -> Iterator[tuple[int, Tensor]]:
        """(request, logits of its next scored tokens).

        A request with a floor is read a little at a time, for as long as it `is_open`.
        """
