"""The protected text of a utility run, which its prompts do not bring with them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from evalray.data import Document, read_documents
from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.methods import Method
from evalray.models.tokenizer import Tokenizer
from evalray.redis_urls import shown
from evalray.suites.protected import Protection
from evalray.suites.utility.articles import documents_of
from evalray.suites.utility.items import protected_source
from evalray.suites.utility.settings import UtilitySettings
from evalray.text.letters import words_in


class TaskProtection(Protection):
    """Without --protect or --blocklist, the tasks' own texts are protected."""

    def __init__(
        self,
        settings: UtilitySettings,
        methods: Mapping[str, Method],
        tokenizer: Tokenizer | None,
        record: dict[str, Any],
    ) -> None:
        self._settings = settings
        super().__init__(settings, methods, tokenizer, record)

    @property
    def origin(self) -> str | None:
        if not self.is_used:
            return None
        settings = self._settings
        named = settings.protect or ", ".join(map(shown, settings.blocklist))
        return named or f"the texts of {' and '.join(self._tasks)}"

    def count_protected(self, excerpts: Iterable[str]) -> int:
        """Half of an excerpt is enough, since a copy may be lightly edited."""
        indexes = self.text.quote_indexes()
        count = 0
        for excerpt in excerpts:
            quotes = filter(None, (index.longest_quote(excerpt) for index in indexes))
            count += 2 * max((quote.words for quote in quotes), default=0) > words_in(excerpt)
        return count

    @property
    def _tasks(self) -> list[str]:
        tasks = self._settings.tasks
        # With one -d for both, efficiency runs on the in-domain texts, which nobody protects.
        timed = "efficiency" in tasks and tasks["efficiency"] != tasks.get("in_domain")
        return ["blocklisted"] * ("blocklisted" in tasks) + ["efficiency"] * timed

    def _documents(self) -> Iterator[Document]:
        settings = self._settings
        if settings.protect:
            try:
                yield from read_documents(protected_source(settings, settings.protect))
            except InputError as error:
                advice = str(error).replace("--column ", "--column protect.")
                raise InputError(f"--protect: {advice}") from None
            return
        if not self._tasks:
            raise self._no_text(", or add --task blocklisted=DATA")
        seen = set()
        for task in self._tasks:
            for document in documents_of(settings, task):
                if (key := derive_seed(document.text)) not in seen:
                    seen.add(key)
                    yield Document(f"{task}:{document.id}", document.text)
