"""Reading a file that may be compressed, or is a zip archive, within the limit on its size."""

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, cast

from evalray.data import source
from evalray.data.locations import DataFile
from evalray.errors import InputError

_START_BYTES = 1 << 12
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError)

_Unpack = Callable[[BinaryIO], Any]


def _open_zstd(stream: BinaryIO) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(stream, "zstd")


class _Streams(io.RawIOBase):
    """Reads concatenated streams. `bz2.open` and `lzma.open` stop silently at a damaged one."""

    def __init__(self, start: Callable[[], Any], packed: BinaryIO) -> None:
        self._start, self._packed, self._current = start, packed, start()

    def read(self, size: int = -1) -> bytes:
        parts: list[bytes] = []
        while size and (data := self._next_input()) is not None:
            parts.append(self._current.decompress(data, size))
            size -= len(parts[-1])
        return b"".join(parts)

    def _next_input(self) -> bytes | None:
        if self._current.eof:
            data = self._current.unused_data
            # Zeros may pad a stream.
            while not (data := data.lstrip(b"\0")):
                if not (data := self._packed.read(io.DEFAULT_BUFFER_SIZE)):
                    return None
            self._current = self._start()
            return bytes(data)
        if not self._current.needs_input:
            return b""
        if data := self._packed.read(io.DEFAULT_BUFFER_SIZE):
            return bytes(data)
        raise EOFError("it ends inside a stream")


_PACKINGS: dict[str, tuple[bytes, _Unpack]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", partial(_Streams, bz2.BZ2Decompressor)),
    "xz": (rb"\xfd7zXZ", partial(_Streams, lzma.LZMADecompressor)),
    # pzstd begins with a frame that is to be skipped.
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _open_zstd),
}


@contextmanager
def open_unpacked(file: DataFile) -> Iterator[BinaryIO]:
    """Trusts the content over the name: browsers unpack downloads and keep the .gz."""
    with file.open() as stream:
        start = stream.read(_START_BYTES)
        packing = next((k for k, (mark, _) in _PACKINGS.items() if re.match(mark, start)), None)
        most = source.most_unpacked(size_of(stream)) if packing else 0
        stream.seek(0)
        if not packing:
            yield stream
            return
        unpack = _PACKINGS[packing][1]
        # Unpacking alone is far quicker than parsing, so a file that starts suspiciously is tried.
        if _grows_past(source.UNPACKED_FACTOR * len(start), io.BytesIO(start), unpack):
            with file.open() as ahead:
                if _grows_past(most, ahead, unpack):
                    raise source.unpacks_too_far(file.name, "unpack it first")
        with unpack(stream) as unpacked:
            yield cast(BinaryIO, _Unpacked(unpacked, file.name, packing, most))


@contextmanager
def open_seekable(file: DataFile) -> Iterator[BinaryIO]:
    """Unpack into a temporary file, for the formats that are not read from start to end."""
    with open_unpacked(file) as stream:
        if not isinstance(stream, _Unpacked):
            yield stream
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


def check_archive(stream: BinaryIO, name: str) -> None:
    """`zipfile` unpacks no member past the size that it states."""
    with zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
    if any(member.flag_bits & 1 for member in members):
        raise InputError(f"{name} is encrypted. Save a copy without a password.")
    if sum(member.file_size for member in members) > source.most_unpacked(size_of(stream)):
        raise source.unpacks_too_far(name, "save it as CSV or plain text")


def size_of(stream: BinaryIO) -> int:
    stream.seek(0, os.SEEK_END)
    size = stream.tell()
    stream.seek(0)
    return size


class _Unpacked:
    def __init__(self, stream: BinaryIO, name: str, packing: str, most: int) -> None:
        self._stream, self._name, self._packing, self._room = stream, name, packing, most

    def read(self, size: int) -> bytes:
        try:
            data = self._stream.read(size)
        except _DAMAGE as error:
            if getattr(error, "errno", None):  # the disk's or the store's, not the content's
                raise
            raise InputError(
                f"{self._name} is a {self._packing} file that is cut short or damaged. Copy or "
                f"download it again. ({error})"
            ) from error
        self._room -= len(data)
        if self._room < 0:
            raise source.unpacks_too_far(self._name, "unpack it first")
        return data


def _grows_past(most: int, packed: BinaryIO, unpack: _Unpack) -> bool:
    with suppress(*_DAMAGE), unpack(packed) as stream:
        while most >= 0 and (data := stream.read(1 << 16)):
            most -= len(data)
    return most < 0
