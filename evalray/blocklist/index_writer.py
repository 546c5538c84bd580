"""Changing the folder of a quote index, so that readers see the old documents or the new."""

import hashlib
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from evalray.blocklist.segment import Entry, Segment, hash_text
from evalray.blocklist.storage import Arrays, FileKind, encode
from evalray.data import Document
from evalray.errors import InputError
from evalray.metrics.words import words

MANIFEST = "manifest"
SEGMENT_WORDS = 1 << 21

NO_TEXT = (
    "There is no text to protect: the documents are missing or blank. Check the data and its text "
    "column (--column text=NAME)."
)

FILE_NAME = r"[0-9a-f]{32}(-[0-9a-f]{16})?\.(segment|text|ids|filter|tokenizer)"
_SEGMENT_OR_DRAFT = re.compile(rf"{FILE_NAME}|\.({FILE_NAME}|{MANIFEST})\.\d+\.tmp")


def _is_sound(manifest: dict[str, Any], _: Arrays) -> bool:
    names = manifest["segments"]
    are_files = isinstance(names, list) and all(re.fullmatch(FILE_NAME, name) for name in names)
    return are_files and isinstance(manifest["digest"], str)


MANIFEST_FILE = FileKind(b"evalray.index\0\r\n", "quote index", is_sound=_is_sound)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait to be the only writer of an index and of the filter beside it."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            yield
    except OSError as error:
        raise InputError(
            f"Cannot write in {folder.parent}: {error}. Choose a writable folder with free space."
        ) from error


def require_free(folder: Path, overwrite: bool) -> None:
    """Refuse a place that holds someone's files, or an index that is not to be replaced."""
    if MANIFEST_FILE.matches(folder / MANIFEST):
        if not overwrite:
            raise InputError(f"The quote index {folder} exists. Pass --overwrite to replace it.")
    elif folder.exists() and not (
        folder.is_dir() and all(_SEGMENT_OR_DRAFT.fullmatch(p.name) for p in folder.iterdir())
    ):
        raise InputError(
            f"{folder} exists and is not a quote index, so it is never overwritten. Move it, or "
            "choose another path."
        )


class IndexWriter:
    """Writes segments that no reader sees until a manifest names them."""

    def __init__(self, folder: Path, catalogue: sqlite3.Connection) -> None:
        self.added = self.repeated = 0
        self.sealed = False
        self._folder, self._catalogue = folder, catalogue
        self._digest = b""
        self._segments: list[tuple[str, int]] = []  # File name and size.
        self._pending: list[Entry] = []
        self._pending_size = self._documents = 0
        catalogue.execute("CREATE TABLE seen (hash BLOB PRIMARY KEY, name BLOB UNIQUE)")

    def start_from(self, segments: Sequence[Segment], digest: str) -> None:
        self._digest = bytes.fromhex(digest)
        for segment in segments:
            self._segments.append((segment.path.name, segment.size))
            for name, text_hash in segment.names_and_hashes():
                self._claim(name, text_hash)

    def add(self, document: Document) -> bool:
        """Take a document, unless its text is blank or already there."""
        if not document.text.strip():
            return False
        text_hash = hash_text(document.text)
        if self._catalogue.execute("SELECT 1 FROM seen WHERE hash = ?", (text_hash,)).fetchone():
            self.repeated += 1
            return False
        name = document.id
        while not self._claim(name, text_hash):
            name = f"{name}#{self._documents + 1}"
        entry = Entry(name, text_hash, " ".join(words(document.text)))
        size = entry.size
        if self._pending_size + size > SEGMENT_WORDS:
            self._flush()
        self._pending.append(entry)
        self._pending_size += size
        self._digest = hashlib.sha256(self._digest + entry.identity).digest()
        self.added += 1
        return True

    def seal(self) -> dict[str, Any]:
        """Write the last segment and return the manifest, which the caller may then commit."""
        if not self.added and not self.repeated:
            raise InputError(NO_TEXT)
        self._flush()
        self.sealed = True
        return {"digest": self._digest.hex(), "segments": [name for name, _ in self._segments]}

    def _claim(self, name: str, text_hash: bytes) -> bool:
        statement = "INSERT OR IGNORE INTO seen VALUES (?, ?)"
        claimed = self._catalogue.execute(statement, (text_hash, encode(name))).rowcount
        self._documents += claimed
        return bool(claimed)

    def _flush(self) -> None:
        entries, size = self._pending, self._pending_size
        if not entries:
            return
        # Taking in earlier segments of a similar size keeps their number logarithmic in the adds.
        while self._segments and self._segments[-1][1] <= min(2 * size, SEGMENT_WORDS - size):
            earlier = Segment(self._folder / self._segments.pop()[0], verify=False)
            entries, size = [*earlier.entries(), *entries], size + earlier.size
        self._segments.append((Segment.write(self._folder, entries).path.name, size))
        self._pending, self._pending_size = [], 0


@contextmanager
def writing(folder: Path) -> Iterator[IndexWriter]:
    """Yield a writer to one who holds the lock, and take back its files if it fails."""
    folder.mkdir(exist_ok=True)
    before = [path.name for path in folder.iterdir()]
    # A nameless database spills to disk, so memory does not grow with the number of documents.
    with closing(sqlite3.connect("")) as catalogue:
        writer = IndexWriter(folder, catalogue)
        try:
            yield writer
        except BaseException as error:
            # An interruption may land just after the commit, when the new files are needed.
            if not writer.sealed or isinstance(error, InputError):
                _sweep(folder, keep=before)
                with suppress(OSError):
                    folder.rmdir()
            raise


def publish(folder: Path, manifest: dict[str, Any], others: Sequence[str] = ()) -> None:
    """Make these segments the index, and delete the rest. Readers keep what they have mapped."""
    MANIFEST_FILE.write(folder / MANIFEST, manifest, {})
    _sweep(folder, keep=[*manifest["segments"], *others])


def _sweep(folder: Path, keep: Sequence[str]) -> None:
    for name in {path.name for path in folder.iterdir()}.difference(keep):
        if _SEGMENT_OR_DRAFT.fullmatch(name):
            (folder / name).unlink()
