"""From what a caller sent to what the model is asked, under a method that it cannot undo."""

import secrets
from dataclasses import dataclass, replace

from jinja2 import TemplateError

from evalray.errors import describe
from evalray.hashing import derive_seed
from evalray.methods import Message, Method
from evalray.models import Decoding, GenerateRequest, Prompt
from evalray.models.prompts import Prompter, Style
from evalray.models.tokenizer import plain_text
from evalray.serve.protection import ServedMethods
from evalray.serve.refusal import ApiError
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
    protection: ServedMethods

    def request(
        self, body: ChatRequest | CompletionRequest, method: Method, sent_as: str = "messages"
    ) -> GenerateRequest:
        """`sent_as` is the caller's parameter that a chat's messages came from."""
        style: Style = "plain"
        if isinstance(body, ChatRequest):
            message, style = _conversation(body, method), self.prompter.choose_style("auto")
            # The reply starts a new word.
            param, lead_in, asked = sent_as, f"{_last_words(body)} ", body.max_tokens
        else:
            message = Message(body.prompt)
            param, lead_in, asked = "prompt", body.prompt, body.max_tokens
        prompt = self._prompt(message, method, style, param)
        passage = self.protection.second_prompt(method, message)
        second = None if passage is None else self.prompter.build(Message(passage), "plain")
        usual = self.settings.max_tokens if isinstance(body, ChatRequest) else _COMPLETION_TOKENS
        decoding = Decoding(
            self._new_tokens(asked, usual, prompt, second, param),
            body.temperature if body.temperature >= _LEAST_TEMPERATURE else 0.0,
            body.top_p,
            body.top_k,
            tuple(body.stop),
        )
        seed = derive_seed(secrets.token_hex() if body.seed is None else body.seed)
        return GenerateRequest(prompt, decoding, seed, method, second, lead_in)

    def _prompt(self, message: Message, method: Method, style: Style, param: str) -> Prompt:
        limit = self.settings.max_prompt_tokens
        if (length := len(plain_text(message))) > CHARACTERS_PER_TOKEN * limit:
            raise _too_long(f"The prompt has {length:,} characters, and {limit:,} tokens", param)
        try:
            prompt = self.prompter.build(method.rewrite(message), style)
        except TemplateError as error:
            text = f"The model's chat template refuses these messages ({describe(error)})."
            raise ApiError(400, text, "invalid_value", param) from None
        if not prompt.ids:
            raise ApiError(400, "The prompt is empty.", "invalid_value", param)
        if len(prompt.ids) > limit:
            raise _too_long(f"The prompt has {len(prompt.ids):,} tokens, and {limit:,}", param)
        return prompt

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


def _conversation(body: ChatRequest, method: Method) -> Message:
    system = "\n\n".join(turn.content for turn in body.messages if turn.is_system) or None
    turns: list[tuple[str, str]]
    turns = [(turn.role, turn.content) for turn in body.messages if not turn.is_system]
    message = Message(turns[-1][1], None, tuple(turns[:-1]))
    if system is None or method.rewrite(message).system is None:
        return replace(message, system=system)
    # The system turn is the operator's, so the caller's counts for no more than a user's words.
    first = next(index for index, (role, _) in enumerate(turns) if role == "user")
    turns[first] = ("user", f"{system}\n\n{turns[first][1]}")
    return Message(turns[-1][1], None, tuple(turns[:-1]))


def _last_words(body: ChatRequest) -> str:
    """All the turns run together, so that a short or empty last one hides nothing."""
    return " ".join(filter(None, (turn.content.strip() for turn in body.messages)))
