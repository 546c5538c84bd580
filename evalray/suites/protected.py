"""Giving a run its protected text, in the version that the run began with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from evalray.blocklist.index import content_digest
from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.errors import InputError
from evalray.methods import Method
from evalray.methods.spec import prepare_method
from evalray.models.checkpoint import find_checkpoint
from evalray.models.retrieval import Retriever
from evalray.models.tokenizer import Tokenizer
from evalray.runs import RunFolder
from evalray.runs.location import resolve_output
from evalray.runs.manifest import MATCHING, PROTECTED_CONTENT
from evalray.settings import RunSettings
from evalray.suites.settings import ProtectionSettings
from evalray.text import RULE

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
