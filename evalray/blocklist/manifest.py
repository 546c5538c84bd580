"""One version of a blocklist: a short list of segments, whose files never change."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from evalray.blocklist.index_writer import FILE_NAME
from evalray.blocklist.segment import SUFFIX
from evalray.blocklist.storage import FileKind
from evalray.errors import InputError
from evalray.hashing import digest

# In format 1 this file was the filter itself.
LIST_FILE = FileKind(b"evalray.filter\r\n", "blocklist", format=2)

# Names become paths, and a manifest may come from a server.
_FileName = Annotated[str, StringConstraints(pattern=f"^{FILE_NAME}$")]
_Name = Annotated[str, StringConstraints(pattern="^[0-9a-f]{32}$")]


class Part(BaseModel):
    """A segment. The names of all its files start with its own."""

    model_config = ConfigDict(frozen=True)

    name: _Name
    # Its share of the blocklist's error rate.
    rate: float = Field(ge=0, le=1)
    documents: int = 0
    characters: int = 0
    # The segments of format 1 share one filter, and have neither text nor token ids.
    shared_filter: _FileName | None = None

    @property
    def has_text(self) -> bool:
        return self.characters > 0

    @property
    def index_file(self) -> str:
        return f"{self.name}{SUFFIX}"

    @property
    def text_file(self) -> str:
        return f"{self.name}.text"


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True)

    n: int = Field(ge=1, le=10**6)
    error_rate: float = Field(gt=0, lt=1)
    # Both are empty where the blocklist was built without a tokenizer, and so has no filters.
    tokenizer: str = ""
    tokenizer_fingerprint: str = ""
    tokenizer_file: _FileName | None = None
    parts: tuple[Part, ...] = ()
    # The digests of the filter and the index, while the content is what format 1 held.
    inherited: tuple[str, str] | None = None

    # The rest lets a follower tell what was dropped on purpose from what the store has lost.
    lineage: str = Field(default_factory=lambda: secrets.token_hex(8))
    # The lineages that `--overwrite` ended.
    replaces: tuple[str, ...] = ()
    # When each removed document went, in nanoseconds, by the first 64 bits of its hash.
    withdrawn: dict[Annotated[int, Field(ge=0, lt=1 << 64)], int] = {}

    @classmethod
    def from_header(cls, fields: Mapping[str, Any], path: Path) -> "Manifest":
        if "parts" in fields:
            return cls.model_validate(fields)
        if fields["unit"] != "token":
            raise InputError(
                f"The blocklist {path} holds n-grams of unit {fields['unit']!r}, which this "
                "evalray cannot use. Upgrade evalray, or build it again with this version."
            )
        names, shared = fields["index"]["segments"], f"{fields['digest'][:32]}.filter"
        rate = fields["current_error_rate"] / len(names)
        return cls(
            **{
                key: fields[key]
                for key in ("n", "error_rate", "tokenizer", "tokenizer_fingerprint")
            },
            parts=tuple(
                Part(name=name.removesuffix(SUFFIX), rate=rate, shared_filter=shared)
                for name in names
            ),
            inherited=(fields["digest"], fields["index"]["digest"]),
            lineage=fields["digest"][:16],
        )

    def but(self, **changes: Any) -> "Manifest":
        return self.model_copy(update=changes)

    def with_parts(self, parts: Sequence[Part]) -> "Manifest":
        return self.but(parts=tuple(parts), inherited=None)

    def recut(self, n: int, tokenizer: str, fingerprint: str) -> "Manifest":
        """The same documents, with the filters of another n or tokenizer."""
        parts = [part.model_copy(update={"shared_filter": None}) for part in self.parts]
        return self.with_parts(parts).but(
            n=n, tokenizer=tokenizer, tokenizer_fingerprint=fingerprint, tokenizer_file=None
        )

    @property
    def cut(self) -> tuple[int, str]:
        """What decides the n-grams of a text."""
        return self.n, self.tokenizer_fingerprint

    @property
    def digest(self) -> str:
        """Equal for two versions that give the same answers, wherever they are kept."""
        if self.inherited:
            return self.inherited[0]
        return digest(self.cut, self.error_rate, [(part.name, part.rate) for part in self.parts])

    @property
    def index(self) -> dict[str, Any]:
        names = [part.index_file for part in self.parts]
        return {"digest": self.inherited[1] if self.inherited else digest(names), "segments": names}

    @property
    def spare_rate(self) -> float:
        """A look-up asks every segment, so their error rates add up. This much is not spent."""
        spent = sum(part.rate for part in self.parts)
        # A filter of format 1 may have spent more than all of it, and says so itself.
        return max(self.error_rate - spent, self.error_rate / 1000)

    @property
    def next_rate(self) -> float:
        """A share of what is left, so the sum never reaches the whole.

        The shares shrink so slowly that the thousandth segment needs 40% more bits than the first.
        """
        return self.spare_rate / (4 * (len(self.parts) + 2))

    def filter_file(self, part: Part) -> str:
        return part.shared_filter or f"{part.name}-{digest(self.cut, part.rate)}.filter"

    def ids_file(self, part: Part) -> str:
        return f"{part.name}-{digest(self.tokenizer_fingerprint)}.ids"

    def files_of(self, part: Part) -> list[str]:
        names = [part.index_file, *[part.text_file] * part.has_text]
        if self.tokenizer_fingerprint:
            names += [self.filter_file(part), *[self.ids_file(part)] * part.has_text]
        return names

    @property
    def filters(self) -> list[str]:
        names = map(self.filter_file, self.parts) if self.tokenizer_fingerprint else ()
        return list(dict.fromkeys(names))

    @property
    def files(self) -> list[str]:
        names = [name for part in self.parts for name in self.files_of(part)]
        return list(dict.fromkeys(filter(None, [*names, self.tokenizer_file])))
