"""Which file a path in a table means, though it was typed by hand or on another machine."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import PurePosixPath

from evalray.data.filesystem import WILDCARD
from evalray.data.locations import DataFile, files_of, is_local, local_path
from evalray.data.source import Source

_ABSOLUTE = re.compile(r"""["']?([/\\~]|[a-z][\w+]*:[/\\])""", re.IGNORECASE)
_MOST_WALKED = 100_000
_MOST_ALIKE = 100

_Parts = tuple[str, ...]


@lru_cache(maxsize=256)
def parts_of(path: str) -> _Parts:
    """Without regard to case, the kind of slash, or how an accent is encoded."""
    return tuple(part.casefold() for part in _typed_parts(path))


def names_of(path: str) -> set[str]:
    """What a table may call the file: its name, with or without the suffix."""
    name = "".join(parts_of(path)[-1:])
    return {name, posixpath.splitext(name)[0]}


def _typed_parts(path: str) -> _Parts:
    # Windows puts quotes round a path that is copied.
    path = unicodedata.normalize("NFC", path).strip('"').replace("\\", "/")
    return tuple(part.strip() for part in posixpath.normpath(path).split("/") if part.strip(". "))


class Folder:
    """The files that a location stands for, and the paths that it would take in."""

    def __init__(self, source: Source) -> None:
        location, files = source.location, files_of(source)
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
    files: list[str]
    """Those that fit equally well. There is none if the file is absent."""
    place: str
    """Where it should be."""


@dataclass(frozen=True)
class _Guess:
    key: str
    files: list[str]
    """Those whose paths end most like the key."""
    shared: int
    """In how many parts."""


def resolve(keys: Sequence[str], table: DataFile, folder: Folder, *, is_asked: bool) -> list[Match]:
    """Find the file that each of a table's paths names."""
    own = posixpath.dirname(folder.absolute(table.path))
    is_above = PurePosixPath(folder.root).is_relative_to(own)
    base = own if is_above or PurePosixPath(own).is_relative_to(folder.root) else folder.root
    read = {folder.absolute(file.path) for file in folder.texts}
    # The files around tell a line about another folder from one about an absent file.
    around = _walk(own if is_above else folder.root) if folder.is_local else iter(())
    ends = _Ends({*read, *islice(around, _MOST_WALKED)})
    guesses = [_guess(key, own, ends, read if is_asked else set()) for key in keys]
    foreign = _origin([one for one in guesses if _ABSOLUTE.match(one.key)], lambda *_: True)
    relative = [one for one in guesses if not _ABSOLUTE.match(one.key)]
    firsts = {parts_of(one.key)[:-1][:1] for one in relative}

    def is_plausible(start: _Parts, home: str, shared: int) -> bool:
        # A file's name alone does not show that "books/" means "poems/".
        return not start or shared > 1 or (home == base and len(firsts) == 1)

    local = _origin(relative, is_plausible) or ((), base)
    if firsts == {()}:
        local = (), folder.root

    def match(guess: _Guess) -> Match:
        parts, is_absolute = _typed_parts(guess.key), bool(_ABSOLUTE.match(guess.key))
        origin = foreign if is_absolute else local
        if origin and parts_of(guess.key)[: len(origin[0])] == origin[0]:
            start, home = origin
            place = _joined(home, "/".join(parts[len(start) :]) if start else guess.key)
        elif is_absolute:  # in a folder that nothing here is known to stand for
            return Match(guess.files, posixpath.join(folder.root, *parts[-1:]))
        else:
            place = _joined(base, guess.key)
        there = [file for file in guess.files if parts_of(file)[:-1] == parts_of(place)[:-1]]
        return Match(guess.files if guess.shared == len(parts) else there, place)

    return list(map(match, guesses))


def _guess(key: str, own: str, ends: "_Ends", preferred: set[str]) -> _Guess:
    exact = _joined(own, key)
    files, shared = ends.closest(exact)
    if shared == len(parts_of(exact)):
        shared = len(parts_of(key))
    else:
        files, shared = ends.closest(key)
    if 1 < len(files) <= _MOST_ALIKE:
        typed = _typed_parts(key)[-shared:]
        files = [file for file in files if _typed_parts(file)[-shared:] == typed] or files
        files = [file for file in files if file in preferred] or files
    return _Guess(key, files[:_MOST_ALIKE], shared)


def _origin(
    guesses: Sequence[_Guess], is_plausible: Callable[[_Parts, str, int], bool]
) -> tuple[_Parts, str] | None:
    """How the table's paths start, and the folder here that most lines say this stands for."""
    votes: Counter[tuple[_Parts, str]] = Counter()
    for one in guesses:
        if len(one.files) == 1 and one.shared:
            start, home = parts_of(one.key)[: -one.shared], one.files[0].rsplit("/", one.shared)[0]
            if is_plausible(start, home, one.shared):
                # One folder in common says more than any number of files' names.
                votes[start, home or "/"] += len(guesses) if one.shared > 1 else 1
    return max(votes, key=votes.__getitem__, default=None)


class _Ends:
    """Files by how their paths end, since thousands may share a name like text.txt."""

    def __init__(self, paths: set[str]) -> None:
        self._files: dict[_Parts, list[str]] = defaultdict(list)
        self._is_split: set[_Parts] = set()
        for path in sorted(paths):
            for name in names_of(path):
                self._files[name,].append(path)

    def closest(self, path: str) -> tuple[list[str], int]:
        """The files that end most like the path, and in how many parts."""
        parts, shared = parts_of(path), 0
        while shared < len(parts) and (end := parts[-shared - 1 :]) in self._files:
            shared += 1
            if end not in self._is_split:
                self._is_split.add(end)
                for file in self._files[end]:
                    if above := parts_of(file)[-shared - 1 : -shared]:
                        self._files[*above, *end].append(file)
        return self._files[parts[-shared:]] if shared else [], shared


def _joined(folder: str, key: str) -> str:
    return posixpath.normpath(posixpath.join(folder, key.strip('"').replace("\\", "/")))


def _walk(top: str) -> Iterator[str]:
    for folder, below, names in os.walk(top):
        below[:] = sorted(name for name in below if not name.startswith("."))
        yield from (posixpath.join(folder, name) for name in names)
