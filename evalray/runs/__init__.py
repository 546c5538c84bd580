"""The run folder: manifest, shards, resuming and the summary."""

from evalray.runs.folder import RunFolder
from evalray.runs.manifest import FORMAT, Manifest
from evalray.runs.writer import RunWriter

__all__ = ["FORMAT", "Manifest", "RunFolder", "RunWriter"]
