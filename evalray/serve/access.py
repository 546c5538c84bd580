"""Who may call: the two keys, the addresses that need none, and how many callers at once."""

import codecs
import hashlib
import hmac
import os
import re
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field

from evalray._util.urls import is_loopback
from evalray.data.locations import local_path
from evalray.data.plain_text import read_stream
from evalray.errors import InputError
from evalray.serve.errors import ApiError

API_KEY, ADMIN_KEY = "EVALRAY_API_KEY", "EVALRAY_ADMIN_KEY"
# The name of the queue that replies wait in.
REPLIES = "replies"
# What fits an Authorization header as it is.
_KEY = re.compile(rb"[!-~]+")


@dataclass(frozen=True)
class Keys:
    """Only hashes are kept, so no key travels through Ray."""

    api: bytes | None = field(default=None, repr=False)
    admin: bytes | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.api and self.api == self.admin:
            raise InputError(
                f"{ADMIN_KEY} equals {API_KEY}, so any caller could withdraw a protected document. "
                "Give it a key of its own."
            )

    @classmethod
    def from_environment(cls) -> "Keys":
        return cls(_read(API_KEY), _read(ADMIN_KEY))

    def or_else(self, other: "Keys") -> "Keys":
        return Keys(self.api or other.api, self.admin or other.admin)

    def is_admin(self, key: bytes) -> bool:
        return _matches(key, self.admin)

    def is_caller(self, key: bytes) -> bool:
        return _matches(key, self.api) | self.is_admin(key)


def require_guarded(host: str, keys: Keys, no_auth: bool) -> None:
    if not (keys.api or no_auth or is_loopback(host)):
        raise InputError(
            f"On {host} other machines could use the model. Set {API_KEY}, listen on 127.0.0.1, "
            "or pass --no-auth (in a Serve config, `no_auth: true`)."
        )


def _matches(key: bytes, hashed: bytes | None) -> bool:
    return hashed is not None and hmac.compare_digest(hashlib.sha256(key).digest(), hashed)


def _read(name: str) -> bytes | None:
    text, file = os.environ.get(name), os.environ.get(f"{name}_FILE")
    if text and file:
        raise InputError(f"Both {name} and {name}_FILE are set. Keep one.")
    if not text and not file:
        return None
    key = os.fsencode(_read_file(file, f"{name}_FILE") if file else text or "")
    key = key.removeprefix(codecs.BOM_UTF8).strip()
    if not _KEY.fullmatch(key):
        raise InputError(
            f"{name}{'_FILE' if file else ''} must hold one word of ASCII characters. "
            "`openssl rand -hex 24` makes one."
        )
    return hashlib.sha256(key).digest()


def _read_file(location: str, variable: str) -> str:
    """No message shows the location, which may be the key itself, put in the wrong variable."""
    try:
        with local_path(location).open("rb") as file:
            return read_stream(file, variable)
    except OSError as error:
        raise InputError(f"Cannot read the file that {variable} names: {error.strerror}.") from None


class RequestLimiter:
    """Counts the places that are taken in each of a replica's queues, on the event loop."""

    def __init__(self, per_queue: int) -> None:
        self._per_queue = per_queue
        self._taken: Counter[str] = Counter()

    def take(self, queue: str, cleanup: ExitStack, count: int = 1) -> None:
        """All of them until `cleanup` closes, or none."""
        if self._taken[queue] + count > self._per_queue:
            raise ApiError(429, "The server is full. Try again shortly.", "queue_full")
        self._taken[queue] += count
        cleanup.callback(self._taken.subtract, {queue: count})
