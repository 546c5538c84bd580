"""Objects on S3 or a compatible store, found through the usual AWS variables."""

import base64
import hashlib
import io
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, BinaryIO, Literal, Self, cast
from urllib.parse import urlsplit

from evalray._util.files import atomic_write
from evalray.errors import EvalrayError, InputError

# pathlib turns s3://bucket into s3:/bucket.
_SCHEME = re.compile(r"s3://?", re.IGNORECASE)
_BUCKET = re.compile(r"[\w.-]{1,255}", re.ASCII)
_READ_AHEAD = 4 << 20
_TRIES = 5
_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and what they may do in the bucket."


class StoreError(EvalrayError):
    """The store failed or refused. That says nothing about the object, which may be sound."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class ObjectVersion:
    content: bytes
    etag: str
    # Seconds since it was written, by the store's own clock.
    age: float


def is_s3(location: str) -> bool:
    return bool(_SCHEME.match(location))


@dataclass(frozen=True, order=True)
class S3Path:
    """An object or a prefix, with as much of `pathlib.Path` as a run folder needs."""

    bucket: str
    key: str = ""

    @classmethod
    def parse(cls, url: str) -> Self:
        bucket, _, key = _SCHEME.sub("", url, count=1).partition("/")
        # The URL is not repeated, since what is wrong with it may be a key.
        if not _BUCKET.fullmatch(bucket) or "?" in key:
            raise InputError(
                "Write an S3 location as s3://BUCKET/PATH, with no keys or options in it. Give "
                "those as AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
            )
        return cls(bucket) / key

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, name: str | os.PathLike[str]) -> Self:
        # Stores disagree on what "." and ".." in a key mean.
        return type(self)(self.bucket, posixpath.normpath(f"/{self.key}/{name}").lstrip("/"))

    @property
    def name(self) -> str:
        return PurePosixPath(self.key).name

    @property
    def stem(self) -> str:
        return PurePosixPath(self.key).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> Self:
        return self / ".."

    @property
    def parents(self) -> list[Self]:
        return [self.parent, *self.parent.parents] if self.key else []

    @property
    def parts(self) -> tuple[str, ...]:
        return ("s3:", self.bucket, *PurePosixPath(self.key).parts)

    def resolve(self) -> Self:
        return self

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        try:
            return bool(self.key and self._ask("read", "head_object"))
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        return not self.key or next(self.walk(), None) is not None

    def walk(self, start: str = "") -> Iterator[Self]:
        """The objects at any depth below this prefix, or those whose path there has `start`."""
        prefix = f"{self.key}/{start}".removeprefix("/")
        with _explained("list", self):
            pages = _client().get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self.bucket, Prefix=prefix):
                # Consoles mark a folder with an empty object.
                keys = (entry["Key"] for entry in page.get("Contents", []))
                yield from (type(self)(self.bucket, key) for key in keys if key[-1] != "/")

    def glob(self, pattern: str) -> Iterator[Self]:
        """The objects directly in this folder whose names match."""
        return (
            path
            for path in self.walk(re.split(r"[*?\[]", pattern)[0])
            if path.parent == self and PurePosixPath(path.name).match(pattern)
        )

    def fetch(self, **conditions: str) -> ObjectVersion:
        for left in reversed(range(_TRIES)):
            reply = self._ask("read", "get_object", **conditions)
            try:
                with _explained("read", self):
                    content = reply["Body"].read()
                break
            except StoreError:  # boto3 repeats a request, but not a download that breaks off
                if not left:
                    raise
        date = reply["ResponseMetadata"]["HTTPHeaders"].get("date")
        age = (parsedate_to_datetime(date) - reply["LastModified"]).total_seconds() if date else 0
        return ObjectVersion(content, reply["ETag"], age)

    def read_bytes(self) -> bytes:
        return self.fetch().content

    def open(self, mode: Literal["rb"] = "rb") -> BinaryIO:
        head = self._ask("read", "head_object")
        ranges = _Ranges(self, head["ContentLength"], head["ETag"])
        return cast(BinaryIO, io.BufferedReader(ranges, _READ_AHEAD))

    def upload(self, file: IO[bytes], **conditions: str) -> None:
        """One request with a checksum, so the object appears whole or not at all."""
        md5 = hashlib.file_digest(cast(Any, file), partial(hashlib.md5, usedforsecurity=False))
        file.seek(0)
        checksum = base64.b64encode(md5.digest()).decode()
        self._ask("write", "put_object", Body=file, ContentMD5=checksum, **conditions)

    def unlink(self, missing_ok: Literal[True] = True) -> None:
        try:
            self._ask("delete", "delete_object")
        except FileNotFoundError:
            return

    def _ask(self, verb: str, request: str, **arguments: Any) -> Any:
        with _explained(verb, self):
            return getattr(_client(), request)(Bucket=self.bucket, Key=self.key, **arguments)


class _Ranges(io.RawIOBase):
    """One version of an object, which may be larger than memory."""

    def __init__(self, path: S3Path, size: int, etag: str) -> None:
        self._path, self._size, self._etag, self._position = path, size, etag, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._take(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        return self._take(self._size)

    def _take(self, count: int) -> bytes:
        start, end = self._position, min(self._position + count, self._size)
        if start >= end:
            return b""
        self._position = end
        return self._path.fetch(Range=f"bytes={start}-{end - 1}", IfMatch=self._etag).content


def _client() -> Any:
    return _connect(frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))


@lru_cache(maxsize=1)
def _connect(variables: frozenset[tuple[str, str]]) -> Any:
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    given = dict(variables)
    session = boto3.Session(region_name=given.get("AWS_REGION") or None)
    tries = {} if "AWS_MAX_ATTEMPTS" in given else {"total_max_attempts": _TRIES}
    config = Config(
        connect_timeout=10,
        retries={"mode": "standard", **tries},
        # Many compatible stores reject the checksums that boto3 adds by default.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        # A public bucket needs no keys.
        signature_version=None if session.get_credentials() else UNSIGNED,
    )
    return session.client("s3", config=config)


@contextmanager
def _explained(verb: str, path: S3Path) -> Iterator[None]:
    """The store's own words are left out: they can quote a key or a signed request."""
    from botocore import exceptions

    problem = f"Cannot {verb} {path}"
    try:
        yield
    except exceptions.ClientError as error:
        code = error.response.get("Error", {}).get("Code", "")
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if code == "NoSuchBucket":
            raise StoreError(
                f"{problem}: {_host()} has no bucket '{path.bucket}'. Create it, or check the "
                "name and AWS_ENDPOINT_URL.",
                status,
            ) from None
        if status == 404 and verb in ("read", "delete"):
            raise FileNotFoundError(2, "No such object", str(path)) from None
        advice = {401: _KEYS, 403: _KEYS, 412: "The object was replaced meanwhile."}.get(status, "")
        said = f"HTTP {status}" + (f" ({code})" if code.isalpha() else "")
        raise StoreError(f"{problem}: {_host()} answers {said}. {advice}".strip(), status) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise StoreError(
            f"{problem}: no answer from {_host()} ({type(error).__name__}). "
            "Check the connection and AWS_ENDPOINT_URL."
        ) from None
    except (exceptions.BotoCoreError, ValueError) as error:
        raise StoreError(
            f"{problem} ({type(error).__name__}). Check the AWS_ variables: both keys or a "
            "profile that exists, and an endpoint that starts with http:// or https://."
        ) from None


def _host() -> str:
    return str(urlsplit(_client().meta.endpoint_url).netloc.rpartition("@")[2])


# A place for a run's files: on a file system, or on S3.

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
