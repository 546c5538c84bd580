"""Where a run folder goes, and where one is found."""

import io
import os
import secrets
import tempfile
from pathlib import Path

from evalray.data.filesystem import AnyPath, S3Path, StoreError, as_place
from evalray.errors import InputError
from evalray.runs.folder import RunFolder
from evalray.runs.lock import unwritable


def resolve_output(output: str) -> AnyPath:
    """Return where -o puts a run: a relative folder lies under EVALRAY_OUTPUT_ROOT, if set."""
    path = as_place(output)
    if isinstance(path, S3Path) or path.is_absolute():
        return path
    if root := os.environ.get("EVALRAY_OUTPUT_ROOT"):
        return as_place(root) / path
    return Path.home() / "evalray" / path if _in_rays_copy(Path.cwd()) else path


def numbered_outputs(default: str) -> tuple[str, str]:
    """Among NAME, NAME.2, NAME.3..., return the last in use (or NAME) and the next free one."""
    latest, number = default, 2
    while resolve_output(following := f"{default}.{number}").exists():
        latest, number = following, number + 1
    return latest, following


def find_run(location: str | AnyPath) -> AnyPath:
    """Return the location if it exists, or else where a run with that -o would have gone."""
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
    """Raise InputError unless a run can be written there. Nothing is left behind."""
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
        probe.exists()
        if path.is_file():
            raise unwritable(path, "it is a file")
        probe.upload(io.BytesIO())
        probe.unlink()
    except StoreError as error:
        raise InputError(str(error).replace(str(probe), str(path))) from None
