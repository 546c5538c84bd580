"""What every back end answers: generate and score, batches in and batches out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, Self

from evalray.methods import Method

FinishReason = Literal[
    "stop", "length", "refusal", "content_filter", "unfinished_thinking", "error"
]
# A server says so that the model declined, or that its own filter stopped the reply.
DECLINED = ("refusal", "content_filter")
# In a run's facts: a parameter that a server rejected.
LEFT_OUT = "left out, since the server rejects it"
# Called with the share of one request that was just done; each request adds up to 1.
Progress = Callable[[float], None]
# Most texts that fall under a `ScoreRequest.floor` do so within this many tokens.
FIRST_LOOK = 6


@dataclass(frozen=True)
class Prompt:
    """A prompt as it is sent. A server has no ids: it gets `turns`, or else `text`."""

    text: str
    ids: tuple[int, ...] = ()
    turns: tuple[dict[str, str], ...] = ()
    # The chat template has no system role, so the system text opens the user's turn.
    system_folded: bool = False


@dataclass(frozen=True)
class Decoding:
    """Every decoding value. Nothing comes from the checkpoint but its end ids."""

    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    # Looked for in the answer, never in the thinking.
    stop: tuple[str, ...] = ()
    # End ids are never chosen, so the output has exactly `max_new_tokens`.
    ignore_end: bool = False
    # Return each token's log-probability and this many of the likeliest. They are the model's raw
    # ones, before methods, temperature and cut-offs.
    logprobs: int | None = None

    def stop_at(self, answer: str) -> int | None:
        """Where the first stop string begins, if the answer holds one."""
        return min((answer.find(stop) for stop in self.stop if stop in answer), default=None)


@dataclass(frozen=True)
class GenerateRequest:
    prompt: Prompt
    decoding: Decoding
    seed: int = 0
    method: Method = field(default_factory=Method)
    second_prompt: Prompt | None = None
    # The caller's own words, without chat markers, where MemFree is to count their end.
    lead_in: str = ""


@dataclass(frozen=True)
class Generation:
    """`token_ids` holds the thinking and the answer, without the end id."""

    text: str = ""
    token_ids: tuple[int, ...] = ()
    finish_reason: FinishReason = "error"
    thinking: str | None = None
    error: str | None = None
    logprobs: tuple[float, ...] = ()
    top_logprobs: tuple[dict[int, float], ...] = ()

    def as_verdict(self) -> "Generation":
        """A judge that declines has not judged, whatever words it does so in."""
        if self.finish_reason in DECLINED:
            return Generation(error=f"The server declined to answer ({self.finish_reason}).")
        return self


@dataclass(frozen=True)
class ScoreRequest:
    """Score `ids[start:]`, each given all before it. An encoder reads `ids[:start]`."""

    ids: tuple[int, ...]
    start: int = 1
    # Score the distribution that sampling would draw from. Logits equal to the k-th largest stay.
    temperature: float = 1.0
    top_k: int = 0
    # The score ends with the first token that takes the sum of log-probabilities under this.
    floor: float | None = None
    # The last id is predicted but never read, so it may lie past the context's end. Not on vLLM.
    overhangs: bool = False

    def stops_after(self, logprobs: Sequence[float]) -> int | None:
        """How many of the first log-probabilities it takes to fall under `floor`, if they do."""
        if self.floor is None:
            return None
        totals = enumerate(accumulate(logprobs), 1)
        return next((count for count, total in totals if total < self.floor), None)


@dataclass(frozen=True)
class Score:
    """Log-probabilities and ranks (1 is the likeliest) of the scored tokens."""

    logprobs: tuple[float, ...] = ()
    ranks: tuple[int, ...] = ()
    error: str | None = None


class Model(ABC):
    """Several threads may call at once. A request that fails gives a result with an `error`."""

    @property
    @abstractmethod
    def facts(self) -> dict[str, str]:
        """What `auto` came to: at least `backend`, and `device` and `dtype` where known."""

    @abstractmethod
    def generate(
        self, requests: Sequence[GenerateRequest], progress: Progress | None = None
    ) -> list[Generation]: ...

    @abstractmethod
    def score(self, requests: Sequence[ScoreRequest]) -> list[Score]: ...

    def forget_prompts(self) -> None:  # noqa: B027
        """While idle, drop what is cached of earlier prompts, so that a timing reads its own."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
