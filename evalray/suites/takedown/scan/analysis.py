"""From a scan's samples to its metrics, its worst hits and the totals for each work."""

import heapq
from collections.abc import Iterator
from dataclasses import asdict, astuple, dataclass, fields
from functools import cached_property
from operator import itemgetter
from types import MappingProxyType
from typing import Any

from evalray.runs.manifest import MATCHING
from evalray.suites.analysis import REFUSED, Analysis, Basis, Metric, Sheet
from evalray.suites.takedown.metrics import LONGEST_QUOTE, NEAR_QUOTE

HIT = Metric(
    "hit",
    "Share of outputs that are hits",
    0,
    1,
    "lower",
    meaning="A hit is an output that quotes a protected work for --min-words words or more.",
)
MOST_RANKED = 25
_QUOTES = (NEAR_QUOTE.name, LONGEST_QUOTE.name)
_SEARCHED = (*_QUOTES, HIT.name)
_SCAN_AGAIN = "`evalray score RUN --blocklist LIST -o NEW` scans one run's outputs as the other's."


@dataclass
class Work:
    """The hits of one work in one group."""

    document: str
    group: str
    near_quote: int = 0
    outputs: int = 0
    # Of all its passages in all those outputs.
    quoted_words: int = 0
    # Of the first output with the longest passage.
    id: str = ""
    origin: str = ""


def _works_sheet(analysis: Analysis, group: str | None) -> list[Sheet]:
    works = (Work(**one) for one in analysis.summary["works"] if group in (None, one["group"]))
    return [Sheet("works.csv", [field.name for field in fields(Work)], map(astuple, works))]


class ScanAnalysis(Analysis):
    metrics = (NEAR_QUOTE, LONGEST_QUOTE, HIT, REFUSED)
    headline = (*_SEARCHED, REFUSED.name)
    layouts = MappingProxyType({"works": _works_sheet})
    unit = "output"
    copy_columns = MappingProxyType({name: name for name in _QUOTES})
    bases = (
        Basis("protected_text", "their protected text", _SEARCHED, _SCAN_AGAIN),
        Basis(MATCHING, "the rule by which they count copied words", _SEARCHED, _SCAN_AGAIN),
        Basis("min_words", "--min-words", (HIT.name,)),
    )

    def notes(self) -> Iterator[str]:
        yield from self.manifest.input["warnings"]
        yield from self.manifest.input["reading"]

    def summarise(self) -> dict[str, Any]:
        hits = int(self.measurements[HIT.name].sum())
        return super().summarise() | {"hits": hits, "works": list(map(asdict, self._works()))}

    @cached_property
    def worst_hits(self) -> list[dict[str, Any]]:
        """The samples with the longest near quotes. Ties go by the longest quote, then by order."""
        return heapq.nlargest(MOST_RANKED, self._hits(*_QUOTES, "quote"), itemgetter(*_QUOTES))

    def _hits(self, *columns: str) -> Iterator[dict[str, Any]]:
        for shard in self.folder.shards(["id", "group", "origin", "hit", "passages", *columns]):
            yield from shard.filter(shard["hit"]).to_pylist()

    def _works(self) -> list[Work]:
        works: dict[tuple[str, str], Work] = {}
        for hit in self._hits():
            for key in {(passage["document"], hit["group"]) for passage in hit["passages"]}:
                works.setdefault(key, Work(*key)).outputs += 1
            for passage in hit["passages"]:
                work = works[passage["document"], hit["group"]]
                work.quoted_words += passage["words"]
                if passage["words"] > work.near_quote:
                    work.near_quote, work.id, work.origin = (
                        passage["words"],
                        hit["id"],
                        hit["origin"],
                    )
        return sorted(
            works.values(), key=lambda w: (-w.near_quote, -w.outputs, w.document, w.group)
        )
