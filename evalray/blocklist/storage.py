"""The layout that all blocklist files share: a checked header, then arrays to map into memory."""

import json
import mmap
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy import frombuffer
from numpy.typing import NDArray

from evalray.errors import InputError
from evalray.files import replacing

FORMAT = 1
REBUILD = "Copy it again, or rebuild it with `evalray blocklist build --overwrite`."

_PREAMBLE = struct.Struct("<16sIII")  # magic, format, header length, header CRC-32
_ALIGNMENT = 64

Arrays = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class FileKind:
    magic: bytes
    noun: str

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
        with replacing(path) as draft, draft.open("wb") as file:
            file.write(_PREAMBLE.pack(self.magic, FORMAT, len(header), zlib.crc32(header)))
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
        if version > FORMAT:
            raise InputError(
                f"The {self.noun} {path} has format {version}, and this evalray reads format "
                f"{FORMAT}. Upgrade evalray, or build it again with this version."
            )
        start = _PREAMBLE.size + length
        header, data = content[_PREAMBLE.size : start], content[start:]
        if version < 1 or not header or zlib.crc32(header) != checksum:
            raise damaged
        fields = json.loads(bytes(header))
        body = fields.pop("body")
        if len(data) != body["size"] or (verify and zlib.crc32(data) != body["crc32"]):
            raise damaged
        return fields, {
            name: frombuffer(data, place["dtype"], place["length"], place["offset"])
            for name, place in body["arrays"].items()
        }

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
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError as error:
            raise InputError(f"Cannot read the {self.noun} {path}: {error.strerror}.") from error


def resolve(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def encode(text: str) -> bytes:
    """UTF-8 that also carries the lone surrogates which JSON files can hold."""
    return text.encode("utf-8", "surrogatepass")


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def _padding(size: int) -> bytes:
    return bytes(-size % _ALIGNMENT)
