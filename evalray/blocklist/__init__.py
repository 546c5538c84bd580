"""Protected text: an exact index for finding quotes, and n-gram Bloom filters for blocking.

A blocklist is a manifest and the segments that it lists. A segment holds whole documents in files
that never change, so a change writes new files and then replaces the manifest in one step. A store
(a file or Redis) keeps the newest version, and each machine reads it through its cache.
"""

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
