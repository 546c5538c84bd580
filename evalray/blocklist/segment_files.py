"""Making a segment's files: first its text, and from that its token ids, filter and index.

A blocklist also carries its tokenizer, so that adding to it needs neither the model nor torch.
"""

import hashlib
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from evalray._util.files import WorkerFile
from evalray.blocklist.filter import FILTER_FILE, Tokenizing, write_filter
from evalray.blocklist.manifest import BlocklistManifest, SegmentInfo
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
from evalray.errors import InputError

logger = logging.getLogger(__name__)

_TEXT_FILE = FileKind(b"evalray.text.z\r\n", "blocklist's text")
_IDS_FILE = FileKind(b"evalray.ids.z\0\r\n", "blocklist's tokens")
_TOKENIZER_FILE = FileKind(b"evalray.tokens\r\n", "blocklist's tokenizer")
KINDS = {
    ".segment": SEGMENT_FILE,
    ".text": _TEXT_FILE,
    ".ids": _IDS_FILE,
    ".filter": FILTER_FILE,
    ".tokenizer": _TOKENIZER_FILE,
}
_BYTES_TO_TOKENISE = _BYTES_TO_SKIP = 1 << 20
_PROBE = " The 12345 ferries' café,\n\n \t déjà-vu… 渡し船 \U0001f600 don't STOP! "

# Given a folder with the text of these segments, writes their other files there.
Compiler = Callable[[Path, BlocklistManifest, Sequence[SegmentInfo], Tokenizing], None]
Ids = NDArray[np.int32]


class SavedTokenizer:
    """Loads only when it is used. Without a file it has just the name and the fingerprint."""

    def __init__(self, name: str, fingerprint: str, path: Path | None) -> None:
        self.name, self.fingerprint, self.path = name, fingerprint, path

    def __reduce__(self) -> tuple[Callable[..., "SavedTokenizer"], tuple[Any, ...]]:
        return SavedTokenizer, (self.name, self.fingerprint, self.path and WorkerFile(self.path))

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    @cached_property
    def _backend(self) -> Any:
        if self.path is None:
            raise InputError(f"This needs the tokenizer of {self.name}. Name the model with -m.")
        from tokenizers import Tokenizer

        content = _TOKENIZER_FILE.read(self.path)[1]["json"]
        backend = Tokenizer.from_str(zlib.decompress(content.data).decode())
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        return backend


NO_TOKENIZER = SavedTokenizer("", "", None)


def save_tokenizer(tokenizer: Tokenizing, folder: Path) -> str | None:
    """The name of the file, or None where the definition alone gives other ids."""
    wrapper: Any = getattr(tokenizer, "transformers", None)
    if not hasattr(wrapper, "backend_tokenizer"):
        return None
    # A few classes treat the text in Python before their backend sees it.
    methods = (getattr(type(wrapper), name, None) for name in ("__call__", "_encode_plus"))
    if not all(m.__module__.startswith("transformers.tokenization_") for m in methods if m):
        return None
    probes = [_PROBE, _PROBE.strip(), *(f"a{one} b" for one in wrapper.all_special_tokens[:9])]
    expected = tokenizer.encode_texts(probes)
    try:
        definition = wrapper.backend_tokenizer.to_str().encode()
    except Exception:  # The library has no narrower error for a part that is written in Python.
        return None
    path = folder / f"{hashlib.sha256(definition).hexdigest()[:32]}.tokenizer"
    _TOKENIZER_FILE.write(path, {}, {"json": np.frombuffer(zlib.compress(definition, 1), np.uint8)})
    return path.name if SavedTokenizer("", "", path).encode_texts(probes) == expected else None


class Record(NamedTuple):
    """A document, and its token ids if they are known."""

    name: str
    text: str
    ids: Ids | None = None


class Texts:
    """A segment's documents, as they were given."""

    def __init__(self, path: Path, verify: bool = True) -> None:
        _, self._arrays = _TEXT_FILE.read(path, verify)

    def documents(self, first: int = 0) -> Iterator[Document]:
        arrays = self._arrays
        contents = _decompress(arrays["texts"], arrays["sizes"], first)
        for number, content in enumerate(contents, first):
            yield Document(unpack(arrays["names"], arrays["name_offsets"], number), decode(content))


