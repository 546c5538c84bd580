"""One writer for each folder, and no folder held for long by a writer that has died."""

import io
import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path

from filelock import FileLock, Timeout

from evalray.data.filesystem import AnyPath, S3Path, StoreError
from evalray.errors import EvalrayError, InputError

logger = logging.getLogger(__name__)

NAME = ".lock"
RENEWAL_SECONDS = 3.0
EXPIRY_SECONDS = 15.0
# The object has changed, has gone, or is being written by someone else.
_CONDITION_FAILED = (412, 404, 409)
_NOT_IMPLEMENTED = 501


@dataclass(frozen=True)
class _Version:
    holder: str | None
    etag: str
    # Seconds since it was written, by the store's own clock.
    age: float


class Lease:
    """An object that its holder keeps rewriting. One that stops changing is free to take.

    No two machines' clocks are compared.
    """

    def __init__(self, folder: S3Path) -> None:
        self._folder, self._object = folder, folder / NAME
        self._holder = secrets.token_hex(16)
        self._conditional = True
        self._renewed = 0.0
        self._renewing, self._released = threading.Lock(), threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)

    def acquire(self) -> None:
        seen = self._await_expiry()
        try:
            self._replace(seen)
        except StoreError:
            # A store may answer the loser of a race with an internal error.
            if (current := self._read()) is None or (seen and current.etag == seen.etag):
                raise
        # Reading back also serves a store that ignores conditions, and a reply that was lost.
        if not self._is_ours(self._read()):
            raise _taken(self._folder)
        self._keeper.start()

    def confirm(self) -> None:
        """Before each write: a driver that was suspended or cut off may have been replaced."""
        if time.time() - self._renewed > EXPIRY_SECONDS / 2:
            self._renew()

    def release(self) -> None:
        self._released.set()
        self._keeper.join()
        # A lease that is left behind expires.
        with suppress(StoreError):
            if self._is_ours(self._read()):
                self._object.unlink()

    def _await_expiry(self) -> _Version | None:
        first = current = self._read()
        if first is None or first.age > EXPIRY_SECONDS:
            return first
        logger.info("Checking whether the run that last wrote to '%s' has ended.", self._folder)
        # The store gives the age in whole seconds.
        deadline = time.monotonic() + EXPIRY_SECONDS - max(first.age - 1, 0)
        while current and time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 4)
            if (current := self._read()) and current.etag != first.etag:
                raise _taken(self._folder)
        return current

    def _keep(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            # `confirm` reports it, if it lasts.
            with suppress(EvalrayError):
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            # A write whose reply is lost is sent again, and then fails its own condition.
            for _ in range(3):
                if self._is_ours(current := self._read()) and self._replace(current):
                    return
            self._renewed = 0.0
        raise EvalrayError(
            f"Another run has taken over '{self._folder}', so this one stops. "
            "It could not reach the store, or was suspended, for too long."
        )

    def _read(self) -> _Version | None:
        try:
            reply = self._object.head()
        except FileNotFoundError:
            return None
        headers = reply["ResponseMetadata"]["HTTPHeaders"]
        date = headers.get("date")
        age = (parsedate_to_datetime(date) - reply["LastModified"]).total_seconds() if date else 0
        return _Version(headers.get("x-amz-meta-holder"), reply["ETag"], age)

    def _is_ours(self, version: _Version | None) -> bool:
        return version is not None and version.holder == self._holder

    def _replace(self, seen: _Version | None) -> bool:
        """False if someone else has written since `seen`."""
        condition = {"IfMatch": seen.etag} if seen else {"IfNoneMatch": "*"}
        options = {"Metadata": {"holder": self._holder}, **(condition if self._conditional else {})}
        # The wall clock, unlike the monotonic one, runs on while a laptop sleeps.
        started = time.time()
        # New content gives the object a new ETag, which is what other runs watch.
        content = io.BytesIO(f"{self._holder} {started}\n".encode())
        try:
            self._object.upload(content, **options)
        except StoreError as error:
            if error.status == _NOT_IMPLEMENTED and self._conditional:
                self._conditional = False
                return self._replace(seen)
            if error.status in _CONDITION_FAILED:
                return False
            raise
        self._renewed = started
        return True


@contextmanager
def locked(folder: AnyPath) -> Iterator[Lease | None]:
    """Hold a folder, or raise InputError if another run does.

    On a disk this is the system's own lock, which ends with its process. On S3 it is a lease, which
    can be lost, and is yielded so that its holder can confirm it before each write.
    """
    lock = FileLock(folder / NAME, blocking=False) if isinstance(folder, Path) else Lease(folder)
    try:
        if isinstance(folder, Path):
            folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise _taken(folder) from None
    except OSError as error:
        raise unwritable(folder, error.strerror) from None
    try:
        yield lock if isinstance(lock, Lease) else None
    finally:
        lock.release()


def unwritable(path: AnyPath, cause: str | None) -> InputError:
    return InputError(f"Cannot write the run to '{path}': {cause}. Give another folder with -o.")


def _taken(folder: AnyPath) -> InputError:
    return InputError(f"Another run is writing to '{folder}'. Wait for it, or give another -o.")
