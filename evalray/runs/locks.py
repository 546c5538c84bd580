"""One writer for each run folder, and no folder held for long by a writer that has died."""

import io
import logging
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from evalray.data.s3 import ObjectVersion, S3Path, StoreError
from evalray.errors import EvalrayError, InputError
from evalray.runs.places import AnyPath

logger = logging.getLogger(__name__)

NAME = ".lock"
RENEWAL_SECONDS = 3.0
EXPIRY_SECONDS = 15.0
# The object has changed, has gone, or is being written by someone else.
_CONDITION_FAILED = (412, 404, 409)
_NOT_IMPLEMENTED = 501


class FolderLock:
    """The system's own lock, which ends with its process."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, FileLock(folder / NAME, blocking=False)

    def acquire(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise _taken(self._folder) from None

    def confirm(self) -> None:
        """It cannot be lost."""

    def release(self) -> None:
        self._lock.release()


class Lease:
    """An object that its holder keeps rewriting. One that stops changing is free to take.

    No two machines' clocks are compared.
    """

    def __init__(self, folder: S3Path) -> None:
        self._folder, self._object = folder, folder / NAME
        self._holder = secrets.token_hex(16).encode()
        self._conditional = True
        self._renewed = 0.0
        self._renewing, self._released = threading.Lock(), threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)

    def acquire(self) -> None:
        self._replace(self._await_expiry())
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

    def _await_expiry(self) -> ObjectVersion | None:
        first = current = self._read()
        if first is None or first.age > EXPIRY_SECONDS:
            return first
        logger.info("Checking whether the run that last wrote to '%s' has ended.", self._folder)
        # The store gives the age in whole seconds.
        deadline = time.monotonic() + EXPIRY_SECONDS - max(first.age - 1, 0)
        while current and time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 4)
            if (current := self._read()) and current.content != first.content:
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

    def _read(self) -> ObjectVersion | None:
        try:
            return self._object.fetch()
        except FileNotFoundError:
            return None

    def _is_ours(self, version: ObjectVersion | None) -> bool:
        return version is not None and version.content.startswith(self._holder)

    def _replace(self, seen: ObjectVersion | None) -> bool:
        """False if someone else has written since `seen`."""
        condition = {"IfMatch": seen.etag} if seen else {"IfNoneMatch": "*"}
        # The wall clock, unlike the monotonic one, runs on while a laptop sleeps.
        started = time.time()
        content = io.BytesIO(self._holder + f" {started}\n".encode())
        try:
            self._object.upload(content, **(condition if self._conditional else {}))
        except StoreError as error:
            if error.status == _NOT_IMPLEMENTED and self._conditional:
                self._conditional = False
                return self._replace(seen)
            if error.status in _CONDITION_FAILED:
                return False
            raise
        self._renewed = started
        return True


def lock_for(folder: AnyPath) -> FolderLock | Lease:
    return FolderLock(folder) if isinstance(folder, Path) else Lease(folder)


def _taken(folder: AnyPath) -> InputError:
    return InputError(f"Another run is writing to '{folder}'. Wait for it, or give another -o.")
