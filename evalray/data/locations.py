"""What a location stands for: a hub data set, or files in reading order."""

import glob
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import unquote

from evalray._util.terminal import first_few, format_count
from evalray.data.filesystem import WILDCARD, S3Path, StoreError, is_s3, open_store
from evalray.data.notices import warn
from evalray.data.source import Source
from evalray.errors import InputError, describe, did_you_mean

DELIMITED_SUFFIXES = {".csv", ".tsv", ".tab"}
JSON_LINES_SUFFIXES = {".jsonl", ".ndjson"}
JSON_SUFFIXES = {".json", *JSON_LINES_SUFFIXES}
PARQUET_SUFFIXES = {".parquet", ".pq"}
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm"}
HTML_SUFFIXES = {".html", ".htm", ".xhtml"}
_TABLE_SUFFIXES = DELIMITED_SUFFIXES | JSON_SUFFIXES | PARQUET_SUFFIXES | WORKBOOK_SUFFIXES
_TEXT_SUFFIXES = {
    *(".txt", ".text", ".md", ".markdown", ".rst", ""),
    *(".pdf", ".epub", ".docx", *HTML_SUFFIXES),
}
_PACKED_SUFFIXES = {".gz", ".bz2", ".xz", ".zst", ".zstd"}
# These may well hold protected text, so passing over one would leave a hole in an audit.
UNREADABLE_SUFFIXES = {
    *(".doc", ".odt", ".rtf", ".pages", ".xls", ".xlsb", ".ods", ".numbers", ".ppt", ".pptx"),
    *(".mobi", ".azw", ".azw3", ".fb2", ".djvu", ".mht", ".mhtml"),
    *(".zip", ".tar", ".tgz", ".rar", ".7z", ".lz4", ".arrow"),
}

_EXAMPLES = Path(__file__).parent / "examples"
_URL = re.compile(r"[A-Za-z][\w+]+://")
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)
_LITTER = re.compile(
    r"\..*|~\$.*|.*~|__MACOSX|\$RECYCLE\.BIN|Thumbs\.db|desktop\.ini|Icon\r|_SUCCESS"
    r"|__pycache__|_(common_)?metadata|.*:Zone\.Identifier",
    re.IGNORECASE,
)
_RUN_MANIFEST = re.compile(rb'\{\s*"format": \d+,\s*"suite": "')
_PAPERWORK = re.compile(r"(README|LICEN[CS]E|NOTICE|SOURCE)(\.\w+)?", re.IGNORECASE)
_MOST_NAMED = 20


@dataclass(frozen=True)
class DataFile:
    path: str
    name: str
    """The path below the folder that was named, or else the file's own name."""
    open: Callable[[], BinaryIO]
    alone: bool
    """Named by itself, rather than found in a folder or by a glob."""

    @property
    def is_table(self) -> bool:
        return suffix_of(self.name) in _TABLE_SUFFIXES


def suffix_of(name: str) -> str:
    """Return the suffix that tells the format: `.csv` for both `a.csv` and `a.csv.gz`."""
    path = PurePosixPath(name.lower())
    return PurePosixPath(path.stem).suffix if path.suffix in _PACKED_SUFFIXES else path.suffix


def is_code(suffix: str) -> bool:
    """Whether it is that of a programming or markup language, and of no other format here."""
    return suffix not in _TABLE_SUFFIXES | _TEXT_SUFFIXES and f"*{suffix}" in _code_patterns()


@cache
def _code_patterns() -> set[str]:
    from pygments.lexers import get_all_lexers

    lexers = get_all_lexers(plugins=False)
    return {pattern.lower() for _, _, patterns, _ in lexers for pattern in patterns}


def local_path(location: str) -> Path:
    """Where a location would be on this machine."""
    # Unlike Path, os.path leaves a `~name` without a home folder as it is.
    return Path(os.path.expanduser(location.removeprefix("file://")))  # noqa: PTH111


def hub_name(location: str) -> str | None:
    """The hub data set meant, if any. What may be a mistyped path never leaves the machine."""
    name = location.removeprefix("hf://datasets/")
    if not _HUB_NAME.fullmatch(name):
        return None
    if name != location:
        return name
    known_suffixes = {*_PACKED_SUFFIXES, *_TABLE_SUFFIXES, *_TEXT_SUFFIXES, *UNREADABLE_SUFFIXES}
    path = Path(location)
    is_path = path.suffix.lower() in known_suffixes - {""} or os.path.lexists(path.parent)
    return None if is_path else name


