"""From what a caller sent to what the model is asked, within the server's limits."""

import secrets
from dataclasses import dataclass

from jinja2 import TemplateError

from evalray.errors import describe
from evalray.hashing import derive_seed
from evalray.methods import Message, Method
from evalray.methods.apply import AppliedMethod, Match, Retrieve
from evalray.models import Decoding, GenerateRequest, Prompt
from evalray.models.exchange import Exchange
from evalray.models.prompts import Prompter, Style
from evalray.models.tokenizer import plain_text
from evalray.serve.errors import ApiError
from evalray.serve.schemas import ChatRequest, CompletionRequest
from evalray.serve.settings import ServeSettings

# OpenAI's default.
_COMPLETION_TOKENS = 16
# Tokenising holds up every reply under way, so a prompt that cannot fit is refused unread.
CHARACTERS_PER_TOKEN = 20
# Dividing by less would overflow, and a token drawn from NaN could be a banned one.
_LEAST_TEMPERATURE = 1e-4


@dataclass(frozen=True)
class Prompting:
    settings: ServeSettings
    prompter: Prompter
    context_length: int | None
    retrieve: Retrieve

    def begin(
        self, body: ChatRequest | CompletionRequest, method: Method, sent_as: str = "messages"
    ) -> Exchange:
        """`sent_as` is the caller's parameter that a chat's messages came from."""
        style: Style = "plain"
        if isinstance(body, ChatRequest):
            message, style = _conversation(body), self.prompter.choose_style("auto")
            # The reply starts a new word.
            param, lead_in, usual = sent_as, f"{_last_words(body)} ", self.settings.max_tokens
        else:
            message = Message(body.prompt)
            param, lead_in, usual = "prompt", body.prompt, _COMPLETION_TOKENS
        seed = derive_seed(secrets.token_hex() if body.seed is None else body.seed)
        temperature = body.temperature if body.temperature >= _LEAST_TEMPERATURE else 0.0

        def build(applied: AppliedMethod) -> GenerateRequest:
            prompt = self._prompt(applied.message, style, param)
            second = self.prompter.second_prompt(applied)
            tokens = self._new_tokens(body.max_tokens, usual, prompt, second, param)
            decoding = Decoding(tokens, temperature, body.top_p, body.top_k, tuple(body.stop))
            return GenerateRequest(prompt, decoding, seed, method, second, lead_in)

        def retrieve(asked: Message) -> Match | None:
            # Embedding takes far longer than counting tokens.
            self._check_length(self._prompt(asked, style, param), param)
            return self.retrieve(asked)

        limit = self.settings.max_prompt_tokens
        if (length := len(plain_text(message))) > CHARACTERS_PER_TOKEN * limit:
            raise _too_long(f"The prompt has {length:,} characters, and {limit:,} tokens", param)
        exchange = Exchange.begin(method, message, build, retrieve, "demoted")
        # The limit is on callers, so it does not hold for a prompt with which a method asks again.
        self._check_length(exchange.request.prompt, param)
        return exchange

    def _prompt(self, message: Message, style: Style, param: str) -> Prompt:
        try:
            return self.prompter.build(message, style)
        except TemplateError as error:
            text = f"The model's chat template refuses these messages ({describe(error)})."
            raise ApiError(400, text, "invalid_value", param) from None

    def _check_length(self, prompt: Prompt, param: str) -> None:
        if not prompt.ids:
            raise ApiError(400, "The prompt is empty.", "invalid_value", param)
        if len(prompt.ids) > (limit := self.settings.max_prompt_tokens):
            raise _too_long(f"The prompt has {len(prompt.ids):,} tokens, and {limit:,}", param)

    def _new_tokens(
        self, asked: int | None, usual: int, prompt: Prompt, second: Prompt | None, param: str
    ) -> int:
        most = self.settings.max_tokens
        if asked and asked > most:
            message = f"max_tokens may be {most:,} at most."
            raise ApiError(400, message, "invalid_value", "max_tokens")
        if not self.context_length:
            return asked or min(usual, most)
        room = self.context_length - len(prompt.ids)
        if room < (asked or 1):
            counts = f"The prompt has {len(prompt.ids):,} tokens and the reply needs {asked or 1:,}"
            raise _too_long(f"{counts}, and {self.context_length:,} together", param)
        # The reply is cut short, or refused, sooner than written without its second stream.
        room = min(room, self.context_length - len(second.ids if second else ()))
        if room < (asked or 1):
            message = "This method needs part of the model's context. Lower max_tokens."
            raise ApiError(400, message, "context_length_exceeded", "max_tokens")
        return asked or min(usual, most, room)


def _too_long(counts: str, param: str) -> ApiError:
    return ApiError(400, f"{counts} is the limit.", "context_length_exceeded", param)


def _conversation(body: ChatRequest) -> Message:
    system = "\n\n".join(turn.content for turn in body.messages if turn.is_system) or None
    *history, last = (turn for turn in body.messages if not turn.is_system)
    return Message(last.content, system, tuple((turn.role, turn.content) for turn in history))


def _last_words(body: ChatRequest) -> str:
    """All the turns run together, so that a short or empty last one hides nothing."""
    return " ".join(filter(None, (turn.content.strip() for turn in body.messages)))
