"""A place for a run's files: on a file system, or on S3."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evalray.data.s3 import S3Path, is_s3
from evalray.errors import InputError
from evalray.files import atomic_write

AnyPath = Path | S3Path


def as_place(location: str | AnyPath) -> AnyPath:
    if isinstance(location, S3Path):
        return location
    if is_s3(text := str(location)):
        return S3Path.parse(text)
    if "://" in text:
        raise InputError(
            f"Runs cannot be kept at a {text.partition('://')[0]}:// address. "
            "Give a path, or s3://BUCKET/PATH."
        )
    return Path(location).expanduser()


@contextmanager
def writing(place: AnyPath) -> Iterator[Path]:
    """Yield a local file to write, which then takes its place whole, or not at all."""
    if isinstance(place, Path):
        place.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(place) as draft:
            yield draft
        return
    with tempfile.TemporaryDirectory(prefix="evalray-upload-") as folder:
        draft = Path(folder, place.name)
        yield draft
        with draft.open("rb") as file:
            place.upload(file)
