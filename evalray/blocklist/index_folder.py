"""The folder of a quote index, changed so that readers see the old documents or the new."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from evalray.blocklist.manifest import FILE_NAME, FORMAT
from evalray.blocklist.storage import Arrays, FileKind
from evalray.errors import InputError

MANIFEST = "manifest"

_SEGMENT_OR_DRAFT = re.compile(rf"{FILE_NAME}|\.({FILE_NAME}|{MANIFEST})\.\d+\.tmp")


def _is_sound(manifest: dict[str, Any], _: Arrays) -> bool:
    names = manifest["segments"]
    are_files = isinstance(names, list) and all(re.fullmatch(FILE_NAME, name) for name in names)
    return are_files and isinstance(manifest["digest"], str)


MANIFEST_FILE = FileKind(b"evalray.index\0\r\n", "quote index", FORMAT, is_sound=_is_sound)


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


def publish(folder: Path, manifest: dict[str, Any], others: Sequence[str] = ()) -> None:
    """Make these segments the index, and delete the rest. Readers keep what they have mapped."""
    MANIFEST_FILE.write(folder / MANIFEST, manifest, {})
    for name in {path.name for path in folder.iterdir()} - {*manifest["segments"], *others}:
        if _SEGMENT_OR_DRAFT.fullmatch(name):
            (folder / name).unlink()
