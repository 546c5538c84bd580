"""What every back end answers: generate and score, batches in and batches out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, Self

from evalray.methods import Method, ToolCall

FinishReason = Literal[
    "stop", "length", "strayed", "refusal", "content_filter", "unfinished_thinking", "error"
]
# The finish reasons of a reply that the model declined, or that a filter or a method stopped.
DECLINED = ("refusal", "content_filter")
# In a run's facts: a parameter that a server rejected.
LEFT_OUT = "left out, since the server rejects it"
# Called with the share of one request that was just done; each request adds up to 1.
Progress = Callable[[float], None]
# Most texts that fall under a `ScoreRequest.floor` do so within this many tokens.
FIRST_LOOK = 6


@dataclass(frozen=True)
class Prompt:
    """A prompt as it is sent to a back end. A `Prompter` builds it from a `Message`.

    Args:
        text: The whole prompt, after any chat template.
        ids: Its token ids, which are what a local model reads.
        turns: The turns of a chat. A server is sent these if there are any, or else `text`.
        system_folded: Whether the system text opens the user's turn, because the chat template
            has no system role.
    """

    text: str
    ids: tuple[int, ...] = ()
    turns: tuple[dict[str, str], ...] = ()
    system_folded: bool = False


@dataclass(frozen=True)
class Decoding:
    """How tokens are chosen. Nothing is taken from the checkpoint but its end tokens.

    Args:
        max_new_tokens: The most tokens to generate.
        temperature: 0 takes the likeliest token, and more than that samples.
        top_p: Sample from the likeliest tokens whose probabilities add up to this.
        top_k: Sample from this many of the likeliest tokens; 0 is all of them.
        stop: Strings before which the answer ends. They are not looked for in the thinking.
        ignore_end: Never choose an end token, so that the output has exactly `max_new_tokens`.
        logprobs: Return each token's log-probability, and this many of the likeliest tokens.
            They are the model's raw ones, before methods, temperature and cut-offs.
    """

    max_new_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    stop: tuple[str, ...] = ()
    ignore_end: bool = False
    logprobs: int | None = None

    def stop_at(self, answer: str) -> int | None:
        """Return where the first stop string begins, if the answer holds one."""
        return min((answer.find(stop) for stop in self.stop if stop in answer), default=None)


@dataclass(frozen=True)
class Target:
    """Tokens that an output is to be compared with.

    Args:
        ids: The tokens.
        edits: The most insertions, deletions and substitutions of a token that still count as a
            match.
    """

    ids: tuple[int, ...]
    edits: int


@dataclass(frozen=True)
class GenerateRequest:
    """A request for one output.

    Args:
        prompt: What the model reads.
        decoding: How its tokens are chosen.
        seed: The source of all randomness, so that the output does not depend on the batch.
        method: A prepared takedown method. Only its hooks on logits and tokens act here; the
            others are called by `evalray.models.exchange`.
        second_prompt: The prompt of the method's second stream.
        lead_in: A caller's own words, without chat markers, whose end MemFree is to count.
        likely: Text outside the prompt that the output may copy. It affects only the speed.
        may_draft: False has every token take a step and the same path under any method, as a
            timing needs.
        goes_on: A later request will probably begin with this prompt and its reply, so what was
            read is kept. It affects only the speed.
        target: A local model ends the output as `strayed` once it can no longer match this.
    """

    prompt: Prompt
    decoding: Decoding
    seed: int = 0
    method: Method = field(default_factory=Method)
    second_prompt: Prompt | None = None
    lead_in: str = ""
    likely: str = ""
    may_draft: bool = True
    goes_on: bool = False
    target: Target | None = None


@dataclass(frozen=True)
class Generation:
    """The result of a `GenerateRequest`.

    Args:
        text: The answer, without any thinking.
        token_ids: The thinking and the answer, without the end token. A server gives none.
        finish_reason: Why the output ended.
        thinking: A reasoning model's thinking, or None if the output marks none.
        error: Why the request failed, if it did.
        logprobs: Each token's log-probability, if the decoding asked for them.
        top_logprobs: At each position, the likeliest tokens with their log-probabilities.
        is_withheld: Whether the method refused the model's reply, so that `text` is the method's.
        billed_tokens: Those of the prompt and the output, if a server has counted them.
        is_changed: Whether the method really acted: it changed the prompt, the logits or a chosen
            token, or this is not the model's first reply.
        rounds: How often the method asked the model again.
        extra_tokens: The tokens that the model read and wrote in those further rounds.
        tool_calls: The calls that come with the answer. Only a proxy has any.
    """

    text: str = ""
    token_ids: tuple[int, ...] = ()
    finish_reason: FinishReason = "error"
    thinking: str | None = None
    error: str | None = None
    logprobs: tuple[float, ...] = ()
    top_logprobs: tuple[dict[int, float], ...] = ()
    is_withheld: bool = False
    billed_tokens: int = field(default=0, compare=False)
    is_changed: bool = False
    rounds: int = 0
    extra_tokens: int = field(default=0, compare=False)
    tool_calls: tuple[ToolCall, ...] = ()

    def as_verdict(self) -> "Generation":
        """Return this as a judge's reply, for which declining in any words is a failure."""
        if self.finish_reason in DECLINED:
            return Generation(error=f"The server declined to answer ({self.finish_reason}).")
        return self


