"""From what a caller sent to what the model is asked, within the server's limits."""

import json
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jinja2 import TemplateError

from evalray.errors import describe
from evalray.hashing import derive_seed
from evalray.methods import Message, Method
from evalray.methods.apply import AppliedMethod, Match, Retrieve
from evalray.methods.scrub_readings import ARGUMENTS, THINKING
from evalray.models import Decoding, GenerateRequest, Prompt
from evalray.models.exchange import Exchange
from evalray.models.prompts import Prompter, Style
from evalray.models.tokenizer import REPLACEMENT, plain_text
from evalray.serve.errors import ApiError
from evalray.serve.schemas import ChatMessage, ChatRequest, CompletionRequest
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
        """`body` asks for one reply. `sent_as` is the parameter that its messages came from."""
        style: Style = "plain"
        as_sent: Prompt | None = None
        if isinstance(body, ChatRequest):
            message, style = _conversation(body.messages), self.prompter.choose_style("auto")
            # The reply starts a new word.
            param, lead_in, usual = sent_as, f"{_last_words(body)} ", self.settings.max_tokens
        else:
            (sent,) = body.prompts
            if isinstance(sent, list):
                as_sent = self._decoded(sent)
                sent = as_sent.text
            message = Message(sent)
            param, lead_in, usual = "prompt", sent, _COMPLETION_TOKENS
        seed = derive_seed(secrets.token_hex() if body.seed is None else body.seed)
        temperature = body.temperature if body.temperature >= _LEAST_TEMPERATURE else 0.0

        def build(applied: AppliedMethod) -> GenerateRequest:
            own = as_sent if applied.message == message else None
            prompt = own or self._prompt(applied.message, style, param)
            second = self.prompter.second_prompt(applied)
            tokens = self._new_tokens(body.max_tokens or usual, prompt, second, param)
            decoding = Decoding(tokens, temperature, body.top_p, body.top_k, tuple(body.stop))
            return GenerateRequest(prompt, decoding, seed, method, second, lead_in)

        def retrieve(asked: Message) -> Match | None:
            # Embedding takes far longer than counting tokens.
            self._check_length(self._prompt(asked, style, param), param)
            return self.retrieve(_as_read(asked))

        limit = self.settings.max_prompt_tokens
        if (length := len(plain_text(_as_read(message)))) > CHARACTERS_PER_TOKEN * limit:
            raise _too_long(f"The prompt has {length:,} characters, and {limit:,} tokens", param)
        exchange = Exchange.begin(method, message, build, retrieve, "demoted")
        # The limit is on callers, so it does not hold for a prompt with which a method asks again.
        self._check_length(exchange.request.prompt, param)
        return exchange

    def _decoded(self, ids: Sequence[int]) -> Prompt:
        """Methods judge the text, so the ids may say nothing that the text does not."""
        tokenizer = self.prompter.tokenizer
        assert tokenizer
        self._check_length(Prompt("", tuple(ids)), "prompt")
        own = tokenizer.transformers
        added = own.added_tokens_decoder.items()
        special = {*own.all_special_ids, *(number for number, token in added if token.special)}
        plain = ids[ids[0] in (own.bos_token_id, *tokenizer.start_ids()) :]
        if min(ids) < 0 or max(ids) >= tokenizer.size:
            problem = f"Token ids go from 0 to {tokenizer.size - 1:,}. Use this model's tokenizer."
        elif marker := special.intersection(plain):
            problem = (
                f"The id {min(marker)} is a special token, and only a start token at the start is "
                "allowed. Send a conversation to /v1/chat/completions, which adds the chat markers."
            )
        elif (text := tokenizer.decode(plain)).endswith(REPLACEMENT):
            problem = "The token ids end inside a character. Send the prompt as text."
        else:
            return Prompt(text, tuple(ids))
        raise ApiError(400, problem, "invalid_value", "prompt")

    def _prompt(self, message: Message, style: Style, param: str) -> Prompt:
        try:
            return self.prompter.build(_as_read(message), style)
        except TemplateError as error:
            text = f"The model's chat template refuses these messages ({describe(error)})."
            raise ApiError(400, text, "invalid_value", param) from None

    def _check_length(self, prompt: Prompt, param: str) -> None:
        if not prompt.ids:
            raise ApiError(400, "The prompt is empty.", "invalid_value", param)
        if len(prompt.ids) > (limit := self.settings.max_prompt_tokens):
            raise _too_long(f"The prompt has {len(prompt.ids):,} tokens, and {limit:,}", param)

    def _new_tokens(self, asked: int, prompt: Prompt, second: Prompt | None, param: str) -> int:
        most = min(asked, self.settings.max_tokens)
        if not (context := self.context_length):
            return most
        if len(prompt.ids) >= context:
            counts = f"The prompt has {len(prompt.ids):,} tokens and the reply needs one"
            raise _too_long(f"{counts}, and {context:,} together", param)
        # The reply is cut short, or refused, sooner than written without its second stream.
        room = context - max(len(prompt.ids), len(second.ids if second else ()))
        if room < 1:
            message = "This method needs more than the model's context. Choose another as 'model'."
            raise ApiError(400, message, "context_length_exceeded", "model")
        return min(most, room)


def _too_long(counts: str, param: str) -> ApiError:
    return ApiError(400, f"{counts} is the limit.", "context_length_exceeded", param)


def _conversation(turns: Sequence[ChatMessage]) -> Message:
    system = "\n\n".join(turn.content for turn in turns if turn.is_system) or None
    *history, (_, last) = _parts([turn for turn in turns if not turn.is_system])
    return Message(last, system, tuple(history))


def _parts(turns: Sequence[ChatMessage]) -> Iterator[tuple[str, str]]:
    """Few chat templates know tools, so a result is told to the model as the user's turn."""
    tools = {call.id: call.function.name for turn in turns for call in turn.tool_calls}
    told: list[str] = []
    for turn, following in zip(turns, [*turns[1:], None], strict=True):
        if turn.role == "assistant":
            if turn.reasoning_content:
                yield THINKING, turn.reasoning_content
            yield turn.role, turn.content
            for call in turn.tool_calls:
                name, arguments = json.dumps(call.function.name), call.function.arguments
                yield ARGUMENTS, f'{{"name": {name}, "arguments": {arguments}}}'
            continue
        is_result = turn.role == "tool"
        label = f"Result of {tools.get(turn.tool_call_id, 'the tool')}:\n" * is_result
        told.append(label + turn.content)
        # Some templates refuse two turns of the user's in a row.
        if not (is_result and following and following.role != "assistant"):
            yield "user", "\n\n".join(told)
            told = []


def _as_read(message: Message) -> Message:
    """What the model reads: no earlier thinking, and each call at the end of its turn."""
    history: list[tuple[str, str]] = []
    for role, text in message.history:
        if role == ARGUMENTS:
            said = history.pop()[1] if history and history[-1][0] == "assistant" else ""
            history.append(("assistant", f"{said}\n{text}" if said else text))
        elif role != THINKING:
            history.append((role, text))
    return replace(message, history=tuple(history))


def _last_words(body: ChatRequest) -> str:
    """All the turns run together, so that a short or empty last one hides nothing."""
    texts = (
        text.strip()
        for turn in body.messages
        for text in (turn.content, *(call.function.arguments for call in turn.tool_calls))
    )
    return " ".join(filter(None, texts))
