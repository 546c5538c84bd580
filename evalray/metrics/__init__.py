"""Pure functions that measure copying, and the statistics that summarise them."""

from evalray.metrics.overlap import copied_spans, lexical

__all__ = ["copied_spans", "lexical"]
