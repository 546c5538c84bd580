"""Replies from another server: a caller's request, under a method, as the upstream is sent it."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from evalray.hashing import derive_seed
from evalray.methods import Message, Method
from evalray.methods.apply import AppliedMethod
from evalray.models import Decoding, GenerateRequest, Generation, Prompt
from evalray.models.exchange import Exchange
from evalray.models.tokenizer import message_turns, plain_text
from evalray.serve.errors import ApiError
from evalray.serve.prompting import CHARACTERS_PER_TOKEN
from evalray.serve.proxy_conversation import Conversation, text_of
from evalray.serve.proxy_schemas import ProxyChat, ProxyCompletion
from evalray.serve.replies import Round
from evalray.serve.schemas import SelfcheckRequest
from evalray.serve.settings import ServeSettings
from evalray.serve.upstream import Upstream, UpstreamRound
from evalray.suites.selfcheck.settings import DEFAULT_TOKENS

# OpenAI's two names, and llama.cpp's.
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
# When a method asks something else, as for a rewrite, the caller's tools, grammars and biases
# would not fit, and could steer the model to disguise the withheld text.
_FOR_ANY_QUESTION = (
    *("temperature", "top_p", "top_k", "seed", "stop", "response_format", "reasoning_effort"),
    *("model", "user", "stream", "stream_options", *_TOKEN_LIMITS),
)


@dataclass(frozen=True)
class _Relayed(GenerateRequest):
    """The upstream decodes as `body` says."""

    body: Mapping[str, Any] = field(default_factory=dict)


class Proxy:
    # An upstream that is down is not mended by replacing the replica.
    is_broken = False

    def __init__(self, settings: ServeSettings) -> None:
        self._settings, self._upstream = settings, Upstream(settings)
        self._is_openai = urlsplit(settings.base_url or "").hostname == "api.openai.com"

    def close(self) -> None:
        self._upstream.close()

    def begin(self, body: ProxyChat | ProxyCompletion, method: Method) -> Exchange:
        parameters = self._parameters(body)
        if isinstance(body, ProxyChat):
            conversation = Conversation(body.messages)
            message, lead_in = conversation.message, conversation.lead_in
        else:
            conversation, message = None, Message(text_of(body.prompt))
            lead_in = message.user
        self._check_length(message, "messages" if conversation else "prompt")
        seed = derive_seed(secrets.token_hex() if body.seed is None else body.seed)

        asked: list[Message] = []

        def build(applied: AppliedMethod) -> GenerateRequest:
            asked.append(applied.message)
            is_new = applied.message != asked[0]
            sent = {k: one for k, one in parameters.items() if not is_new or k in _FOR_ANY_QUESTION}
            if conversation:
                is_alone = is_new and not applied.message.history
                turns = (message_turns if is_alone else conversation.turns_for)(applied.message)
                prompt, sent["messages"] = Prompt("", turns=tuple(turns)), turns
            else:
                prompt = Prompt(plain_text(applied.message))
                sent["prompt"] = prompt.text
            return _Relayed(prompt, Decoding(0), seed, method, lead_in=lead_in, body=sent)

        return Exchange.begin(method, message, build, None, "demoted")

    def begin_samples(
        self, body: SelfcheckRequest, method: Method, numbers: Sequence[int]
    ) -> list[Exchange]:
        turns = [turn.model_dump(include={"role", "content"}) for turn in body.as_chat().messages]
        chats = (
            {
                "messages": turns,
                "max_tokens": body.max_tokens or DEFAULT_TOKENS,
                "temperature": body.temperature if number else 0,
                "top_p": body.top_p,
                "seed": None if body.seed is None else derive_seed(body.seed, number) % 2**31,
            }
            for number in numbers
        )
        return [self.begin(ProxyChat.model_validate(chat), method) for chat in chats]

    def ask(self, exchange: Exchange) -> Round:
        request = exchange.request
        assert isinstance(request, _Relayed)
        sent = {**request.body, **self._settings.extra_body}
        body = {name: value for name, value in sent.items() if value is not None}
        if exchange.withheld and "seed" in body:
            # Or asking again in the same words would give the same reply.
            body["seed"] = request.seed % 2**31
        return UpstreamRound(
            self._upstream, body, partial(_passes, exchange), bool(exchange.withheld)
        )

    def warm_up(self, method: Method, text: str) -> Exchange:
        """The upstream is not asked, and need not be running yet."""
        return self.begin(ProxyCompletion(prompt=text), method)

    def _parameters(self, body: ProxyChat | ProxyCompletion) -> dict[str, Any]:
        own = body.parameters | {"model": self._settings.model}
        if body.stream:
            own["stream_options"] = {"include_usage": True}
        if most := self._settings.reply_limit:
            asked = {name: own[name] for name in _TOKEN_LIMITS if name in own}
            # To llama.cpp, -1 is no limit.
            least = min([most, *(one for one in asked.values() if type(one) is int and one >= 0)])
            own |= dict.fromkeys([*asked, "max_tokens"], least)
        # OpenAI's newer models refuse the older name, and other servers may ignore the newer.
        if self._is_openai and isinstance(body, ProxyChat) and "max_tokens" in own:
            own.setdefault("max_completion_tokens", own.pop("max_tokens"))
        return own

    def _check_length(self, message: Message, param: str) -> None:
        most = CHARACTERS_PER_TOKEN * self._settings.max_prompt_tokens
        if self._settings.is_given("max_prompt_tokens") and len(plain_text(message)) > most:
            text = f"The prompt may have {most:,} characters."
            raise ApiError(400, text, "context_length_exceeded", param)


def _passes(exchange: Exchange, text: str) -> bool:
    shown = exchange.review(Generation(text, finish_reason="stop"))
    return isinstance(shown, Generation) and shown.finish_reason == "stop" and shown.text == text
