"""Giving a run its protected text, in the version that the run began with."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from evalray.blocklist.protected import ProtectedText
from evalray.data import Document
from evalray.errors import InputError
from evalray.models.tokenizer import Tokenizer
from evalray.runs import RunFolder
from evalray.runs.location import resolve_output
from evalray.settings import RunSettings

_KEY = "blocklists"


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
        record[_KEY] = protected.pins
    return protected


def _pins(settings: RunSettings) -> Sequence[dict[str, Any]]:
    if settings.overwrite or not settings.output:
        return ()
    try:
        saved = RunFolder(resolve_output(settings.output)).read_manifest()
    except InputError:
        return ()
    # Showing a finished run again would pass its numbers off as those of today's blocklist.
    if saved.status == "finished" and not settings.retry_failed:
        return ()
    return list(saved.input.get(_KEY, ()))
