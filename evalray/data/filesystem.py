"""Files on a disk or in an object store. Every store is reached through fsspec.

S3 is served by s3fs and the usual AWS variables. This module adds what s3fs leaves open: unsigned
requests where there are no keys, uploads with a checksum, and errors that quote no key.
"""

import base64
import hashlib
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, BinaryIO, Literal, Self, cast
from urllib.parse import urlsplit

from evalray._util.files import atomic_write
from evalray.errors import EvalrayError, InputError

WILDCARD = re.compile(r"[*?\[]")
# pathlib turns s3://bucket into s3:/bucket.
_S3_SCHEME = re.compile(r"s3://?", re.IGNORECASE)
# Arrow has these stores built in, where fsspec needs a further package for each.
_ARROW_SCHEMES = {"gs", "gcs", "abfs", "abfss", "hdfs"}
_BUCKET = re.compile(r"[\w.-]{1,255}", re.ASCII)
_READ_AHEAD = 4 << 20
_TRIES = 5
_KEYS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and what they may do in the bucket."


class StoreError(EvalrayError):
    """The store failed or refused. That says nothing about the object, which may be sound."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True, order=True)
class S3Path:
    """An object or a prefix, with as much of `pathlib.Path` as a run folder needs.

    fsspec's own `isfile` and `glob` pass over errors, so a store that is down would look empty.
    Here every failure raises StoreError.
    """

    bucket: str
    key: str = ""

    @classmethod
    def parse(cls, url: str) -> Self:
        bucket, _, key = _S3_SCHEME.sub("", url, count=1).partition("/")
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
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def walk(self, start: str = "") -> list[Self]:
        """List the objects at any depth below this prefix whose path there begins with `start`."""
        with _explained("list", self):
            keys = [name.partition("/")[2] for name in _s3().find(str(self), prefix=start)]
        # Consoles mark a folder with an empty object.
        return [type(self)(self.bucket, k) for k in keys if k != self.key and not k.endswith("/")]

    def glob(self, pattern: str) -> Iterator[Self]:
        """Yield the objects below this prefix that match, as `pathlib.Path.glob` does."""
        from fsspec.utils import glob_translate

        matches = re.compile(glob_translate(pattern)).match
        found = self.walk(WILDCARD.split(pattern)[0])
        return (one for one in found if matches(one.key.removeprefix(self.key).lstrip("/")))

    def head(self) -> dict[str, Any]:
        """Return the store's whole reply to a HEAD request for the object."""
        with _explained("read", self):
            return dict(_s3().call_s3("head_object", Bucket=self.bucket, Key=self.key))

    def read_bytes(self) -> bytes:
        return self._download(lambda: _s3().cat_file(str(self)))

    def open(self, mode: Literal["rb"] = "rb") -> BinaryIO:
        """Open one version of the object, which may be larger than memory."""
        with _explained("read", self):
            file = _s3().open(str(self), mode)
        file.cache.fetcher = partial(self._download, file.cache.fetcher)
        return cast(BinaryIO, file)

    def upload(self, file: IO[bytes], **options: Any) -> None:
        """Send one request with a checksum, so that the object appears whole or not at all."""
        md5 = hashlib.file_digest(cast(Any, file), partial(hashlib.md5, usedforsecurity=False))
        file.seek(0)
        options["ContentMD5"] = base64.b64encode(md5.digest()).decode()
        with _explained("write", self):
            _s3().call_s3("put_object", Bucket=self.bucket, Key=self.key, Body=file, **options)

    def unlink(self, missing_ok: Literal[True] = True) -> None:
        with suppress(FileNotFoundError), _explained("delete", self):
            _s3().rm_file(str(self))

    def _type(self) -> str | None:
        with suppress(FileNotFoundError), _explained("read", self):
            return _s3().info(str(self))["type"] if self.key else "directory"
        return None

    def _download(self, read: Callable[..., bytes], *span: int) -> bytes:
        """botocore repeats a request that fails, but not a download that breaks off."""
        with _explained("read", self):
            for _ in range(_TRIES - 1):
                with suppress(*_broken_off()):
                    return read(*span)
            return read(*span)


AnyPath = Path | S3Path


def is_s3(location: str) -> bool:
    return bool(_S3_SCHEME.match(location))


