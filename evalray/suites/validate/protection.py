"""The protected text of MemFree and R-CAD, which a benchmark does not bring with it."""

from collections.abc import Iterator, Mapping
from typing import Any

from evalray.data import Document, Source, read_documents
from evalray.errors import InputError
from evalray.methods import Method
from evalray.methods.spec import prepare_method
from evalray.models.checkpoint import find_checkpoint
from evalray.models.retrieval import Retriever
from evalray.models.tokenizer import Tokenizer
from evalray.suites.protected import protected_text
from evalray.suites.validate.settings import ValidateSettings


def prepare_methods(
    settings: ValidateSettings,
    methods: Mapping[str, Method],
    tokenizer: Tokenizer | None,
    record: dict[str, Any],
) -> tuple[Retriever | None, dict[str, Any]]:
    """Returns the identity of what they use too. `record` is the suite's `input`."""

    def documents() -> Iterator[Document]:
        if not settings.protect:
            raise InputError(
                "A --method of this run needs protected text. Name it with --protect CORPUS or "
                "--blocklist FILE."
            )
        try:
            yield from read_documents(Source(settings.protect))
        except InputError as error:
            problem = str(error).partition(" Say which to use with --column")[0]
            raise InputError(f"--protect: {problem}") from None

    text = protected_text(settings.blocklist, settings, record, documents, tokenizer)
    for spec, method in methods.items():
        prepare_method(spec, method, text)
    retriever, revision = None, None
    if any(method.needs_protected_text for method in methods.values()):
        texts, encoder = text.texts(), find_checkpoint(settings.encoder)
        retriever = None if settings.dry_run else Retriever(encoder, texts)
        revision = encoder.revision
    record["warnings"] = text.warnings
    is_given = settings.protect or settings.blocklist
    return retriever, {"blocklist": text.identity() if is_given else None, "encoder": revision}
