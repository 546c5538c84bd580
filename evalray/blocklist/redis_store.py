"""A blocklist in stock Redis: a hash for the manifest, and a hash of chunks for each file."""

import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from evalray._util.files import atomic_write, cached
from evalray._util.urls import PASSWORD_VARIABLE, RedisUrl
from evalray.blocklist.manifest import FORMAT, BlocklistManifest
from evalray.blocklist.stores import (
    RESTORE,
    Lost,
    Unavailable,
    Unreachable,
    already_exists,
    draft_in,
    lost_file,
    resumable_draft,
)
from evalray.hashing import digest

# Small enough that no command holds up the server's other clients.
CHUNK_BYTES = 1 << 20
TIMEOUT_SECONDS = 5.0
_DRAFT_SECONDS = 24 * 3600


class RedisStore:
    """Any thread may read. One object serves one writer at a time."""

    def __init__(self, url: RedisUrl) -> None:
        self.label, self._password = str(url), url.password
        self._prefix = f"evalray:{{{url.name}}}:"
        self._manifest = f"{self._prefix}manifest"
        # Every key of a file or a draft, so that cleaning up needs no scan of the database.
        self._keys = f"{self._prefix}keys"
        self._drafts: dict[Path, str] = {}
        tls: dict[str, Any] = url.tls_options
        self._client: Any = redis.Redis(
            url.host,
            url.port,
            url.database,
            username=url.user,
            password=url.password,
            ssl=url.is_secure,
            ssl_check_hostname=True,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
            **tls,
        )

    def stamp(self) -> str | None:
        with self._talking():
            return _text(self._client.hget(self._manifest, "stamp"))

    def header(self) -> dict[str, Any]:
        with self._talking():
            version, content = self._client.hmget(self._manifest, ["format", "content"])
        if content is None:
            raise Lost(
                f"There is no blocklist at {self.label}. Check the URL, or make one with "
                f"`evalray blocklist build`. Has Redis lost it? {RESTORE}"
            )
        if _text(version) not in [str(known) for known in range(FORMAT + 1)]:
            raise Unavailable(f"The blocklist {self.label} has a newer format. Upgrade evalray.")
        try:
            return dict(json.loads(content))
        except (ValueError, TypeError):
            raise self._damaged() from None

    def read(self) -> BlocklistManifest:
        try:
            return BlocklistManifest.stored(self.header())
        except ValueError:
            raise self._damaged() from None

    def folder_to_open(self) -> None:
        return None

    def fetch(self, name: str, target: Path) -> None:
        key = self._key(name)
        with self._talking(), atomic_write(target) as draft, draft.open("wb") as file:
            for number in range(max(self._client.hlen(key), 1)):
                if (chunk := self._client.hget(key, number)) is None:
                    raise lost_file(self.label, name)
                file.write(chunk)

    def missing(self, manifest: BlocklistManifest) -> list[str]:
        names = manifest.files
        with self._talking():
            pipeline = self._client.pipeline(transaction=False)
            for name in names:
                pipeline.exists(self._key(name))
            return [
                name for name, there in zip(names, pipeline.execute(), strict=True) if not there
            ]

    def require_free(self, overwrite: bool) -> None:
        if self.stamp() is not None and not overwrite:
            raise already_exists(self.label)

    @contextmanager
    def draft(self, resumable: bool = False) -> Iterator[Path]:
        with cached("drafts", f"build-{digest(self.label)}") as build:
            drafts = build.parent
        try:
            with resumable_draft(build) if resumable else draft_in(drafts, "draft") as folder:
                yield folder
        finally:
            # What was uploaded for commits that did not happen.
            with suppress(redis.RedisError):
                while self._drafts:
                    _, key = self._drafts.popitem()
                    self._client.pipeline().unlink(key).srem(self._keys, key).execute()

    def commit(
        self, stamp: str | None, manifest: BlocklistManifest, files: Mapping[str, Path]
    ) -> bool:
        with self._talking(), self._client.pipeline() as change:
            drafts = {self._key(name): self._upload(path) for name, path in files.items()}
            kept = {self._key(name): name for name in manifest.files}
            change.watch(self._manifest, *drafts.values())
            if _text(change.hget(self._manifest, "stamp")) != stamp:
                return False
            for path in files.values():
                # It has expired, or a removal has cleared it away.
                if change.hlen(self._drafts[path]) != -(-path.stat().st_size // CHUNK_BYTES):
                    del self._drafts[path]
                    return False
            if gone := [name for name in self.missing(manifest) if name not in files]:
                raise lost_file(self.label, gone[0])
            known = {key.decode() for key in change.smembers(self._keys)}
            # Other writers' drafts stay, unless they could hold text that is now being dropped.
            spared = f"{self._prefix}draft:" if self._drops_nothing(manifest) else None
            unused = {key for key in known - {*kept} if not (spared and key.startswith(spared))}
            change.multi()
            for key, draft in drafts.items():
                change.rename(draft, key).persist(key)
            for key in unused | {*drafts.values()}:
                change.unlink(key).srem(self._keys, key)
            if kept:
                change.sadd(self._keys, *kept)
            fields = {"format": FORMAT, "content": manifest.model_dump_json()}
            change.hset(self._manifest, mapping=fields | {"stamp": secrets.token_hex(8)})
            try:
                change.execute()
            except redis.WatchError:
                return False
            for path in files.values():
                del self._drafts[path]
            return True

    def _damaged(self) -> Lost:
        return Lost(f"The blocklist {self.label} is damaged. {RESTORE}")

    def _drops_nothing(self, manifest: BlocklistManifest) -> bool:
        with suppress(Lost):
            old = self.read()
            return (old.lineage, old.withdrawn) == (manifest.lineage, manifest.withdrawn)
        return False

    def _upload(self, path: Path) -> str:
        """Once, however often the commit is tried. If the writer is killed, the key expires."""
        if path not in self._drafts:
            key = self._drafts[path] = f"{self._prefix}draft:{secrets.token_hex(8)}"
            with path.open("rb") as file:
                for number, chunk in enumerate(iter(lambda: file.read(CHUNK_BYTES), b"")):
                    step = self._client.pipeline().sadd(self._keys, key).hset(key, number, chunk)
                    step.expire(key, _DRAFT_SECONDS).execute()
        return self._drafts[path]

    def _key(self, name: str) -> str:
        return f"{self._prefix}file:{name}"

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except redis.AuthenticationError:
            raise Unreachable(
                f"Redis at {self.label} wants another user or password. Put it in the URL, or in "
                f"{PASSWORD_VARIABLE}."
            ) from None
        except redis.RedisError as error:
            # An error within a pipeline quotes the command, which may hold protected text.
            cause = str(error).rpartition("caused error: ")[2].strip(" .(')")
            cause = cause.replace(self._password, "***") if self._password else cause
            if isinstance(error, redis.ConnectionError | redis.TimeoutError | redis.WatchError):
                raise Unreachable(
                    f"Cannot reach Redis at {self.label} ({cause}). Check the URL and the server."
                ) from None
            raise Unavailable(f"Redis at {self.label} refused a command: {cause}.") from None


def _text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="replace")
