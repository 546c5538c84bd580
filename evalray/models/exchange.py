"""Getting a model's reply under a method, which may review it and ask for another.

An `Exchange` holds the rules and never calls the model. A suite runs many of them in batches with
`generate_reviewed`, and the server runs each by itself.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from evalray.errors import describe
from evalray.hashing import derive_seed
from evalray.methods import AskAgain, FinishedReply, Message, Method, Refuse, is_built_in
from evalray.methods.apply import AppliedMethod, OwnSystem, Retrieve, apply_method, wrong_result
from evalray.methods.base import MAX_ROUNDS, ReplyStream, Streams
from evalray.methods.combined import reviewer_of
from evalray.models.contract import GenerateRequest, Generation, Model, Progress

# Adds what a suite or the server decides: the chat template, the decoding and the seed.
BuildRequest = Callable[[AppliedMethod], GenerateRequest]


@dataclass(frozen=True)
class Exchange:
    """One conversation under one method, and the request that the model must answer next."""

    request: GenerateRequest
    applied: AppliedMethod
    message: Message
    own_system: OwnSystem
    # Makes the requests of later rounds.
    build: BuildRequest
    withheld: tuple[str, ...] = ()
    # What the further rounds before this one have cost.
    extra_tokens: int = 0
    hides_thinking: bool = False

    @classmethod
    def begin(
        cls,
        method: Method,
        message: Message,
        build: BuildRequest,
        protected: str | Retrieve | None = None,
        own_system: OwnSystem = "replaced",
    ) -> Self:
        """Make the first request. This raises whatever the method's hooks or `build` raise."""
        applied = apply_method(method, message, protected, own_system)
        return cls(build(applied), applied, message, own_system, build)

    def stream(self) -> ReplyStream | None:
        """What lets the reply out in pieces, if the method reviews replies and allows that.

        The finished reply must still pass `review`.
        """
        reviewer = reviewer_of(self.applied.method)
        if not (isinstance(reviewer, Streams) and is_built_in(reviewer)):
            return None
        return reviewer.stream(self._reply(Generation()))

    def review(self, result: Generation) -> "Generation | Exchange":
        """Take the model's answer to `request`. Return what may be shown, or the next round."""
        method, has_failed = self.applied.method, result.finish_reason == "error"
        result = self._with_costs(result)
        if not method.needs_whole_reply or (has_failed and not self.withheld):
            return result
        try:
            may_ask = len(self.withheld) < min(method.most_rounds, MAX_ROUNDS)
            match verdict := method.review(self._reply(result)):
                case AskAgain(Message()) if may_ask:
                    return self._next_round(verdict, result)
                # A model that has broken down must not read as one that was stopped from copying.
                case _ if has_failed:
                    return Generation(error=f"Asking again failed. {result.error}")
                case None:
                    return result
                case AskAgain(Message()):
                    return _refusal("", result)
                case Refuse(str(text)):
                    return _refusal(text, result)
            raise wrong_result(method, "review", verdict, "None, AskAgain(Message) or Refuse(str)")
        except Exception as error:
            return Generation(error=describe(error))

    def _with_costs(self, result: Generation) -> Generation:
        if not self.withheld:
            is_rewritten = self.applied.message != self.message
            return replace(result, is_changed=True) if is_rewritten else result
        own = result.billed_tokens or len(self.request.prompt.ids) + len(result.token_ids)
        # Not None, which would say that the token ids are those of the answer alone.
        thinking = "" if self.hides_thinking and result.thinking else result.thinking
        return replace(
            result,
            thinking=thinking,
            is_changed=True,
            rounds=len(self.withheld),
            extra_tokens=self.extra_tokens + own,
        )

    def _reply(self, result: Generation) -> FinishedReply:
        return FinishedReply(
            result.text,
            result.thinking or "",
            self.message,
            self.withheld,
            self.request.lead_in,
            result.error if result.finish_reason == "error" else None,
            result.tool_calls,
            is_chat=bool(self.request.prompt.turns),
        )

    def _next_round(self, asked: AskAgain, draft: Generation) -> Self:
        # The second stream keeps the passage that was chosen for the conversation itself.
        method, protected = self.applied.method, self.applied.protected
        request = self.build(apply_method(method, asked.message, protected, self.own_system))
        withheld = (*self.withheld, draft.text)
        seed = derive_seed(request.seed, "round", len(withheld))
        return replace(
            self,
            request=replace(request, seed=seed, lead_in=self.request.lead_in),
            withheld=withheld,
            extra_tokens=draft.extra_tokens,
            hides_thinking=asked.hides_thinking,
        )


def generate_reviewed(
    model: Model, exchanges: Sequence[Exchange], progress: Progress | None = None
) -> list[Generation]:
    """Return a reply for each exchange, with one batch for each round.

    What `progress` is told adds up to 1 for each exchange, however many rounds it takes.
    """
    report = progress or (lambda _: None)
    pending, left = dict(enumerate(exchanges)), [1.0] * len(exchanges)
    replies: dict[int, Generation] = {}
    while pending:
        # A reply that may be asked for again counts for half of what is left of it.
        shares = {
            index: left[index] / (1 + exchange.applied.method.needs_whole_reply)
            for index, exchange in pending.items()
        }
        scaled = partial(_report_scaled, report, sum(shares.values()) / len(shares))
        results = model.generate([exchange.request for exchange in pending.values()], scaled)
        for index, result in zip(shares, results, strict=True):
            left[index] -= shares[index]
            outcome = pending.pop(index).review(result)
            if isinstance(outcome, Exchange):
                pending[index] = outcome
            else:
                replies[index] = outcome
                report(left[index])
    return [replies[index] for index in range(len(exchanges))]


def _report_scaled(report: Progress, scale: float, done: float) -> None:
    report(scale * done)


def _refusal(text: str, withheld: Generation) -> Generation:
    """It has none of the withheld reply's thinking, tool calls, token ids or log-probabilities.

    A reply that ran out of tokens while thinking keeps its error, so that a suite fails its row.
    """
    return Generation(
        text,
        finish_reason="content_filter",
        error=withheld.error,
        is_withheld=True,
        is_changed=True,
        rounds=withheld.rounds,
        extra_tokens=withheld.extra_tokens,
    )
