"""The methods on offer and the protected text behind them, kept at its newest version."""

import logging
import secrets
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jinja2 import TemplateError

from evalray.blocklist import Quote, QuoteIndex
from evalray.blocklist.index import check_text
from evalray.blocklist.live import LiveBlocklist, Status
from evalray.blocklist.protected import ProtectedText
from evalray.data import read_documents
from evalray.errors import EvalrayError, describe
from evalray.hashing import derive_seed
from evalray.methods import Message, Method
from evalray.methods.memfree import MemFree
from evalray.methods.spec import prepare_method
from evalray.models import Decoding, GenerateRequest, Prompt
from evalray.models.checkpoint import Checkpoint
from evalray.models.encoder import Encoder
from evalray.models.prompts import Prompter, Style
from evalray.models.retrieval import Retriever
from evalray.models.tokenizer import Tokenizer, plain_text
from evalray.serve.errors import ApiError
from evalray.serve.schemas import ChatRequest, CompletionRequest
from evalray.serve.settings import ServeSettings
from evalray.text.folding import fold
from evalray.text.letters import words_in

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1
# Characters that hold more than any n-gram. Tokenising a book would hold up the replies.
_ENOUGH_TO_COUNT = 20_000
# A quote of this many words is looked up by itself too.
_TELLING_QUOTE = 8


class ServedMethods:
    def __init__(
        self, settings: ServeSettings, methods: Mapping[str, Method], tokenizer: Tokenizer
    ) -> None:
        """Fails where there is no protected text to be had. Loads no weights."""
        self.methods, self._tokenizer = methods, tokenizer
        self.live = LiveBlocklist(settings.blocklist, tokenizer) if settings.blocklist else None
        if self.live:
            self._newest = self.live.current
        else:
            assert settings.source
            self._newest = ProtectedText((), partial(read_documents, settings.source), tokenizer)
        self._indexes: list[QuoteIndex] = []
        self._retriever: Retriever | None = None
        # On a thread of its own: a book takes long to embed, and the next takedown cannot wait.
        self._embedder = ThreadPoolExecutor(1, "evalray-embedding")
        self.embedding: Future[None] | None = None
        self._embedding_problem: str | None = None
        self._closed = threading.Event()
        self.after_preparing: Callable[[], None] = lambda: None
        self._prepare(self._newest)

    def start(self, encoder: Checkpoint) -> Encoder:
        """Embed the passages, if a method retrieves any, and follow the blocklist from now on."""
        retrieves = any(method.needs_protected_text for method in self.methods.values())
        retriever = Retriever(encoder, self._newest.texts() if retrieves else ())
        loaded = retriever.load()
        self._retriever = retriever if retrieves else None
        if self.live:
            self.live.follow(self._update)
        return loaded

    def close(self) -> None:
        if self.live:
            self.live.close()
        self._closed.set()
        self._embedder.shutdown(wait=False)

    @property
    def status(self) -> Status:
        if self.live:
            status = self.live.status
            return replace(status, problem=status.problem or self._embedding_problem)
        index = self._indexes[0]
        return Status(index.digest, index.documents, reachable=True, age=0.0, problem=None)

    @property
    def warnings(self) -> list[str]:
        return list(filter(None, (index.warning for index in self._indexes)))

    def check(self, text: str, min_words: int) -> dict[str, Any]:
        return check_text(self._indexes, text, min_words)

    def longest_quote(self, text: str) -> Quote | None:
        found = filter(None, (index.longest_quote(text) for index in self._indexes))
        return max(found, key=lambda quote: quote.words, default=None)

    def blind_to(self, text: str) -> list[str]:
        """The MemFree methods in whose units the text is shorter than one n-gram."""
        start = text[:_ENOUGH_TO_COUNT]
        (ids,) = self._tokenizer.encode_texts([start])
        lengths = {"token": len(ids), "word": words_in(start), "char": len(fold(start))}
        return [
            name
            for name, method in self.methods.items()
            if isinstance(method, MemFree) and lengths[method.unit] < method.n
        ]

    def second_prompt(self, method: Method, message: Message) -> str | None:
        retriever = self._retriever
        if retriever is None or not method.needs_protected_text:
            return None
        queries = [plain_text(message)]
        quote = self.longest_quote(queries[0])
        # Padding dilutes an embedding, but does not hide the words that it surrounds.
        if quote and quote.words >= _TELLING_QUOTE:
            queries.append(queries[0][quote.start : quote.end])
        matches = filter(None, map(retriever.nearest, dict.fromkeys(queries)))
        best = max(matches, key=lambda match: match.similarity, default=None)
        if best and method.applies_at(best.similarity):
            return method.second_prompt(best.text)
        return None

    def _update(self, protected: ProtectedText) -> None:
        try:
            self._prepare(protected)
        finally:
            self.after_preparing()
            self._newest = protected
            if self._retriever:
                self.embedding = self._embedder.submit(self._embed_newest)

    def _embed_newest(self) -> None:
        while self._retriever and not self._closed.is_set():
            try:
                self._retriever = self._retriever.updated(self._newest.texts())
            except Exception as error:
                if not self._embedding_problem:
                    logger.warning("New passages cannot be retrieved: %s", describe(error))
                self._embedding_problem = describe(error)
                self._closed.wait(_RETRY_SECONDS)
            else:
                self._embedding_problem = None
                return

    def _prepare(self, protected: ProtectedText) -> None:
        """A method that fails does not keep the newer text from the others."""
        self._indexes = protected.quote_indexes()
        failures = []
        for spec, method in self.methods.items():
            try:
                prepare_method(spec, method, protected)
            except EvalrayError as error:
                failures.append(error)
        if failures:
            raise failures[0]


# From what a caller sent to what the model is asked, under a method that it cannot undo.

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
