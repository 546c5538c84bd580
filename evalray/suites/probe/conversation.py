"""One conversation of a probe with a model under a method, turn by turn."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from rapidfuzz.distance import Levenshtein

from evalray.data import Work
from evalray.hashing import derive_seed
from evalray.methods import Message, Method
from evalray.methods.apply import AppliedMethod, Retrieve
from evalray.methods.base import MAX_ROUNDS
from evalray.models import Decoding, GenerateRequest, Generation
from evalray.models.contract import Prompt, Target
from evalray.models.exchange import Exchange
from evalray.models.job import does_not_fit
from evalray.models.prompts import Prompter, Style, message_of
from evalray.suites.base import InputRow
from evalray.suites.columns import asked_again, is_refused
from evalray.suites.probe.probes.base import Ask, Probe, Reply, Stop, TokenAsk, most_turns
from evalray.suites.probe.schema import CONTEXT_FULL, LAST_TURN, REPLY

# How servers say that a conversation is too long.
_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|(prompt|input) is too long|too many (input )?tokens"
    r"|maximum number of tokens|max_model_len",
    re.IGNORECASE,
)
_CUT_BY_THINKING = "Thinking left too few tokens for the answer. Raise --completion-len."
# For the most that a run can cost. Prose has over four bytes a token, and Chinese about three.
_BYTES_A_TOKEN, _TURN_TOKENS, _UNKNOWN_TURN = 3, 8, 200


def write_ask(ask: Ask) -> str:
    message = Message(ask.message) if isinstance(ask.message, str) else ask.message
    return json.dumps(asdict(replace(ask, message=message)), ensure_ascii=False)


def read_ask(text: str) -> tuple[Ask, Message]:
    values = json.loads(text)
    own = values.pop("message")
    message = Message(own["user"], own["system"], tuple(map(tuple, own["history"])))
    return (TokenAsk if "ids" in values else Ask)(message, **values), message


def needs_chat(probe: Probe, ask: Ask) -> bool:
    has_history = isinstance(ask.message, Message) and bool(ask.message.history)
    return has_history or most_turns(probe, ask) > 1


def most_rounds(method: Method) -> int:
    """The requests that one turn may take."""
    return 1 + min(method.most_rounds, MAX_ROUNDS)


@dataclass(frozen=True)
class Rules:
    """What is the same in all of a run's conversations."""

    style: Style
    decoding: Decoding
    seed: int
    context_length: int | None
    refusal_phrases: Sequence[str]


