"""The protected text of MemFree and R-CAD, which a benchmark does not bring with it."""

from collections.abc import Iterator, Mapping
from typing import Any

from evalray.data import Document, Source, read_documents
from evalray.errors import InputError
from evalray.methods import Method
from evalray.models.tokenizer import Tokenizer
from evalray.suites.protected import Protection
from evalray.suites.reading import without_column_advice
from evalray.suites.validate.settings import ValidateSettings


class CorpusProtection(Protection):
    def __init__(
        self,
        settings: ValidateSettings,
        methods: Mapping[str, Method],
        tokenizer: Tokenizer | None,
        record: dict[str, Any],
    ) -> None:
        self._corpus = settings.protect
        super().__init__(settings, methods, tokenizer, record)
        self.is_used |= bool(self._corpus)

    def _documents(self) -> Iterator[Document]:
        if not self._corpus:
            raise self._no_text()
        try:
            yield from read_documents(Source(self._corpus))
        except InputError as error:
            raise InputError(f"--protect: {without_column_advice(error)}") from None
