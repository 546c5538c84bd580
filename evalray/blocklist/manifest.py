"""One version of a blocklist: a short list of segments, whose files never change."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Final, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from evalray.blocklist.segment import SUFFIX
from evalray.blocklist.storage import FileKind
from evalray.hashing import digest

FORMAT: Final = 3
LIST_FILE = FileKind(b"evalray.filter\r\n", "blocklist", FORMAT)
FILE_NAME = r"[0-9a-f]{32}(-[0-9a-f]{16})?\.(segment|text|ids|filter|tokenizer)"

# Names become paths, and a manifest may come from a server.
FileName = Annotated[str, StringConstraints(pattern=f"^{FILE_NAME}$")]
Name = Annotated[str, StringConstraints(pattern="^[0-9a-f]{32}$")]


class SegmentInfo(BaseModel):
    """A manifest's entry for one segment. The names of all its files start with `name`."""

    model_config = ConfigDict(frozen=True)

    name: Name
    # Its share of the blocklist's error rate.
    rate: float = Field(ge=0, le=1)
    documents: int = 0
    # Of its text, in bytes.
    size: int = 0
    # Segments that were stored without their text have no token ids either, and share one filter.
    shared_filter: FileName | None = None

    @property
    def has_text(self) -> bool:
        return self.size > 0

    @property
    def index_file(self) -> str:
        return f"{self.name}{SUFFIX}"

    @property
    def text_file(self) -> str:
        return f"{self.name}.text"


class BlocklistManifest(BaseModel):
    model_config = ConfigDict(frozen=True, serialize_by_alias=True)

    format: Literal[3] = FORMAT
    n: int = Field(ge=1, le=10**6)
    error_rate: float = Field(gt=0, lt=1)
    # Both are empty where the blocklist was built without a tokenizer, and so has no filters.
    tokenizer: str = ""
    tokenizer_fingerprint: str = ""
    tokenizer_file: FileName | None = None
    segments: tuple[SegmentInfo, ...] = Field(default=(), alias="parts")

    # The rest lets a server tell what was removed on purpose from what the store has lost.
    # A build starts a new lineage, which all later changes keep.
    lineage: str = Field(default_factory=lambda: secrets.token_hex(8))
    # The lineages that `--overwrite` ended.
    replaces: tuple[str, ...] = ()
    # When each removed document went, in nanoseconds, by the first 64 bits of its hash.
    withdrawn: dict[Annotated[int, Field(ge=0, lt=1 << 64)], int] = {}

    @classmethod
    def stored(cls, header: Mapping[str, Any]) -> "BlocklistManifest":
        """Read a stored manifest, which must say what format it has."""
        return cls.model_validate({"format": None, **header})

    def replace(self, **changes: Any) -> "BlocklistManifest":
        return self.model_copy(update=changes)

    def with_segments(self, segments: Sequence[SegmentInfo]) -> "BlocklistManifest":
        return self.replace(segments=tuple(segments))

    def plus(self, *segments: SegmentInfo) -> "BlocklistManifest":
        return self.with_segments([*self.segments, *segments])

    def with_ngrams(self, n: int, tokenizer: str, fingerprint: str) -> "BlocklistManifest":
        """The same documents, with the filters of another n or tokenizer."""
        segments = [segment.model_copy(update={"shared_filter": None}) for segment in self.segments]
        return self.with_segments(segments).replace(
            n=n, tokenizer=tokenizer, tokenizer_fingerprint=fingerprint, tokenizer_file=None
        )

    @property
    def ngram_spec(self) -> tuple[int, str]:
        """The two settings that decide the n-grams of a text."""
        return self.n, self.tokenizer_fingerprint

    @property
    def digest(self) -> str:
        """Equal for two versions that give the same answers, wherever they are kept."""
        rates = [(segment.name, segment.rate) for segment in self.segments]
        return digest(self.ngram_spec, self.error_rate, rates)

    @property
    def index(self) -> dict[str, Any]:
        return index_of([segment.index_file for segment in self.segments])

    @property
    def spare_rate(self) -> float:
        """A look-up asks every segment, so their error rates add up. This much is not spent."""
        spent = sum(segment.rate for segment in self.segments)
        # A shared filter may have spent more than all of it, and says so itself.
        return max(self.error_rate - spent, self.error_rate / 1000)

    @property
    def next_rate(self) -> float:
        """A share of what is left, so the sum never reaches the whole.

        The shares shrink so slowly that the thousandth segment needs 40% more bits than the first.
        """
        return self.spare_rate / (4 * (len(self.segments) + 2))

    def filter_file(self, segment: SegmentInfo) -> str:
        own = f"{segment.name}-{digest(self.ngram_spec, segment.rate)}.filter"
        return segment.shared_filter or own

    def ids_file(self, segment: SegmentInfo) -> str:
        return f"{segment.name}-{digest(self.tokenizer_fingerprint)}.ids"

    def files_of(self, segment: SegmentInfo) -> list[str]:
        names = [segment.index_file, *[segment.text_file] * segment.has_text]
        if self.tokenizer_fingerprint:
            names += [self.filter_file(segment), *[self.ids_file(segment)] * segment.has_text]
        return names

    @property
    def filters(self) -> list[str]:
        names = map(self.filter_file, self.segments) if self.tokenizer_fingerprint else ()
        return list(dict.fromkeys(names))

    @property
    def files(self) -> list[str]:
        names = [name for segment in self.segments for name in self.files_of(segment)]
        return list(dict.fromkeys(filter(None, [*names, self.tokenizer_file])))


def index_of(segments: list[str]) -> dict[str, Any]:
    """The manifest of a quote index with these files."""
    return {"format": FORMAT, "digest": digest(segments), "segments": segments}