def list_files(location: str) -> list[str]:
    """List the local files that a location stands for.

    Args:
        location: A file, folder, glob or `example:NAME`, as `--data` takes it.

    Returns:
        The paths in reading order. A hub data set or an object store has no local files.
    """
    return [file.path for file in find_files(location)] if is_local(location) else []


def is_local(location: str) -> bool:
    return not hub_name(location) and not _URL.match(location.removeprefix("file://"))


def tables_in(folder: Path) -> list[DataFile]:
    """Those directly in a local folder. One that cannot be listed has none."""
    try:
        paths = [path for path in folder.iterdir() if suffix_of(path.name) in _TABLE_SUFFIXES]
        paths = [path for path in paths if not _LITTER.fullmatch(path.name) and path.is_file()]
        return [file for path in sorted(paths) for file in _local_files(path)]
    except OSError:
        return []


def files_of(source: Source) -> list[DataFile]:
    """Those of its location, without its table of titles."""
    files = find_files(source.location)
    if not source.titles:
        return files
    if is_local(source.titles):
        table = os.path.realpath(local_path(source.titles))
        return [file for file in files if os.path.realpath(file.path) != table] or files
    table = find_files(source.titles)[0].path
    return [file for file in files if file.path != table] or files


def find_files(location: str) -> list[DataFile]:
    """Return the files of a location in reading order. There is always at least one."""
    location = location.removeprefix("file://")
    if not location.strip():
        raise InputError("The data location is empty. Name a file, a folder or example:news.")
    if location.startswith("example:"):
        return _local_files(_example(location.removeprefix("example:")))
    if _URL.match(location):
        return _remote_files(location)
    try:
        return _local_files(local_path(location))
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot read {location}: {describe(error)}") from error


def _example(name: str) -> Path:
    known = {path.stem: path for path in sorted(_EXAMPLES.glob("*.jsonl"))}
    if name not in known:
        names = ", ".join(f"example:{stem}" for stem in known)
        raise InputError(f"There is no example called {name!r}. The examples are: {names}.")
    return known[name]


def _local_files(path: Path) -> list[DataFile]:
    def opener(file: str) -> BinaryIO:
        return Path(file).open("rb")

    if path.is_file():
        return [DataFile(str(path), path.name, partial(opener, str(path)), alone=True)]
    if path.is_dir():
        return _select(str(path), str(path), _walk(path, ()), opener, by_glob=False)
    if path.exists():
        raise InputError(f"{path} is a pipe or device, which reads only once. Save it as a file.")
    if WILDCARD.search(str(path)):
        matches = glob.iglob(str(path), recursive=True)  # noqa: PTH207 (the pattern may be absolute)
        files = (match for match in matches if Path(match).is_file())
        return _select(str(path), _glob_root(str(path)), files, opener, by_glob=True)
    siblings = path.parent.iterdir() if path.parent.is_dir() else ()
    hint = did_you_mean(path.name, (sibling.name for sibling in siblings))
    if not hint and not path.suffix:
        hint = " A hub data set is written OWNER/NAME or hf://datasets/OWNER/NAME."
    raise InputError(f"There is no file or folder {path}.{hint}")


