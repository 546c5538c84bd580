"""Reading a file that may be gzipped."""

import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, cast

from evalray.data import limits
from evalray.data.locations import DataFile

# A gzip file ends with its unpacked size, modulo this.
_SIZE_MODULUS = 1 << 32


@contextmanager
def open_unpacked(file: DataFile) -> Iterator[BinaryIO]:
    """Trusts the content over the name: browsers unpack downloads and keep the .gz."""
    with file.open() as stream:
        packed = stream.read(2) == b"\x1f\x8b"
        stream.seek(0)
        yield cast(BinaryIO, _Unpacked(stream, file.name)) if packed else stream


class _Unpacked(gzip.GzipFile):
    def __init__(self, stream: BinaryIO, name: str) -> None:
        super().__init__(fileobj=stream, mode="rb")
        stream.seek(0, os.SEEK_END)
        size = stream.tell()
        self._shown, self._most = name, limits.most_unpacked(size)
        # Unpacking alone is far quicker than parsing. It has to decide, since a file that is cut
        # short may state any size.
        if self._most < _SIZE_MODULUS and _stated_size(stream, size) > self._most:
            stream.seek(0)
            with suppress(EOFError, OSError, zlib.error), gzip.open(stream) as ahead:
                self._check(ahead.seek(self._most + 1))
        stream.seek(0)

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(-1 if size is None else size)
        self._check(self.tell())
        return data

    def _check(self, unpacked: int) -> None:
        if unpacked > self._most:
            raise limits.unpacks_too_far(self._shown, "unpack it with gunzip first")


def _stated_size(stream: BinaryIO, size: int) -> int:
    stream.seek(max(size - 4, 0))
    return int.from_bytes(stream.read(4), "little")
