"""Making a segment's files: first its text, and from that its token ids, filter and index."""

import io
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evalray.blocklist.filter import FILTER_FILE, Tokenizing
from evalray.blocklist.filter_writer import FilterWriter
from evalray.blocklist.manifest import Manifest, Part
from evalray.blocklist.saved_tokenizer import TOKENIZER_FILE
from evalray.blocklist.segment import SEGMENT_FILE, Entry, Segment, hash_text, name_of
from evalray.blocklist.storage import FileKind, pack, unpack
from evalray.data import Document
from evalray.metrics.words import words

logger = logging.getLogger(__name__)

TEXT_FILE = FileKind(b"evalray.text\0\0\r\n", "blocklist's text")
IDS_FILE = FileKind(b"evalray.ids\0\0\0\r\n", "blocklist's tokens")
KINDS = {
    ".segment": SEGMENT_FILE,
    ".text": TEXT_FILE,
    ".ids": IDS_FILE,
    ".filter": FILTER_FILE,
    ".tokenizer": TOKENIZER_FILE,
}
# It bounds the memory that building takes, and the work of removing a document.
PART_CHARACTERS = 1 << 23

# Given a folder with the text of these segments, writes their other files there.
Compiler = Callable[[Path, Manifest, Sequence[Part], Tokenizing], None]


class Record(NamedTuple):
    """A document, and its token ids if they are known."""

    name: str
    text: str
    ids: NDArray[np.int32] | None = None

    @property
    def characters(self) -> int:
        return len(self.name) + len(self.text)


class Texts:
    """A segment's documents, as they were given."""

    def __init__(self, path: Path, verify: bool = True) -> None:
        _, arrays = TEXT_FILE.read(path, verify)
        self._names = (arrays["names"], arrays["name_offsets"])
        self._texts = (arrays["texts"], arrays["text_offsets"])

    def documents(self) -> Iterator[Document]:
        for number in range(len(self._names[1]) - 1):
            yield Document(unpack(*self._names, number), unpack(*self._texts, number))


def read_ids(path: Path) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
    """All documents' ids end to end, and how many each has."""
    _, arrays = IDS_FILE.read(path)
    return arrays["ids"], arrays["lengths"]


def read_records(path_of: Callable[[str], Path], manifest: Manifest, part: Part) -> list[Record]:
    documents = Texts(path_of(part.text_file)).documents()
    if not manifest.tokenizer_fingerprint:
        return [Record(document.id, document.text) for document in documents]
    ids, lengths = read_ids(path_of(manifest.ids_file(part)))
    pairs = zip(documents, np.split(ids, lengths.cumsum()[:-1]), strict=True)
    return [Record(document.id, document.text, own) for document, own in pairs]


def batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    characters = 0
    for record in records:
        if batch and characters + record.characters > PART_CHARACTERS:
            yield batch
            batch, characters = [], 0
        batch.append(record)
        characters += record.characters
    if batch:
        yield batch


def write_text(folder: Path, manifest: Manifest, records: Sequence[Record], rate: float) -> Part:
    part = Part(
        name=name_of(Entry(record.name, hash_text(record.text), "") for record in records),
        rate=rate,
        documents=len(records),
        characters=sum(record.characters for record in records),
    )
    arrays: dict[str, NDArray[np.integer]] = {}
    arrays["names"], arrays["name_offsets"] = pack([record.name for record in records])
    arrays["texts"], arrays["text_offsets"] = pack([record.text for record in records])
    TEXT_FILE.write(folder / part.text_file, {}, arrays)
    known = [record.ids for record in records if record.ids is not None]
    if len(known) == len(records):
        lengths = np.array([len(ids) for ids in known], np.int64)
        _write_ids(folder / manifest.ids_file(part), [(np.concatenate(known), lengths)])
    return part


def compile_parts(
    folder: Path, manifest: Manifest, parts: Sequence[Part], tokenizer: Tokenizing
) -> None:
    """Files that are there already are kept: their names say what they hold."""
    for number, part in enumerate(parts, 1):
        if len(parts) > 1:
            logger.info("Building segment %d of %d", number, len(parts))
        if not (folder / part.index_file).exists():
            documents = Texts(folder / part.text_file).documents()
            entries = [Entry(d.id, hash_text(d.text), " ".join(words(d.text))) for d in documents]
            Segment.write(folder, entries)
        if manifest.tokenizer_fingerprint and not (folder / manifest.filter_file(part)).exists():
            write_filter(folder, manifest, part, tokenizer)


def write_filter(folder: Path, manifest: Manifest, part: Part, tokenizer: Tokenizing) -> None:
    path, ids_path = folder / manifest.filter_file(part), folder / manifest.ids_file(part)
    # A try that misses the rate must never be seen under the final name.
    draft = path.with_name(f"{path.name}.draft")
    writer = FilterWriter(draft, tokenizer, manifest.n, io.BytesIO())
    if IDS_FILE.is_whole(ids_path):
        writer.add_ids(*read_ids(ids_path))
    else:
        for document in Texts(folder / part.text_file).documents():
            writer.add(document.text)
        writer.flush()
        _write_ids(ids_path, list(writer.batches()))
    capacity = int(1.01 * writer.windows) + 64
    while True:
        writer.create(part.rate, capacity, {"digest": part.name})
        # How many bits end up set is partly chance, and more so in a small table.
        if FILTER_FILE.read(draft, verify=False)[0]["current_error_rate"] <= part.rate:
            draft.replace(path)
            return
        capacity = int(1.05 * capacity)


def _write_ids(path: Path, pieces: Sequence[tuple[NDArray[np.int32], NDArray[np.int64]]]) -> None:
    ids, lengths = map(np.concatenate, zip(*pieces, strict=True))
    IDS_FILE.write(path, {}, {"ids": ids, "lengths": lengths})
