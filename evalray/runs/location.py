"""Where a run folder goes."""

import os
import tempfile
from pathlib import Path

from evalray.errors import InputError
from evalray.runs.writer import unwritable


def resolve_output(output: str) -> Path:
    """A relative folder lies under EVALRAY_OUTPUT_ROOT, if that is set."""
    if "://" in output:
        raise InputError(f"-o {output}: a run folder must be on a file system. Give a path.")
    path = Path(output).expanduser()
    if root := os.environ.get("EVALRAY_OUTPUT_ROOT"):
        return Path(root).expanduser() / path
    # `ray job submit` runs in a temporary copy of the working directory, which Ray deletes.
    in_rays_copy = "working_dir_files" in Path.cwd().parts
    return Path.home() / "evalray" / path if in_rays_copy else path


def check_writable(path: Path) -> None:
    """Leaves nothing behind, since the run may yet be refused."""
    try:
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        if not nearest.is_dir():
            raise unwritable(path, f"'{nearest}' is a file")
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise unwritable(path, error.strerror) from None
