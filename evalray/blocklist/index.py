"""The exact index that finds which runs of words a text shares with protected documents."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from evalray._util.files import WorkerFile
from evalray.blocklist import stores
from evalray.blocklist.allowed import AllowedText, Stretch
from evalray.blocklist.ingest import NewSegments
from evalray.blocklist.manifest import BlocklistManifest
from evalray.blocklist.migration import current_index
from evalray.blocklist.segment import Segment
from evalray.blocklist.storage import REBUILD, place, resolve
from evalray.blocklist.stores import MANIFEST, MANIFEST_FILE, draft_in
from evalray.data import Document
from evalray.errors import InputError
from evalray.hashing import digest
from evalray.text.chains import find_chains
from evalray.text.letters import Folded
from evalray.text.search import (
    END,
    PLACE,
    START,
    WORDS,
    Found,
    Longs,
    find_quotes,
    first_place,
    look_up,
    outermost,
)

logger = logging.getLogger(__name__)

# Without a tokenizer, n and the error rate decide nothing.
_WITHOUT_FILTER = BlocklistManifest(n=1, error_rate=0.5)


@dataclass(frozen=True)
class Quote:
    """A stretch of a text, `text[start:end]`, that copies `words` words of a protected document.

    `document` is that document's name in the blocklist.
    """

    words: int
    document: str
    start: int
    end: int


class QuoteIndex:
    """Finds the runs of words that a text shares with protected documents, exactly.

    Get one as `Blocklist.index`, or from `open` or `build`. Case, spacing and punctuation do not
    count. Ties go to the earliest place in the text, then to the document that was added first.

    The indexes that a method gets under `--allow` find no quote that is allowed, and leave a long
    allowed passage out of the `words` of a quote that holds it.
    """

    allowed: AllowedText | None = None

    def __init__(self, path: Path, manifest: dict[str, Any], verify: bool) -> None:
        if not _is_present(path, manifest):
            raise InputError(
                f"The quote index {path} is missing, incomplete or holds other documents. A "
                f"blocklist is its file and this folder together. {REBUILD}"
            )
        self.path = path
        self.digest: str = manifest["digest"]
        self.segments = [Segment(path / name, verify) for name in manifest["segments"]]
        self.documents = sum(segment.documents for segment in self.segments)
        self.words = sum(segment.words for segment in self.segments)
        self._manifest = manifest

    @classmethod
    def open(cls, path: str | Path) -> "QuoteIndex":
        """Open the index in the folder `path`, and verify its checksums."""
        path = resolve(path)
        if not (path / MANIFEST).is_file():
            raise InputError(
                f"There is no quote index at {path}. `evalray blocklist build -o FILE` writes one "
                "to FILE.index."
            )
        while True:
            manifest, _ = MANIFEST_FILE.read(path / MANIFEST)
            try:
                index = cls(*current_index(path, manifest), verify=True)
            except InputError:
                # A writer may have swept the segments away since the manifest was read.
                if MANIFEST_FILE.read(path / MANIFEST)[0] == manifest:
                    raise
            else:
                if index.warning:
                    logger.warning("%s", index.warning)
                return index

    @classmethod
    def build(
        cls, path: str | Path, documents: Iterable[Document], overwrite: bool = False
    ) -> "QuoteIndex":
        """Index documents, without keeping their text or a token filter.

        Args:
            path: The folder to write.
            documents: The documents. Blank and repeated texts are skipped.
            overwrite: Whether to replace an index that is already there.

        Returns:
            The new index.
        """
        path = resolve(path)
        with stores.locked(path):
            stores.require_free(path, overwrite)
            with draft_in(path.parent, f".{path.name}.draft") as draft:
                with_text = (document for document in documents if document.text.strip())
                new = NewSegments(draft, _WITHOUT_FILTER, (), with_text)
                manifest = _WITHOUT_FILTER.plus(*new.segments).index
                path.mkdir(exist_ok=True)
                for name in manifest["segments"]:
                    place(draft / name, path / name)
            stores.publish(path, manifest)
            return cls(path, manifest, verify=False)

    def __reduce__(self) -> tuple[Callable[..., "QuoteIndex"], tuple[Any, ...], dict[str, Any]]:
        names = tuple(self._manifest["segments"])
        # Without names, the whole folder would be meant.
        path = WorkerFile(self.path, names) if names else self.path
        return _reopen, (path, self._manifest), {"allowed": self.allowed}

    @property
    def warning(self) -> str | None:
        if not (rough := sum(one.documents for one in self.segments if not one.is_exact)):
            return None
        return (
            f"An earlier evalray kept only the words of {rough:,} of the protected documents, "
            "without their text, so counts of copied words may be low until the blocklist is "
            "rebuilt with `evalray blocklist build --overwrite`."
        )

    def longest_quote(self, text: str) -> Quote | None:
        """Return the longest run of words that `text` shares with one document, or None."""
        return _Search([self], text).longest()

    def near_quote(self, text: str) -> Quote | None:
        """Return the longest copy in `text` when small changes are allowed, or None.

        Such a copy is a chain of one document's runs, with at most two words between neighbours.
        It never has fewer words than `longest_quote`.
        """
        return _Search([self], text).copies()[1]

    def quotes(self, text: str, min_words: int) -> list[Quote]:
        """Find every quote in a text.

        Args:
            text: The text to search.
            min_words: The fewest words in a row that count as a quote.

        Returns:
            The quotes, in the text's order. Runs of one document that overlap make one quote,
            whose `words` are those of its longest run.
        """
        return _Search([self], text).stretches(min_words)


def allowing(index: QuoteIndex, allowed: AllowedText) -> QuoteIndex:
    """The same index, as a method sees it under `--allow`."""
    other = object.__new__(QuoteIndex)
    vars(other).update(vars(index), allowed=allowed)
    return other


def content_digest(indexes: Sequence[QuoteIndex]) -> str:
    """Equal for indexes of the same texts, whatever their names, order and segments."""
    segments = [segment for index in indexes for segment in index.segments]
    keys = np.unique(np.concatenate([np.empty(0, np.uint64), *(one.keys for one in segments)]))
    return digest(sha256(keys.data).hexdigest(), all(one.is_exact for one in segments))


def find_copies(indexes: Sequence[QuoteIndex], text: str) -> tuple[Quote | None, Quote | None]:
    """The longest quote and the near quote of any of these indexes' documents."""
    return _Search(indexes, text).copies()


