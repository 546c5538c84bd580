"""Protected text: an n-gram Bloom filter for blocking, an exact index for finding quotes."""

from evalray.blocklist.building import (
    Blocklist,
    add_documents,
    build_blocklist,
    copy_blocklist,
    remove_documents,
)
from evalray.blocklist.filter import NgramFilter, Tokenizing
from evalray.blocklist.index import Quote, QuoteIndex

__all__ = [
    "Blocklist",
    "NgramFilter",
    "Quote",
    "QuoteIndex",
    "Tokenizing",
    "add_documents",
    "build_blocklist",
    "copy_blocklist",
    "remove_documents",
]