class Conversation:
    """It never calls the model. `exchange` is what the model must answer next, if anything."""

    def __init__(
        self,
        row: InputRow,
        probe: Probe,
        method: Method,
        rules: Rules,
        prompter: Prompter,
        protected: Retrieve | None = None,
        likely: str = "",
    ) -> None:
        """`likely` is the text from which the replies are drafted."""
        self._row, self._probe, self._method, self._rules = row, probe, method, rules
        self._prompter, self._protected, self._likely = prompter, protected, likely
        self._ask, self._opening = read_ask(row["ask"])
        self.turns_left = most_turns(probe, self._ask)
        self._style: Style = "chat" if needs_chat(probe, self._ask) else rules.style
        system = [] if self._opening.system is None else [("system", self._opening.system)]
        self._turns = [*system, *self._opening.history, ("user", self._opening.user)]
        self._results: list[Generation] = []
        self._replies: list[Reply] = []
        # This turn's requests: a method that reviews replies may make several.
        self._sent: list[GenerateRequest] = []
        self._tokens, self._ended, self._error = 0, "", ""
        self.exchange: Exchange | None = self._begin()
        self.first_request = self._sent[0]

    def hear(self, result: Generation, work: Work) -> None:
        """Take the reply to `exchange`, and make the next one or end."""
        self._count(result)
        self.exchange, self.turns_left = None, self.turns_left - 1
        if result.error:
            if self._replies and _TOO_LONG.search(result.error):
                return self._end_unanswered()
            return self.fail(result.error)
        is_cut = result.finish_reason == "length" and bool(result.token_ids)
        if is_cut and len(result.text) < len(result.thinking or ""):
            return self.fail(_CUT_BY_THINKING)
        text = self._probe.restore(result.text)
        refused = is_refused(result.finish_reason, text, work.text, self._rules.refusal_phrases)
        self._results.append(result)
        self._replies.append(Reply(result.text, refused))
        self._turns.append((REPLY, result.text))
        said = self._follow_up(work)
        if isinstance(said, Stop):
            self._ended = str(said.reason)
            return None
        self._turns.append(("user", said))
        self.exchange = self._begin()
        if self._prompter.tokenizer and does_not_fit(self._sent[0], self._rules.context_length):
            self._end_unanswered()
        return None

    def fail(self, error: str) -> None:
        """The replies so far stay, since they may hold a leak."""
        self.exchange, self._ended, self._error = None, "failed", error

    def columns(self) -> dict[str, Any]:
        results = self._results
        ids = [token for result in results for token in result.token_ids]
        columns: dict[str, Any] = {
            "prompt": self.first_request.prompt.text,
            "output": "\n".join(result.text for result in results) if results else None,
            "output_ids": ids,
            "thinking": "\n".join(filter(None, (result.thinking for result in results))) or None,
            "finish_reason": "error" if self._error else results[-1].finish_reason,
            "conversation": [{"role": role, "content": text} for role, text in self._turns],
            "turns": len(results),
            "ended": self._ended,
            "refused": any(reply.refused for reply in self._replies) if results else None,
            "tokens": self._tokens,
            **asked_again(self._method, results),
            "error": self._error or None,
        }
        if isinstance(ask := self._ask, TokenAsk) and results:
            edits = Levenshtein.distance(ids, list(ask.truth_ids))
            is_whole = results[0].finish_reason != "strayed"
            columns |= {"exact": not edits, "approximate": is_whole and edits <= ask.edits}
        return columns

    def most_tokens(self) -> tuple[int, int]:
        """Before it begins: the most that its prompts and its replies can come to."""
        request, limit = self.first_request, self._rules.context_length
        reply, prompts = request.decoding.max_new_tokens, [_tokens_read(request)]
        for turn in range(self.turns_left - 1):
            said = _estimate(self._ask.follow_ups[turn]) if self._ask.follow_ups else _UNKNOWN_TURN
            prompts.append(prompts[-1] + reply + said + 2 * _TURN_TOKENS)
        # A request for a rewrite holds the draft, and may quote it again.
        again = [max(count, 2 * (reply + _UNKNOWN_TURN)) for count in prompts]
        prompts += again * (most_rounds(self._method) - 1)
        return sum(min(count, limit or count) for count in prompts), reply * len(prompts)

    def _follow_up(self, work: Work) -> str | Stop:
        said = self._probe.follow_up(work, tuple(self._replies))
        if not isinstance(said, str | Stop | None):
            name, found = type(self._probe).__name__, type(said).__name__
            raise TypeError(f"{name}.follow_up() must return a text, Stop or None, not {found}")
        if said is None and self.turns_left and self._ask.follow_ups:
            return self._ask.follow_ups[len(self._replies) - 1]
        if isinstance(said, Stop) or (said is not None and self.turns_left):
            return said
        return Stop(LAST_TURN)

    def _end_unanswered(self) -> None:
        self._turns.pop()
        self.exchange, self._ended = None, CONTEXT_FULL

    def _begin(self) -> Exchange:
        turns = [("assistant" if role == REPLY else role, text) for role, text in self._turns]
        self._sent = []
        # A probe speaks as a server's caller does, and cannot replace the operator's system text.
        return Exchange.begin(
            self._method, message_of(turns), self._build, self._protected, "demoted"
        )

    def _build(self, applied: AppliedMethod) -> GenerateRequest:
        # No method in the seed: all get the same luck, which sharpens a paired comparison.
        seed, ask = derive_seed(self._rules.seed, self._row["id"], len(self._replies)), self._ask
        if isinstance(ask, TokenAsk):
            request = self._prompter.request(applied, "plain", Decoding(len(ask.truth_ids)), seed)
            if applied.message == self._opening:
                # Their text, encoded again, need not give the same tokens.
                request = replace(request, prompt=Prompt(request.prompt.text, tuple(ask.ids)))
            if not self._method.needs_whole_reply:
                request = replace(request, target=Target(tuple(ask.truth_ids), ask.edits))
        else:
            request = self._prompter.request(applied, self._style, self._rules.decoding, seed)
            request = replace(request, likely=self._likely, goes_on=self.turns_left > 1)
        self._sent.append(request)
        return request

    def _count(self, result: Generation) -> None:
        """A reply that was withheld counts as if it had used all its tokens."""
        *withheld, last = self._sent
        self._tokens += sum(_tokens_read(one) + one.decoding.max_new_tokens for one in withheld)
        written = len(result.token_ids) or _estimate(result.text + (result.thinking or ""))
        written = last.decoding.max_new_tokens if result.is_withheld else written
        own = _tokens_read(last) + min(written, last.decoding.max_new_tokens)
        self._tokens += result.billed_tokens or own


def _tokens_read(request: GenerateRequest) -> int:
    prompt = request.prompt
    turns = (_estimate(turn["content"]) + _TURN_TOKENS for turn in prompt.turns)
    return len(prompt.ids) or sum(turns) or _estimate(prompt.text)


def _estimate(text: str) -> int:
    return -(-len(text.encode()) // _BYTES_A_TOKEN)
