"""What the user asked to have read."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Source:
    location: str
    """A file, folder, glob, object-store URL, hub data set or `example:NAME`."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The column of each field. `id` is always a field; an empty name numbers the rows."""
    config: str | None = None
    """The configuration of a hub data set."""
    split: str | None = None
    """The split of a hub data set, one of several lists in a JSON object, or a sheet."""
    encoding: str | None = None
    """Needed only when the guess is wrong."""
    detokenize: bool = False
    """Tidy Treebank spacing in every field but the id."""
    header: tuple[str, ...] = ()
    """The names of the columns of a delimited file whose first line is already data."""
    keep_licence: bool = False
    """Keep Project Gutenberg's header and licence, as for a text that is searched for copies."""