def find_passages(
    indexes: Sequence[QuoteIndex], text: str, min_words: int
) -> tuple[Quote | None, Quote | None, list[Quote]]:
    """What `find_copies` gives, and every near quote of `min_words` or more, the longest first."""
    search = _Search(indexes, text)
    longest, near = search.copies()
    if near is None or near.words < min_words:
        return longest, near, []
    return longest, near, search.passages(near, min_words)


def check_text(indexes: Sequence[QuoteIndex], text: str, min_words: int) -> dict[str, Any]:
    """What `evalray blocklist check` and the server's check both say. Its words are the text's."""
    search = _Search(indexes, text)
    longest, near = search.copies()
    return {
        "longest_quote": longest.words if longest else 0,
        "document": longest.document if longest else None,
        "near_quote": near.words if near else 0,
        "near_document": near.document if near else None,
        "quotes": [
            asdict(quote) | {"text": text[quote.start : quote.end]}
            for quote in search.stretches(min_words)
        ],
    }


class _Search:
    def __init__(self, indexes: Sequence[QuoteIndex], text: str) -> None:
        segments = [segment for index in indexes for segment in index.segments]
        self._segments, self._text = segments, Folded(text)
        self._allowed = [index.allowed for index in indexes for _ in index.segments]
        # For each segment, the first arguments of every search.
        letters = self._text.letters
        self._asked = [(letters, one.array, look_up(letters, one.array, 1)) for one in segments]
        # Repetitive text makes the same quote many times.
        self._sources: dict[tuple[int, int, bytes], str] = {}

    def longest(self) -> Quote | None:
        best, source = (0, 0, 1, 0), None
        for number, asked in enumerate(self._asked):
            found = find_quotes(*asked, best[WORDS], True)
            if len(found) and (source is None or _rank(found[-1]) > _rank(best)):
                best, source = tuple(found[-1].tolist()), number
        if source is None:
            return None
        if self._counted(source, best) == best[WORDS]:
            return self._quote(source, best)
        most, runs = (0, 0, 0), self._outermost(1)
        for at, (*run, number) in sorted(enumerate(runs), key=lambda pair: -pair[1][WORDS]):
            if run[WORDS] >= most[0]:
                most = max(most, (self._counted(number, run), -at, number))
        words, at, source = most
        return replace(self._quote(source, tuple(runs[-at][:-1])), words=words) if words else None

    def copies(self) -> tuple[Quote | None, Quote | None]:
        best = longest = self.longest()
        for number, chains in enumerate(self._chains):
            if chains[:, WORDS].max(initial=0) > (best.words if best else 0):
                best = self._near_quote(number, chains[chains[:, WORDS].argmax()])
        return longest, best

    def passages(self, near: Quote, min_words: int) -> list[Quote]:
        """Documents share phrases, so one that lies mostly within longer passages is dropped."""
        found = [near, *self._runs(min_words)]
        for number, chains in enumerate(self._chains):
            found += [
                self._near_quote(number, one) for one in chains[chains[:, WORDS] >= min_words]
            ]
        is_free, kept = np.ones(len(self._text.text), np.bool_), []
        for quote in sorted(found, key=lambda quote: -quote.words):
            share = is_free[quote.start : quote.end].mean()
            if share > 0.5 or share * quote.words >= min_words:
                is_free[quote.start : quote.end] = False
                kept.append(quote)
        return kept

    def stretches(self, min_words: int) -> list[Quote]:
        stretches: list[Quote] = []
        latest: dict[str, int] = {}
        for quote in self._runs(min(max(min_words, 1), len(self._text.letters.codes))):
            at = latest.get(quote.document)
            if at is not None and quote.start < stretches[at].end:
                words = max(quote.words, stretches[at].words)
                stretches[at] = replace(stretches[at], words=words, end=quote.end)
            else:
                latest[quote.document] = len(stretches)
                stretches.append(quote)
        return stretches

    @cached_property
    def _chains(self) -> list[Longs]:
        tables = [find_chains(*asked) for asked in self._asked]
        for number, chains in enumerate(tables):
            if self._allowed[number]:
                chains[:, WORDS] = [self._counted(number, chain) for chain in chains.tolist()]
        return tables

    def _counted(self, number: int, found: Sequence[int]) -> int:
        """The words of a run or a chain, less those that are allowed."""
        if (allowed := self._allowed[number]) is None:
            return found[WORDS]
        copy = Stretch(self._text.letters, found[START], found[END])
        end = found[-1] if len(found) > PLACE + 1 else found[PLACE] + copy.end - copy.start
        source = Stretch(self._segments[number].array.letters, found[PLACE], end)
        return allowed.count(found[WORDS], copy, source)

    def _near_quote(self, number: int, chain: Longs) -> Quote:
        start, end, words, place, _ = chain.tolist()
        return Quote(words, self._segments[number].document_at(place), *self._text.span(start, end))

    def _runs(self, min_words: int) -> Iterator[Quote]:
        for *found, number in self._outermost(min_words):
            if (words := self._counted(number, found)) >= min_words:
                quote = self._quote(number, tuple(found))
                yield quote if words == quote.words else replace(quote, words=words)

    def _outermost(self, min_words: int) -> list[Any]:
        """The rows of `find_quotes`, each with its segment's number."""
        tables = [np.empty((0, 5), np.int64)]
        for number, asked in enumerate(self._asked):
            found = find_quotes(*asked, min_words, False)
            tables.append(np.column_stack([found, np.full(len(found), number)]))
        return list(outermost(np.concatenate(tables)).tolist())

    def _quote(self, number: int, found: Found) -> Quote:
        segment, letters = self._segments[number], self._text.letters
        key = (number, found[WORDS], letters.codes[found[START] : found[END]].tobytes())
        if key not in self._sources:
            self._sources[key] = segment.document_at(first_place(letters, segment.array, found))
        return Quote(found[WORDS], self._sources[key], *self._text.span(found[START], found[END]))


def _rank(found: Found) -> tuple[int, int]:
    return found[WORDS], -found[START]


def _is_present(path: Path, manifest: dict[str, Any]) -> bool:
    return all((path / name).is_file() for name in manifest["segments"])


def _reopen(path: Path, manifest: dict[str, Any]) -> QuoteIndex:
    if not _is_present(path, manifest):
        raise InputError(
            f"The quote index {path} is missing or has changed since it was opened. Keep it in "
            "place during a run."
        )
    return QuoteIndex(path, manifest, verify=False)