def _walk(folder: Path, above: tuple[Path, ...]) -> Iterator[str]:
    real = folder.resolve()
    if real in above:  # a link back up the tree
        return
    for entry in folder.iterdir():
        if _LITTER.fullmatch(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(entry, (*above, real))
        elif entry.is_file() or not entry.exists():  # a broken link is reported when it is opened
            yield str(entry)


def _remote_files(url: str) -> list[DataFile]:
    # Keys and tokens travel before the host and in the query.
    shown = re.sub(r"://[^?]*?:[^?]*@", "://", url).partition("?")[0]
    if shown.lower().startswith(("http://", "https://")):
        raise InputError(
            f"{shown} is a web address. Download the file first, or name a hub data set as "
            "OWNER/NAME."
        )
    try:
        if is_s3(url):
            return _s3_files(url)
        store, path = open_store(url)
        if WILDCARD.search(path):
            from fsspec.utils import glob_translate

            root = _glob_root(path)
            depth = math.inf if "**" in path else path.removeprefix(root).strip("/").count("/")
            files = filter(re.compile(glob_translate(path)).match, _walk_store(store, root, depth))
            return _select(shown, root, files, store.open, by_glob=True)
        if store.info(path)["type"] == "directory":
            return _select(shown, path, _walk_store(store, path), store.open, by_glob=False)
        return [DataFile(path, PurePosixPath(path).name, partial(store.open, path), alone=True)]
    except InputError:
        raise
    except StoreError as error:
        raise InputError(str(error)) from None
    except FileNotFoundError:
        raise InputError(f"There is no file or folder {shown}.") from None
    except Exception as error:  # every store has exceptions of its own
        reason = describe(error).replace(url, shown)
        raise InputError(f"Cannot read {shown}: {reason}") from None


def _walk_store(store: Any, folder: str, depth: float = math.inf) -> Iterator[str]:
    """fsspec's `find` and `glob` pass over a folder that fails to list, and so lose its files."""
    for entry in store.ls(folder, detail=True):
        if entry["type"] != "directory":
            yield entry["name"]
        elif depth > 0 and entry["name"].rstrip("/") != folder.rstrip("/"):
            yield from _walk_store(store, entry["name"], depth - 1)


def _s3_files(url: str) -> list[DataFile]:
    path = S3Path.parse(url)
    if path.is_file():
        return [DataFile(path.key, path.name, path.open, alone=True)]
    by_glob = not (found := path.walk()) and bool(WILDCARD.search(path.key))
    if not found and not by_glob:
        if unquote(url) == url:
            raise FileNotFoundError(url)
        return _s3_files(unquote(url))
    keys = (one.key for one in found or S3Path(path.bucket).glob(path.key))
    root = _glob_root(path.key) if by_glob else path.key
    return _select(url, root, keys, lambda key: S3Path(path.bucket, key).open(), by_glob=by_glob)


def _glob_root(pattern: str) -> str:
    return str(PurePosixPath(WILDCARD.split(pattern)[0] + "*").parent)


def _select(
    shown: str, root: str, paths: Iterable[str], opener: Callable[[str], BinaryIO], *, by_glob: bool
) -> list[DataFile]:
    """The data among the files found: tables, texts or both."""
    files = [
        DataFile(path, str(relative), partial(opener, path), alone=False)
        for path in sorted(set(paths), key=lambda path: path.split("/"))
        for relative in [PurePosixPath(path).relative_to(root)]
        if not any(map(_LITTER.fullmatch, relative.parts))
    ]
    if not by_glob:
        files = _without_runs(shown, files)
    for file in files:
        if (suffix := suffix_of(file.name)) in UNREADABLE_SUFFIXES:
            raise InputError(
                f"{shown} includes {file.name}, and {suffix} files cannot be read. Convert it to "
                "text or CSV, or choose the other files with a glob such as 'FOLDER/*.txt'."
            )
    tables = sum(file.is_table for file in files)
    # A script or two beside tables made them or loads them.
    has_code = sum(is_code(suffix_of(file.name)) for file in files) > tables

    def is_data(file: DataFile) -> bool:
        suffix = suffix_of(file.name)
        if file.is_table or is_code(suffix):
            return file.is_table or has_code or by_glob
        is_paperwork = tables and _PAPERWORK.fullmatch(PurePosixPath(file.name).name)
        return (by_glob or suffix in _TEXT_SUFFIXES) and not is_paperwork

    data = list(filter(is_data, files))
    if not data:
        raise InputError(
            f"No file matches {shown}."
            if by_glob
            else f"{shown} holds no tables, documents or source code. To read other files as "
            "text, name them with a glob such as 'FOLDER/*.log'."
        )
    tell_unread([file for file in files if not is_data(file)], f"of another kind in {shown}")
    return data


def tell_unread(files: list[DataFile], why: str) -> None:
    if files:
        names = first_few([repr(file.name) for file in files], _MOST_NAMED)
        warn(f"Not read: {format_count(len(files), 'file')} {why}: {names}.")


def _without_runs(shown: str, files: list[DataFile]) -> list[DataFile]:
    """A run that is kept below its own input could otherwise never resume."""
    runs = tuple(
        file.name.removesuffix("manifest.json")
        for file in files
        if file.name.endswith("/manifest.json") and _describes_run(file)
    )
    if runs:
        warn(f"{shown}: passing over {len(runs)} run folder(s), such as {runs[0]!r}.")
    return [file for file in files if not file.name.startswith(runs)]


def _describes_run(manifest: DataFile) -> bool:
    with manifest.open() as content:
        return bool(_RUN_MANIFEST.match(content.read(64)))
