"""Making segments of the documents that a build or an add is given."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from evalray.blocklist.catalogue import Admissions, Catalogue
from evalray.blocklist.filter import Tokenizing
from evalray.blocklist.index_writer import NO_TEXT
from evalray.blocklist.manifest import Manifest
from evalray.blocklist.parts import (
    Compiler,
    Record,
    Texts,
    batches,
    compile_parts,
    read_ids,
    write_text,
)
from evalray.blocklist.saved_tokenizer import SavedTokenizer
from evalray.blocklist.segment import Segment
from evalray.blocklist.version import Version
from evalray.data import Document
from evalray.errors import InputError

_MOST_NAMES = 1000


@dataclass(frozen=True)
class Intake:
    """What became of the documents of one build or add."""

    added: int
    repeated: int  # Their text was there already.
    too_short: int  # Added, but with fewer than n tokens, so found as quotes and never blocked.
    names: tuple[str, ...] = ()  # What the first thousand are called in the blocklist.


class NewDocuments:
    """Documents made into segments that can follow those of `base`."""

    def __init__(
        self,
        folder: Path,
        base: Manifest,
        segments: Sequence[Segment],
        documents: Iterable[Document],
        tokenizer: Tokenizing | None,
        compiler: Compiler = compile_parts,
    ) -> None:
        self.base, self._folder = base, folder
        self._names: list[str] = []
        self._repeated = 0
        # The ids as given of documents that had to be renamed, in case they must be admitted anew.
        self._given: dict[str, str] = {}
        grown = base
        with closing(Admissions(segments, len(base.withdrawn))) as admissions:
            for batch in batches(self._admit(documents, admissions)):
                part = write_text(folder, base, batch, grown.next_rate)
                grown = grown.with_parts([*grown.parts, part])
        self.parts = grown.parts[len(base.parts) :]
        if not self.parts and not self._repeated:
            raise InputError(NO_TEXT)
        compiler(folder, base, self.parts, tokenizer or SavedTokenizer("", "", None))

    @property
    def intake(self) -> Intake:
        base, short = self.base, 0
        for part in self.parts if base.tokenizer_fingerprint else ():
            short += int((read_ids(self._folder / base.ids_file(part))[1] < base.n).sum())
        added = sum(part.documents for part in self.parts)
        return Intake(added, self._repeated, short, tuple(self._names))

    def fit(self, version: Version) -> bool:
        """Whether the segments can follow a version that another writer has made meanwhile."""
        manifest = version.manifest
        if manifest.cut != self.base.cut:
            return False
        if sum(part.rate for part in self.parts) > 0.9 * manifest.spare_rate:
            return False
        catalogue = Catalogue(version.index.segments)
        return not any(
            catalogue.find_text(text_hash) or catalogue.find_name(name)
            for part in self.parts
            for name, text_hash in Segment(self._folder / part.index_file, False).names_and_hashes()
        )

    def redone(self, version: Version, tokenizer: Tokenizing) -> "NewDocuments":
        documents = (
            Document(self._given.get(document.id, document.id), document.text)
            for part in self.parts
            for document in Texts(self._folder / part.text_file).documents()
        )
        segments = version.index.segments
        again = NewDocuments(self._folder, version.manifest, segments, documents, tokenizer)
        renamed = dict(zip(self._first_added(), again._names, strict=False))
        again._names = [renamed.get(name, name) for name in self._names]
        again._repeated += self._repeated
        return again

    def _first_added(self) -> Iterator[str]:
        for part in self.parts:
            yield from (d.id for d in Texts(self._folder / part.text_file, False).documents())

    def _admit(self, documents: Iterable[Document], admissions: Admissions) -> Iterator[Record]:
        for document in documents:
            if not document.text.strip():
                continue
            name, is_new = admissions.admit(document.id, document.text)
            if len(self._names) < _MOST_NAMES:
                self._names.append(name)
                if is_new:
                    self._given[name] = document.id
            self._repeated += not is_new
            if is_new:
                yield Record(name, document.text)
