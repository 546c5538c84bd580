"""The layout that all blocklist files share: a checked header, then arrays to map into memory."""

import json
import mmap
import os
import secrets
import shutil
import struct
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evalray._util.files import atomic_write
from evalray.errors import InputError

if sys.platform != "win32":
    import fcntl
    import resource

FORMAT = 1
REBUILD = "Copy it again, or rebuild it with `evalray blocklist build --overwrite`."

_PREAMBLE = struct.Struct("<16sIII")  # magic, format, header length, header CRC-32
_ALIGNMENT = 64
_MOST_OPEN_FILES = 1 << 16
# What a header of another shape raises where it is taken apart.
MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError)

Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class FileKind:
    magic: bytes
    noun: str
    format: int = FORMAT
    # Kernels check no bounds, and a checksum shows only that a header is as it was written.
    is_sound: Callable[[dict[str, Any], Arrays], bool] | None = None

    def matches(self, path: Path) -> bool:
        """Whether the file starts like one of this kind, whole or not."""
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(self.magic)) == self.magic

    def is_whole(self, path: Path) -> bool:
        try:
            self.read(path)
        except InputError:
            return False
        return True

    def write(self, path: Path, fields: Mapping[str, Any], arrays: Arrays) -> None:
        layout, size, checksum = {}, 0, 0
        for name, array in arrays.items():
            layout[name] = {"dtype": array.dtype.str, "length": len(array), "offset": size}
            size += array.nbytes + len(_padding(array.nbytes))
            checksum = zlib.crc32(_padding(array.nbytes), zlib.crc32(array.data, checksum))
        body = {"size": size, "crc32": checksum, "arrays": layout}
        header = json.dumps({**fields, "body": body}).encode()
        header += b" " * len(_padding(_PREAMBLE.size + len(header)))
        with atomic_write(path) as draft, draft.open("wb") as file:
            file.write(_PREAMBLE.pack(self.magic, self.format, len(header), zlib.crc32(header)))
            file.write(header)
            for array in arrays.values():
                file.write(array.data)
                file.write(_padding(array.nbytes))

    def read(self, path: Path, verify: bool = True) -> tuple[dict[str, Any], Arrays]:
        """The header's fields and read-only arrays. `verify` reads the body for its checksum."""
        content = self._map(path)
        damaged = InputError(f"The {self.noun} {path} is damaged or cut short. {REBUILD}")
        if len(content) < _PREAMBLE.size:
            raise damaged
        _, version, length, checksum = _PREAMBLE.unpack_from(content)
        if version > self.format:
            raise InputError(
                f"The {self.noun} {path} has format {version}, and this evalray reads format "
                f"{self.format}. Upgrade evalray, or build it again with this version."
            )
        start = _PREAMBLE.size + length
        header, data = content[_PREAMBLE.size : start], content[start:]
        if version < 1 or not header or zlib.crc32(header) != checksum:
            raise damaged
        with suppress(*MISSHAPEN):
            fields = json.loads(bytes(header))
            body = fields.pop("body")
            if len(data) == body["size"] and (not verify or zlib.crc32(data) == body["crc32"]):
                arrays = _arrays(data, body["arrays"])
                if self.is_sound is None or self.is_sound(fields, arrays):
                    return fields, arrays
        raise damaged

    def _map(self, path: Path) -> memoryview:
        try:
            if not path.exists():
                raise InputError(
                    f"There is no {self.noun} at {path}. Check the path, or make one with "
                    "`evalray blocklist build`."
                )
            if not self.matches(path):
                raise InputError(
                    f"{path} is not a {self.noun}. Give the file that `evalray blocklist build` "
                    "wrote."
                )
            with path.open("rb") as file:
                _mark_in_use(file.fileno())
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError as error:
            raise InputError(f"Cannot read the {self.noun} {path}: {error.strerror}.") from error


def _arrays(data: memoryview, layout: Mapping[str, Any]) -> Arrays:
    arrays, end = {}, 0
    for name, place in layout.items():
        array = arrays[name] = np.frombuffer(data, place["dtype"], place["length"], end)
        if (place["offset"], place["length"]) != (end, len(array)):
            raise ValueError(f"{name} does not follow the array before it")
        end += array.nbytes + len(_padding(array.nbytes))
    if end != len(data):
        raise ValueError("the arrays do not fill the body")
    return arrays


def _mark_in_use(descriptor: int) -> None:
    """The lock lasts as long as the mapping, which keeps a duplicate of the descriptor."""
    if sys.platform == "win32":
        return
    with suppress(OSError, ValueError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    # A large blocklist maps more files than the usual limit of 1,024 allows.
    with suppress(OSError, ValueError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 2 * descriptor > soft > 0:
            most = hard if 0 < hard < _MOST_OPEN_FILES else _MOST_OPEN_FILES
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


def is_in_use(path: Path) -> bool:
    """Whether some process has the file mapped. Windows says so by refusing to delete it."""
    if sys.platform == "win32":
        return False
    try:
        # On NFS an exclusive lock needs a file that is open for writing.
        with path.open("rb+" if os.access(path, os.W_OK) else "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def place(source: Path, target: Path) -> None:
    """Give an unchanging file a second name, or copy it where that cannot be done."""
    if target.exists() and target.samefile(source):
        return
    draft = target.with_name(f".{target.name}.{secrets.randbits(48)}.tmp")
    try:
        draft.hardlink_to(source)
        draft.replace(target)
    except OSError:
        draft.unlink(missing_ok=True)
        with atomic_write(target) as draft:
            shutil.copyfile(source, draft)


def resolve(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def encode(text: str) -> bytes:
    """UTF-8 that also carries the lone surrogates which JSON files can hold."""
    return text.encode("utf-8", "surrogatepass")


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def pack(texts: Sequence[str]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    encoded = [encode(text) for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return np.frombuffer(b"".join(encoded), np.uint8), offsets


def unpack(data: NDArray[np.uint8], offsets: NDArray[np.int64], number: int) -> str:
    return decode(data[offsets[number] : offsets[number + 1]].tobytes())


def _padding(size: int) -> bytes:
    return bytes(-size % _ALIGNMENT)
