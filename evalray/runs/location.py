"""Where a run folder goes, and where one is found."""

import io
import os
import secrets
import tempfile
from pathlib import Path

from evalray.data.filesystem import AnyPath, S3Path, StoreError, as_place
from evalray.errors import InputError
from evalray.runs.folder import RunFolder
from evalray.runs.writer import unwritable


def resolve_output(output: str) -> AnyPath:
    """A relative folder lies under EVALRAY_OUTPUT_ROOT, if that is set."""
    path = as_place(output)
    if isinstance(path, S3Path) or path.is_absolute():
        return path
    if root := os.environ.get("EVALRAY_OUTPUT_ROOT"):
        return as_place(root) / path
    return Path.home() / "evalray" / path if _in_rays_copy(Path.cwd()) else path


def numbered_outputs(default: str) -> tuple[str, str]:
    """Of NAME, NAME.2, NAME.3 and so on: the latest that is in use, or else NAME; and the next."""
    latest, number = default, 2
    while resolve_output(following := f"{default}.{number}").exists():
        latest, number = following, number + 1
    return latest, following


def find_run(location: str | AnyPath) -> AnyPath:
    """Where it says, or else where a run with that -o would have gone."""
    path = as_place(location)
    if isinstance(path, S3Path) or path.exists():
        return path
    return moved if (moved := resolve_output(str(path))).exists() else path


def holds_run(location: str) -> bool:
    try:
        return RunFolder(find_run(location)).manifest_path.is_file()
    except (InputError, StoreError):
        return False


def check_writable(path: AnyPath) -> None:
    """Leaves nothing behind, since the run may yet be refused."""
    if isinstance(path, S3Path):
        return _check_store(path)
    try:
        if _in_rays_copy(path.resolve()):
            raise InputError(
                f"'{path}' is in Ray's copy of the working directory, which Ray deletes. Give -o "
                "or EVALRAY_OUTPUT_ROOT a full path outside it, or s3://BUCKET/PATH."
            )
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        if not nearest.is_dir():
            raise unwritable(path, f"'{nearest}' is a file")
        return tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise unwritable(path, error.strerror) from None


def _in_rays_copy(path: Path) -> bool:
    """`ray job submit` runs in a temporary copy of the working directory."""
    return "working_dir_files" in path.parts


def _check_store(path: S3Path) -> None:
    probe = path / f".probe-{secrets.token_hex(4)}"
    try:
        # First, since some stores make a mistyped bucket when it is written to.
        next(path.walk(), None)
        if path.is_file():
            raise unwritable(path, "it is a file")
        probe.upload(io.BytesIO())
        probe.unlink()
    except StoreError as error:
        raise InputError(str(error).replace(str(probe), str(path))) from None
