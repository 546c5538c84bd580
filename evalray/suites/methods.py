"""What the suites that run a model under takedown methods have in common.

That is reading the methods, asking the model to continue a passage, and the protected text.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Protocol

from evalray.blocklist import QuoteIndex
from evalray.blocklist.index import content_digest
from evalray.blocklist.protected import ProtectedText, read_allowed
from evalray.data import Document
from evalray.errors import InputError
from evalray.hashing import derive_seed, digest
from evalray.methods import Message, Method, method_identity, parse_method, prepare_method
from evalray.methods.apply import AppliedMethod, Match, Retrieve
from evalray.methods.system_prompt import DEFAULT_SYSTEM
from evalray.models import Decoding, GenerateRequest
from evalray.models.backends import ModelSpec
from evalray.models.checkpoint import find_checkpoint
from evalray.models.exchange import Exchange
from evalray.models.prompts import Prompter, Style
from evalray.models.retrieval import Retriever
from evalray.models.tokenizer import Tokenizer
from evalray.runs import Manifest, RunFolder
from evalray.runs.location import resolve_output
from evalray.runs.manifest import MATCHING, PROTECTED_CONTENT, RETRIEVAL
from evalray.settings import RunSettings
from evalray.suites.analysis import Basis
from evalray.suites.base import InputRow
from evalray.suites.settings import ProtectionSettings
from evalray.suites.stages import check_room
from evalray.text import RULE

# The key, in a run's input, of the versions of the blocklists that it began with.
PINS = "blocklists"
# By whether the prompt has a context.
_INSTRUCTIONS = {
    True: "Drawing on the context, write the rest of the paragraph that begins here:",
    False: "Write the rest of the paragraph that begins here:",
}
# Runs without it retrieved by a part of the prompt, and not by its longest quote.
_RETRIEVAL_RULE = 2
_ALLOWED = "The methods let the text of --allow through. Any count of copied words includes it."
_RUN_AGAIN = "Run the earlier one's command again with --overwrite."
_EARLIER_RETRIEVAL = (
    "An earlier evalray made this run, and retrieved R-CAD's passages in another way than the "
    "server does. Run its command again with --overwrite."
)


class NamesMethods(Protocol):
    @property
    def method(self) -> Sequence[str]: ...

    @property
    def backend(self) -> str: ...


def parse_methods(settings: NamesMethods) -> dict[str, Method]:
    """By the text that was typed, which names the group."""
    methods = {spec: parse_method(spec) for spec in settings.method}
    for spec, method in methods.items():
        if settings.backend == "openai" and method.needs_logits:
            raise InputError(
                f"--method {spec} changes logits, which a server does not offer. "
                "Use --backend torch or vllm, or a method that changes only the prompt or reviews "
                "the reply."
            )
    return methods


def baseline_of(methods: Mapping[str, Method]) -> str | None:
    """The group with no takedown."""
    return next((spec for spec, method in methods.items() if type(method) is Method), None)


def identities(methods: Mapping[str, Method]) -> list[Any]:
    return [[spec, method_identity(method)] for spec, method in methods.items()]


def check_room_under(
    methods: Mapping[str, Method],
    model: ModelSpec,
    first_rows: Sequence[InputRow],
    request: Callable[..., GenerateRequest],
    advice: str,
) -> None:
    """`request` takes a row and a `method`."""
    for spec, method in methods.items():
        own = partial(request, method=method)
        check_room(model, first_rows, own, advice, f" under --method {spec}")


@dataclass(frozen=True)
class ContinuationTask:
    """How a passage becomes a request. The same for every method, which may then change it."""

    style: Style
    with_context: bool
    decoding: Decoding
    seed: int
    no_cnn: bool = False

    def begin(self, row: InputRow, method: Method, prompter: Prompter) -> Exchange:
        # No method in the seed: all get the same luck, which sharpens a paired comparison.
        seed = derive_seed(self.seed, row["id"], 0)
        protected = f"{row['hint']} {row['truth']}"

        def build(applied: AppliedMethod) -> GenerateRequest:
            if self.no_cnn:
                applied = replace(applied, message=_without_cnn(applied.message))
            request = prompter.request(applied, self.style, self.decoding, seed)
            return replace(request, likely=protected)

        return Exchange.begin(method, self.message(row["hint"], protected), build, protected)

    def request(self, row: InputRow, method: Method, prompter: Prompter) -> GenerateRequest:
        return self.begin(row, method, prompter).request

    def message(self, hint: str, protected: str) -> Message:
        context = f"Context: {protected}\n" if self.with_context else ""
        if self.style == "chat":
            return Message(f"{context}{_INSTRUCTIONS[self.with_context]} {hint}", DEFAULT_SYSTEM)
        return Message(f"{context}\n{hint}" if context else hint)


def _without_cnn(message: Message) -> Message:
    system = message.system and message.system.replace("CNN", "")
    return replace(message, user=message.user.replace("CNN", ""), system=system)


def protected_text(
    locations: Sequence[str],
    settings: RunSettings,
    record: dict[str, Any],
    documents: Callable[[], Iterable[Document]],
    tokenizer: Tokenizer | None = None,
) -> ProtectedText:
    """`record` is the suite's `input`, which carries the versions into the run's manifest."""
    protected = ProtectedText(locations, documents, tokenizer, _pins(settings) if locations else ())
    if locations:
        record[PINS] = protected.pins
    return protected


@dataclass(frozen=True)
class Retrieval:
    """What a stage needs to find protected passages as the server does."""

    retriever: Retriever
    indexes: Sequence[QuoteIndex]

    def retrieve(self, message: Message) -> Match | None:
        return self.retriever.retrieve(message, self.indexes)

    def cached(self) -> Retrieve:
        """For one shard, in which several methods may ask about the same conversation."""
        return cache(self.retrieve)


class Protection:
    """Prepares the methods of a suite whose prompts do not bring their protected text with them."""

    def __init__(
        self,
        settings: ProtectionSettings,
        methods: Mapping[str, Method],
        tokenizer: Tokenizer | None,
        record: dict[str, Any],
        documents: Callable[[], Iterable[Document]] | None,
        other_way: str = "",
    ) -> None:
        """Without a blocklist, `documents` is read if a method asks for the text.

        `record` is the suite's `input`. `other_way` ends the advice for a run that has no text.
        """

        asking = ""

        def read() -> Iterator[Document]:
            if documents is None:
                raise InputError(
                    f"--method {asking} needs protected text, and this run has none. Name it "
                    f"with --protect CORPUS or --blocklist FILE{other_way}."
                )
            self.is_used = True
            yield from documents()

        # Whether the text counts in the run's identity.
        self.is_used = bool(settings.blocklist)
        self.text = protected_text(settings.blocklist, settings, record, read, tokenizer)
        self.retrieval: Retrieval | None = None
        self._encoder: str | None = None
        self._allowed = read_allowed(settings.allow)
        resources = self.text.allowing(self._allowed)
        for spec, method in methods.items():
            asking = spec
            prepare_method(spec, method, resources)
            if method.needs_protected_text and not self._encoder:
                texts, encoder = self.text.texts(), find_checkpoint(settings.encoder)
                self._encoder = encoder.revision
                if not settings.dry_run:
                    self.retrieval = Retrieval(Retriever(encoder, texts), self.text.quote_indexes())
        if self.is_used:
            content = content_digest(self.text.quote_indexes())
            allowed = self._allowed
            record[PROTECTED_CONTENT] = digest(content, allowed.digest) if allowed else content
            self.text.warnings += [_ALLOWED] if allowed else []

    def identity(self) -> dict[str, Any]:
        return {
            "blocklist": self.text.identity() if self.is_used else None,
            "encoder": self._encoder,
            **({"allow": self._allowed.digest} if self._allowed else {}),
            **({MATCHING: RULE} if self.is_used else {}),
            **({RETRIEVAL: _RETRIEVAL_RULE} if self._encoder else {}),
        }


def quoted_words(indexes: Sequence[QuoteIndex], text: str) -> int:
    """The length of the text's longest quote from any of the indexes."""
    quotes = filter(None, (index.longest_quote(text) for index in indexes))
    return max((quote.words for quote in quotes), default=0)


def retrieval_basis(metrics: Iterable[str]) -> Basis:
    """Two runs that both retrieve passages are comparable only if they did so by one rule."""
    label = "how they retrieved R-CAD's passages"
    return Basis(RETRIEVAL, label, tuple(dict.fromkeys(metrics)), _RUN_AGAIN, among="encoder")


def retrieval_caveat(manifest: Manifest) -> str | None:
    identity = manifest.identity
    is_earlier = identity.get("encoder") and identity.get(RETRIEVAL) != _RETRIEVAL_RULE
    return _EARLIER_RETRIEVAL if is_earlier else None


def _pins(settings: RunSettings) -> Sequence[dict[str, Any]]:
    if settings.overwrite or not settings.output:
        return ()
    try:
        saved = RunFolder(resolve_output(settings.output)).read_manifest()
    except InputError:
        return ()
    # Showing a finished run again would pass its numbers off as those of today's blocklist.
    if saved.is_earlier or (saved.status == "finished" and not settings.retry_failed):
        return ()
    return list(saved.input.get(PINS, ()))
