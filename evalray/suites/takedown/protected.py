"""The first home of these names, from which programs may import them."""

from evalray.blocklist.protected import ProtectedText
from evalray.files import cache_folder

__all__ = ["ProtectedText", "cache_folder"]
