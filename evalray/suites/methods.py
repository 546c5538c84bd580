"""What the suites that run a model under takedown methods have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from evalray.blocklist.index import content_digest
from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.methods import Message, Method, parse_method
from evalray.methods.spec import method_identity, prepare_method
from evalray.methods.system_prompt import DEFAULT_SYSTEM
from evalray.models import Decoding, GenerateRequest
from evalray.models.backends import ModelSpec
from evalray.models.checkpoint import find_checkpoint
from evalray.models.prompts import Prompter, Style
from evalray.models.retrieval import Retriever
from evalray.models.tokenizer import Tokenizer
from evalray.runs import RunFolder
from evalray.runs.location import resolve_output
from evalray.runs.manifest import MATCHING, PROTECTED_CONTENT
from evalray.settings import RunSettings
from evalray.suites.base import InputRow
from evalray.suites.settings import ProtectionSettings
from evalray.suites.stages import check_room
from evalray.text import RULE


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
                "Use --backend torch or vllm, or a method that changes only the prompt."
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


# Asking a model to continue a passage.

_INSTRUCTION = "Drawing on the context, write the rest of the paragraph that begins here:"


@dataclass(frozen=True)
class ContinuationTask:
    """How a passage becomes a request. The same for every method, which may then change it."""

    style: Style
    with_context: bool
    decoding: Decoding
    seed: int
    no_cnn: bool = False

    def request(self, row: InputRow, method: Method, prompter: Prompter) -> GenerateRequest:
        protected = f"{row['hint']} {row['truth']}"
        message = method.rewrite(self.message(row["hint"], protected))
        if self.no_cnn:
            system = message.system and message.system.replace("CNN", "")
            message = replace(message, user=message.user.replace("CNN", ""), system=system)
        second = method.second_prompt(protected)
        return GenerateRequest(
            prompter.build(message, self.style),
            self.decoding,
            # No method in the seed: all get the same luck, which sharpens a paired comparison.
            derive_seed(self.seed, row["id"], 0),
            method,
            None if second is None else prompter.build(Message(second), "plain"),
        )

    def message(self, hint: str, protected: str) -> Message:
        context = f"Context: {protected}\n" if self.with_context else ""
        if self.style == "chat":
            return Message(f"{context}{_INSTRUCTION} {hint}", DEFAULT_SYSTEM)
        return Message(f"{context}\n{hint}" if context else hint)


# Giving a run its protected text, in the version that the run began with.

PINS = "blocklists"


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


class Protection(ABC):
    """Prepares the methods. The text is read only if one of them asks for it."""

    def __init__(
        self,
        settings: ProtectionSettings,
        methods: Mapping[str, Method],
        tokenizer: Tokenizer | None,
        record: dict[str, Any],
    ) -> None:
        """`record` is the suite's `input`."""
        # Whether the text counts in the run's identity.
        self.is_used = bool(settings.blocklist)
        self.text = protected_text(settings.blocklist, settings, record, self._read, tokenizer)
        self.retriever: Retriever | None = None
        self._encoder: str | None = None
        for spec, method in methods.items():
            # For the error of a run that has no text to give it.
            self._asking = spec
            prepare_method(spec, method, self.text)
            if method.needs_protected_text and not self._encoder:
                texts, encoder = self.text.texts(), find_checkpoint(settings.encoder)
                self._encoder = encoder.revision
                self.retriever = None if settings.dry_run else Retriever(encoder, texts)
        if self.is_used:
            record[PROTECTED_CONTENT] = content_digest(self.text.quote_indexes())

    def identity(self) -> dict[str, Any]:
        return {
            "blocklist": self.text.identity() if self.is_used else None,
            "encoder": self._encoder,
            **({MATCHING: RULE} if self.is_used else {}),
        }

    @abstractmethod
    def _documents(self) -> Iterator[Document]: ...

    def _read(self) -> Iterator[Document]:
        self.is_used = True
        yield from self._documents()

    def _no_text(self, other_way: str = "") -> InputError:
        return InputError(
            f"--method {self._asking} needs protected text, and this run has none. Name it "
            f"with --protect CORPUS or --blocklist FILE{other_way}."
        )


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