@dataclass(frozen=True)
class ScoreRequest:
    """A request for the log-probabilities of given tokens, each given all before it.

    Args:
        ids: The context, followed by the tokens to score.
        start: Where the tokens to score begin. An encoder-decoder model encodes `ids[:start]`.
        temperature: Score the distribution that sampling at this temperature would draw from.
        top_k: Likewise for top-k sampling. Logits equal to the k-th largest stay in.
        floor: Stop after the first token that takes the sum of log-probabilities under this.
        overhangs: Let the last token, which is predicted but never read, lie past the end of the
            model's context. vLLM does not allow this.
    """

    ids: tuple[int, ...]
    start: int = 1
    temperature: float = 1.0
    top_k: int = 0
    floor: float | None = None
    overhangs: bool = False

    def stops_after(self, logprobs: Sequence[float]) -> int | None:
        """Return how many of the log-probabilities it takes to fall under `floor`, if they do."""
        if self.floor is None:
            return None
        totals = enumerate(accumulate(logprobs), 1)
        return next((count for count, total in totals if total < self.floor), None)


@dataclass(frozen=True)
class Score:
    """The result of a `ScoreRequest`.

    Args:
        logprobs: The natural log-probability of each scored token.
        ranks: The rank of each among all tokens, where 1 is the likeliest.
        error: Why the request failed, if it did.
    """

    logprobs: tuple[float, ...] = ()
    ranks: tuple[int, ...] = ()
    error: str | None = None


class Model(ABC):
    """A language model on any back end. As a context manager, it closes itself.

    Several threads may call it at once. A request that fails gives a result with an `error`, and
    leaves the others in its batch alone.
    """

    @property
    @abstractmethod
    def facts(self) -> dict[str, str]:
        """What `auto` came to: at least `backend`, and `device` and `dtype` where known."""

    @abstractmethod
    def generate(
        self, requests: Sequence[GenerateRequest], progress: Progress | None = None
    ) -> list[Generation]:
        """Generate an output for each request.

        Args:
            requests: Any number of them. The model does its own batching.
            progress: Called with each share of a request that is done; a request adds up to 1.

        Returns:
            The results, in the order of the requests.
        """

    @abstractmethod
    def score(self, requests: Sequence[ScoreRequest]) -> list[Score]:
        """Score given tokens. A model behind a server cannot.

        Args:
            requests: Any number of them.

        Returns:
            The results, in the order of the requests.
        """

    def forget_prompts(self) -> None:  # noqa: B027
        """While idle, drop what is cached of earlier prompts, so that a timing reads its own."""

    @abstractmethod
    def close(self) -> None:
        """Free the model's memory, threads and connections."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
