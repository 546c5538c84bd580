"""Which file a path in a table means, though it was typed by hand or on another machine."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path, PurePosixPath

from evalray.data.filesystem import WILDCARD
from evalray.data.locations import DataFile, find_files, is_local, local_path

_ABSOLUTE = re.compile(r"""["']?([/\\~]|[a-z][\w+]*:[/\\])""", re.IGNORECASE)
_MOST_WALKED = 100_000

_Parts = tuple[str, ...]


def parts_of(path: str) -> _Parts:
    """Without regard to case, the kind of slash, or how an accent is encoded."""
    return tuple(part.casefold() for part in _typed_parts(path))


def names_of(path: str) -> set[str]:
    """What a table may call the file: its name, with or without the suffix."""
    name = "".join(parts_of(path)[-1:])
    return {name, PurePosixPath(name).stem}


def _typed_parts(path: str) -> _Parts:
    # Windows puts quotes round a path that is copied.
    path = unicodedata.normalize("NFC", path).strip('"').replace("\\", "/")
    return tuple(part.strip() for part in posixpath.normpath(path).split("/") if part.strip(". "))


class Folder:
    """The files that a location stands for, and the paths that it would take in."""

    def __init__(self, location: str) -> None:
        files = find_files(location)
        self.tables = [file for file in files if file.is_table]
        self.texts = [file for file in files if not file.is_table]
        self.is_local = is_local(location)
        first = files[0]
        self.root = self.absolute(first.path.removesuffix(first.name))
        self._is_one_file = first.alone
        self._glob: re.Pattern[str] | None = None
        location = str(local_path(location)) if self.is_local else location
        if WILDCARD.search(location) and not os.path.lexists(location):
            from fsspec.utils import glob_translate

            tail = location[WILDCARD.split(location)[0].rfind("/") + 1 :]
            self._glob = re.compile(glob_translate(tail), re.IGNORECASE)

    def absolute(self, path: str) -> str:
        return posixpath.abspath(path if self.is_local else f"/{path.lstrip('/')}")

    def name_of(self, path: str) -> str | None:
        """The id that a file there would have. None if it lies outside what was asked for."""
        root = parts_of(self.root)
        name = "/".join(_typed_parts(path)[len(root) :])
        if self._is_one_file or parts_of(path)[: len(root)] != root:
            return None
        return name if name and (not self._glob or self._glob.match(name)) else None


@dataclass(frozen=True)
class Match:
    paths: list[str]
    """The files that fit best. If there is none, the place where it should have been."""
    rank: tuple[int, ...] = ()
    """How well they fit; empty if the file is absent."""


class Resolver:
    """Finds the files that one table names."""

    def __init__(self, folder: Folder, table: DataFile, keys: Sequence[str]) -> None:
        self._root = folder.root
        self._read = {folder.absolute(file.path) for file in folder.texts}
        self._own = posixpath.dirname(folder.absolute(table.path))
        is_above = PurePosixPath(folder.root).is_relative_to(self._own)
        is_near = is_above or PurePosixPath(self._own).is_relative_to(folder.root)
        # The table's paths start from whichever folder makes the most of them right.
        read = set(map(parts_of, self._read))
        self._home = max(
            [self._own] * is_near + [folder.root, posixpath.dirname(folder.root)],
            key=lambda home: sum(parts_of(_joined(home, key)) in read for key in keys),
        )
        # Files that are not read tell a line about another folder from one about an absent file.
        top = min([self._home, folder.root] + [self._own] * is_above, key=len)
        around = islice(_walk(top), _MOST_WALKED) if folder.is_local else ()
        self._named: dict[str, list[str]] = defaultdict(list)
        self._folders: set[_Parts] = set()
        for path in sorted({*self._read, *around}):
            self._folders.add(parts_of(path)[:-1])
            for name in names_of(path):
                self._named[name].append(path)

    def find(self, key: str) -> Match:
        named = self._named.get("".join(parts_of(key)[-1:]), [])
        ranks = {path: self._rank(key, path) for path in named}
        if best := max(ranks.values(), default=()):
            return Match([path for path in named if ranks[path] == best], best)
        return Match([self.place_of(key)])

    def place_of(self, key: str) -> str:
        """Where the file would be."""
        parts = _typed_parts(key)
        for tail in self._tails(key):
            if parts_of(tail)[:-1] in self._folders:
                return tail
        if _ABSOLUTE.match(key) or len(parts) < 2:
            return posixpath.join(self._root, *parts[-1:])
        return _joined(self._home, key)

    def _tails(self, key: str) -> Iterator[str]:
        """A path from another machine ends in one that holds here."""
        parts = _typed_parts(key)
        if _ABSOLUTE.match(key):
            for start in range(len(parts) - 1):
                yield posixpath.join(self._home, *parts[start:])
                yield posixpath.join(self._own, *parts[start:])

    def _rank(self, key: str, path: str) -> tuple[int, ...]:
        written, real = parts_of(key), parts_of(path)
        pairs = zip(reversed(written[:-1]), reversed(real[:-1]), strict=False)
        shared = 1 + len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        is_exact = any(parts_of(_joined(h, key))[:-1] == real[:-1] for h in (self._own, self._home))
        if not is_exact and shared < len(written):
            # The folders differ, which is right only if the table's are unknown here.
            place = parts_of(self.place_of(key))[:-1]
            if _ABSOLUTE.match(key):
                if place != real[:-1] and any(parts_of(t)[:-1] == place for t in self._tails(key)):
                    return ()
            elif place in self._folders or shared < len(real) - len(parts_of(self._home)):
                return ()
        is_own = parts_of(_joined(self._own, key))[:-1] == real[:-1]
        as_typed = _typed_parts(key)[-shared:] == _typed_parts(path)[-shared:]
        return is_exact, is_own, shared, written[-1] == real[-1], as_typed, path in self._read


def _joined(folder: str, key: str) -> str:
    return posixpath.normpath(posixpath.join(folder, key.strip('"').replace("\\", "/")))


def _walk(top: str) -> Iterator[str]:
    for folder, below, names in os.walk(top):
        below[:] = sorted(name for name in below if not name.startswith("."))
        yield from (str(Path(folder, name)) for name in names)
