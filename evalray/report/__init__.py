"""Everything that people look at. Reads run folders, and never loads a model."""

from evalray.report.run import Run

__all__ = ["Run"]