def _read_ids(path: Path) -> Iterator[Ids]:
    _, arrays = _IDS_FILE.read(path)
    return (np.frombuffer(own, "<i4") for own in _decompress(arrays["ids"], arrays["sizes"]))


def count_ids(path: Path) -> NDArray[np.int64]:
    """The number of tokens in each document."""
    return _IDS_FILE.read(path, verify=False)[1]["sizes"] // 4


def read_records(
    folder: Path, manifest: BlocklistManifest, segment: SegmentInfo
) -> Iterator[Record]:
    documents = Texts(folder / segment.text_file).documents()
    if not manifest.tokenizer_fingerprint:
        return (Record(document.id, document.text) for document in documents)
    pairs = zip(documents, _read_ids(folder / manifest.ids_file(segment)), strict=True)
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
    segment = SegmentInfo(name=name_of(names, hashes), rate=rate, documents=len(names), size=size)
    _TEXT_FILE.write(folder / segment.text_file, {}, arrays)
    if len(known) == len(names):
        _write_ids(folder / manifest.ids_file(segment), known)
    return segment


def compile_segments(
    folder: Path,
    manifest: BlocklistManifest,
    segments: Sequence[SegmentInfo],
    tokenizer: Tokenizing,
) -> None:
    for number, segment in enumerate(segments, 1):
        if len(segments) > 1:
            logger.info("Building segment %d of %d", number, len(segments))
        if not (folder / segment.index_file).exists():
            documents = Texts(folder / segment.text_file).documents()
            Segment.write(folder, (IndexedDocument.of(one.id, one.text) for one in documents))
        if manifest.tokenizer_fingerprint and not (folder / manifest.filter_file(segment)).exists():
            compile_filter(folder, manifest, segment, tokenizer)


def write_segment(
    folder: Path,
    manifest: BlocklistManifest,
    records: Iterable[Record],
    rate: float,
    tokenizer: Tokenizing = NO_TOKENIZER,
) -> SegmentInfo:
    """All the files of one segment. Records that come with their ids need no tokenizer."""
    segment = write_text(folder, manifest, records, rate)
    compile_segments(folder, manifest, [segment], tokenizer)
    return segment


def compile_filter(
    folder: Path, manifest: BlocklistManifest, segment: SegmentInfo, tokenizer: Tokenizing
) -> None:
    path = folder / manifest.ids_file(segment)
    if not _IDS_FILE.is_whole(path):
        groups = batches(Texts(folder / segment.text_file).documents(), _BYTES_TO_TOKENISE)
        encoded = (tokenizer.encode_texts([one.text for one in group]) for group in groups)
        _write_ids(path, (np.array(ids, "<i4") for ids in chain.from_iterable(encoded)))
    windows = int(np.maximum(count_ids(path) - manifest.n + 1, 0).sum())
    target = folder / manifest.filter_file(segment)
    write_filter(target, lambda: _read_ids(path), manifest.n, windows, segment.rate)


def _write_ids(path: Path, documents: Iterable[Ids]) -> None:
    ids, sizes = _compress(own.tobytes() for own in documents)
    _IDS_FILE.write(path, {}, {"ids": ids, "sizes": sizes})


def _compress(contents: Iterable[bytes]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """One Zstandard stream, and the size of each content in it."""
    sink, sizes = pa.BufferOutputStream(), []
    with pa.CompressedOutputStream(sink, "zstd") as stream:
        for content in contents:
            stream.write(content)
            sizes.append(len(content))
    return np.frombuffer(sink.getvalue(), np.uint8), np.array(sizes, np.int64)


def _decompress(
    data: NDArray[np.uint8], sizes: NDArray[np.int64], first: int = 0
) -> Iterator[bytes]:
    with pa.CompressedInputStream(pa.py_buffer(data), "zstd") as stream:
        for left in range(int(sizes[:first].sum()), 0, -_BYTES_TO_SKIP):
            stream.read_buffer(min(left, _BYTES_TO_SKIP))
        yield from map(stream.read, map(int, sizes[first:]))
