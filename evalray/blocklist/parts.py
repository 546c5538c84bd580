"""Making a segment's files: first its text, and from that its token ids, filter and index."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from evalray.blocklist.filter import FILTER_FILE, Tokenizing, write_filter
from evalray.blocklist.manifest import BlocklistManifest, SegmentInfo
from evalray.blocklist.saved_tokenizer import TOKENIZER_FILE
from evalray.blocklist.segment import (
    SEGMENT_FILE,
    IndexedDocument,
    Segment,
    batches,
    hash_text,
    name_of,
)
from evalray.blocklist.storage import FileKind, decode, encode, pack, unpack
from evalray.data import Document

logger = logging.getLogger(__name__)

TEXT_FILE = FileKind(b"evalray.text.z\r\n", "blocklist's text")
IDS_FILE = FileKind(b"evalray.ids.z\0\r\n", "blocklist's tokens")
KINDS = {
    ".segment": SEGMENT_FILE,
    ".text": TEXT_FILE,
    ".ids": IDS_FILE,
    ".filter": FILTER_FILE,
    ".tokenizer": TOKENIZER_FILE,
}
_BYTES_TO_TOKENISE = 1 << 20

# Given a folder with the text of these segments, writes their other files there.
Compiler = Callable[[Path, BlocklistManifest, Sequence[SegmentInfo], Tokenizing], None]
Ids = NDArray[np.int32]


class Record(NamedTuple):
    """A document, and its token ids if they are known."""

    name: str
    text: str
    ids: Ids | None = None


class Texts:
    """A segment's documents, as they were given."""

    def __init__(self, path: Path, verify: bool = True) -> None:
        _, self._arrays = TEXT_FILE.read(path, verify)

    def documents(self) -> Iterator[Document]:
        arrays = self._arrays
        for number, content in enumerate(_decompress(arrays["texts"], arrays["sizes"])):
            yield Document(unpack(arrays["names"], arrays["name_offsets"], number), decode(content))


def read_ids(path: Path) -> Iterator[Ids]:
    _, arrays = IDS_FILE.read(path)
    return (np.frombuffer(own, "<i4") for own in _decompress(arrays["ids"], arrays["sizes"]))


def count_ids(path: Path) -> NDArray[np.int64]:
    """For each document."""
    return IDS_FILE.read(path, verify=False)[1]["sizes"] // 4


def read_records(folder: Path, manifest: BlocklistManifest, part: SegmentInfo) -> Iterator[Record]:
    documents = Texts(folder / part.text_file).documents()
    if not manifest.tokenizer_fingerprint:
        return (Record(document.id, document.text) for document in documents)
    pairs = zip(documents, read_ids(folder / manifest.ids_file(part)), strict=True)
    return (Record(document.id, document.text, ids) for document, ids in pairs)


def write_text(
    folder: Path, manifest: BlocklistManifest, records: Iterable[Record], rate: float
) -> SegmentInfo:
    names, hashes, known = [], [], []

    def contents() -> Iterator[bytes]:
        for record in records:
            names.append(record.name)
            hashes.append(hash_text(record.text))
            known.extend([] if record.ids is None else [record.ids])
            yield encode(record.text)

    arrays: dict[str, NDArray[np.integer]] = {}
    arrays["texts"], arrays["sizes"] = _compress(contents())
    arrays["names"], arrays["name_offsets"] = pack(names)
    size = int(arrays["sizes"].sum())
    part = SegmentInfo(name=name_of(names, hashes), rate=rate, documents=len(names), size=size)
    TEXT_FILE.write(folder / part.text_file, {}, arrays)
    if len(known) == len(names):
        _write_ids(folder / manifest.ids_file(part), known)
    return part


def unfinished(
    folder: Path, manifest: BlocklistManifest, parts: Sequence[SegmentInfo]
) -> list[SegmentInfo]:
    """Files that are there already are kept: they are whole, and their names say what they hold."""
    return [p for p in parts if not all((folder / n).exists() for n in manifest.files_of(p))]


def compile_parts(
    folder: Path, manifest: BlocklistManifest, parts: Sequence[SegmentInfo], tokenizer: Tokenizing
) -> None:
    for number, part in enumerate(parts, 1):
        if len(parts) > 1:
            logger.info("Building segment %d of %d", number, len(parts))
        if not (folder / part.index_file).exists():
            documents = Texts(folder / part.text_file).documents()
            Segment.write(folder, (IndexedDocument.of(one.id, one.text) for one in documents))
        if manifest.tokenizer_fingerprint and not (folder / manifest.filter_file(part)).exists():
            compile_filter(folder, manifest, part, tokenizer)


def compile_filter(
    folder: Path, manifest: BlocklistManifest, part: SegmentInfo, tokenizer: Tokenizing
) -> None:
    path = folder / manifest.ids_file(part)
    if not IDS_FILE.is_whole(path):
        groups = batches(Texts(folder / part.text_file).documents(), _BYTES_TO_TOKENISE)
        encoded = (tokenizer.encode_texts([one.text for one in group]) for group in groups)
        _write_ids(path, (np.array(ids, "<i4") for ids in chain.from_iterable(encoded)))
    windows = int(np.maximum(count_ids(path) - manifest.n + 1, 0).sum())
    target = folder / manifest.filter_file(part)
    write_filter(target, lambda: read_ids(path), manifest.n, windows, part.rate)


def _write_ids(path: Path, documents: Iterable[Ids]) -> None:
    ids, sizes = _compress(own.tobytes() for own in documents)
    IDS_FILE.write(path, {}, {"ids": ids, "sizes": sizes})


def _compress(contents: Iterable[bytes]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """One Zstandard stream, and the size of each content in it."""
    sink, ends = pa.BufferOutputStream(), [0]
    with pa.CompressedOutputStream(sink, "zstd") as stream:
        for content in contents:
            stream.write(content)
            ends.append(ends[-1] + len(content))
    sizes = np.array([end - start for start, end in pairwise(ends)], np.int64)
    return np.frombuffer(sink.getvalue(), np.uint8), sizes


def _decompress(data: NDArray[np.uint8], sizes: NDArray[np.int64]) -> Iterator[bytes]:
    with pa.CompressedInputStream(pa.py_buffer(data), "zstd") as stream:
        yield from map(stream.read, sizes.tolist())