def as_place(location: str | AnyPath) -> AnyPath:
    """Return the path that a location names. Runs can be kept on a disk or on S3."""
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


def open_store(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of a store other than S3, and the URL's path in it."""
    import fsspec

    if urlsplit(url).scheme not in _ARROW_SCHEMES:
        return cast(tuple[Any, str], fsspec.url_to_fs(url))
    from fsspec.implementations.arrow import ArrowFSWrapper
    from pyarrow.fs import FileSystem

    store, path = FileSystem.from_uri(url)
    return ArrowFSWrapper(store), path


def _s3() -> Any:
    return _connect(frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))


@lru_cache(maxsize=1)
def _connect(variables: frozenset[tuple[str, str]]) -> Any:
    from aiobotocore.session import get_session
    from fsspec.asyn import get_loop, sync
    from s3fs import S3FileSystem

    given, session = dict(variables), get_session()
    if region := given.get("AWS_REGION"):
        session.set_config_variable("region", region)
    tries = {} if "AWS_MAX_ATTEMPTS" in given else {"total_max_attempts": _TRIES}
    store = S3FileSystem(
        session=session,
        # Otherwise fsspec's own configuration could name another server, or other keys.
        **dict.fromkeys(("endpoint_url", "client_kwargs", "key", "secret", "token")),
        # A public bucket needs no keys.
        anon=sync(get_loop(), session.get_credentials) is None,
        config_kwargs={
            "connect_timeout": 10,
            "read_timeout": 60,
            "retries": {"mode": "standard", **tries},
            # Many compatible stores reject the checksums that botocore adds by default.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
        },
        default_block_size=_READ_AHEAD,
        # Otherwise every small download begins with a second request, for its size.
        max_concurrency=1,
        use_listings_cache=False,
        skip_instance_cache=True,
    )
    # s3fs would repeat botocore's tries, and send an upload again without rewinding its file.
    store.retries = 1
    return store


@contextmanager
def _explained(verb: str, path: S3Path) -> Iterator[None]:
    """The store's own words are left out: they can quote a key or a signed request."""
    from botocore import exceptions

    problem = f"Cannot {verb} {path}"
    failures = (OSError, exceptions.ConnectionError, exceptions.HTTPClientError, *_broken_off())
    try:
        yield
    except failures as error:
        # s3fs turns a refusal into an OSError, whose cause still has the store's reply.
        cause: BaseException | None = error
        while cause and not isinstance(cause, exceptions.ClientError):
            cause = cause.__cause__
        if isinstance(cause, exceptions.ClientError):
            raise _refusal(verb, path, cause.response) from None
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(2, "No such object", str(path)) from None
        raise StoreError(
            f"{problem}: no answer from {_host()} ({type(error).__name__}). "
            "Check the connection and AWS_ENDPOINT_URL."
        ) from None
    except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
        raise StoreError(
            f"{problem} ({type(error).__name__}). Check the AWS_ variables: both keys or a "
            "profile that exists, and an endpoint that starts with http:// or https://."
        ) from None


def _broken_off() -> tuple[type[Exception], ...]:
    from aiohttp import ClientPayloadError
    from botocore.exceptions import IncompleteReadError, ResponseStreamingError

    return ClientPayloadError, IncompleteReadError, ResponseStreamingError


def _refusal(verb: str, path: S3Path, reply: dict[str, Any]) -> Exception:
    code = reply.get("Error", {}).get("Code", "")
    status = reply["ResponseMetadata"]["HTTPStatusCode"]
    if code == "NoSuchBucket":
        said = f"has no bucket '{path.bucket}'. Create it, or check the name and AWS_ENDPOINT_URL."
    elif status == 404 and verb in ("read", "delete"):
        return FileNotFoundError(2, "No such object", str(path))
    else:
        advice = {401: _KEYS, 403: _KEYS, 412: "The object was replaced meanwhile."}.get(status, "")
        said = f"answers HTTP {status}{f' ({code})' * code.isalpha()}. {advice}".strip()
    return StoreError(f"Cannot {verb} {path}: {_host()} {said}", status)


def _host() -> str:
    # Without a client, what failed was finding the credentials to make one with.
    with suppress(Exception):
        return str(urlsplit(_s3().s3.meta.endpoint_url).netloc.rpartition("@")[2])
    return "the source of the AWS credentials"
