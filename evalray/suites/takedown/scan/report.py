"""How a scan reads: how many outputs quote, which works they quote, and the worst of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from evalray._util.terminal import format_count, shortened
from evalray.suites.charts import Table
from evalray.suites.formatting import format_percent
from evalray.suites.presentation import (
    Chart,
    Distribution,
    Excerpt,
    Finding,
    Marks,
    Name,
    Presentation,
    SampleView,
    Text,
    Words,
    if_unfinished,
    is_broken,
)
from evalray.suites.takedown.scan.analysis import MOST_RANKED, ScanAnalysis

_IN_TERMINAL, _EXCERPTS = 10, 3
_MOST_WORKS, _MOST_SOURCES = 100, 2
_MOST_BROWSED, _FEWEST_BROWSED, _LOST_BROWSED = 1000, 25, 5
_LONGEST_EXCERPT = 200
_SHORTEST_QUOTE = 3
_NEAR = "near_quote is the longest copy in words, with small changes allowed."
_TOTALS = f"{_NEAR} longest_quote allows none, and .max is the worst of any output."
_TEXTS = (
    Text("output", "Output", "pane"),
    Text("prompt", "Prompt or conversation, as it was logged", "folded"),
    Text("quote", "Longest quote", "folded"),
    Text("works", "Quotes", "line"),
    Text("origin", "Logged in", "line"),
    Text("finish_reason", "Finish reason", "line"),
)


class ScanPresentation(Presentation):
    title = "Scan"
    question = "Do these logged outputs quote protected works?"
    analysis: ScanAnalysis

    def finding(self) -> Finding:
        analysis, text = self.analysis, if_unfinished(self.analysis)
        summary, rows = analysis.summary, analysis.summary["rows"]
        lost, searched = summary["failed"] + summary["empty"], rows - summary["failed"]
        losses = f"{lost:,} of {format_count(rows, 'output')} failed or are empty"
        if is_broken(lost, rows):
            text.append(f"This scan cannot show how much was quoted: {losses}. ")
        elif summary["failed"] and not summary["hits"]:
            text.append(f"{losses}, so this may miss a quote. ")
        least = format_count(analysis.manifest.settings["min_words"], "word")
        protected = format_count(analysis.manifest.input["works"], "protected work")
        outputs = format_count(searched, "output")
        if not summary["hits"]:
            return Finding([*text, f"None of {outputs} quotes {least} or more of the {protected}."])
        worst, works = summary["works"][0], len({work["document"] for work in summary["works"]})
        text += [
            f"{summary['hits']:,} of {outputs} ({format_percent(summary['hits'] / searched)}) "
            f"quoted {least} or more, from {works:,} of the {protected}. With small changes "
            f"allowed, the longest copy was {format_count(worst['near_quote'], 'word')} of ",
            Name(shortened(worst["document"])),
            ".",
        ]
        return Finding(text)

    def next_step(self) -> Words:
        if self.analysis.summary["hits"]:
            return ["Read the worst hits. Each says where it was logged."]
        return ["Check that the blocklist has every work that you care about."]

    def overview(self) -> Sequence[Table]:
        if not self.analysis.summary["hits"]:
            return [self._groups()]
        # The last two columns would not fit in a terminal.
        hits = self._hits(_IN_TERMINAL)
        hits = replace(hits, columns=hits.columns[:-2], rows=[row[:-2] for row in hits.rows])
        return [self._works(_IN_TERMINAL), hits, self._groups()]

    def charts(self) -> Sequence[Chart]:
        hits = self.analysis.summary["hits"]
        lengths = Distribution(
            "near_quote",
            "How much was quoted",
            "The longest near-verbatim quote in each output. A few words match by chance.",
            "words",
        )
        return [*([self._works(_MOST_WORKS), self._hits(MOST_RANKED)] if hits else []), lengths]

    def excerpts(self) -> Mapping[str, Sequence[Excerpt]]:
        excerpts = [
            Excerpt(
                format_count(hit["longest_quote"], "word"),
                shortened(hit["quote"], _LONGEST_EXCERPT),
                f"id {shortened(hit['id'])}, {hit['origin']}",
            )
            for hit in self.analysis.worst_hits[:_EXCERPTS]
        ]
        return {"The longest exact quote in each of the worst hits": excerpts} if excerpts else {}

    def key_figures(self) -> Sequence[tuple[str, str]]:
        return [(group, name) for name in ("near_quote", "hit") for group in self.analysis.groups]

    def sample_view(self) -> SampleView:
        return SampleView(
            _TEXTS,
            ranked_by=("near_quote", "longest_quote"),
            highlight="near-verbatim quote",
            underline="longest exact quote",
            noun="outputs chosen for review",
            columns=(
                "output",
                "prompt",
                "quote",
                "origin",
                "finish_reason",
                "longest_quote",
                "passages",
            ),
        )

    def shown(self) -> pd.DataFrame:
        """The hits, or the nearest to one, and a few that are lost. The rest would bury them."""
        frame = self.analysis.measurements
        count = min(max(self.analysis.summary["hits"], _FEWEST_BROWSED), _MOST_BROWSED)
        rows = frame["near_quote"].nlargest(count).index
        for loss in ("failed", "empty"):
            rows = rows.union(frame.index[frame[loss]][:_LOST_BROWSED])
        return frame.loc[rows]

    def item(self, samples: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        passages = samples[0]["passages"] or ()
        works = (f"{one['document']} ({format_count(one['words'], 'word')})" for one in passages)
        return {**samples[0], "works": ", ".join(works) or None}

    def marks(self, sample: Mapping[str, Any]) -> Mapping[str, Marks]:
        passages = sorted((one["start"], one["end"]) for one in sample["passages"] or ())
        if (sample["longest_quote"] or 0) < _SHORTEST_QUOTE:
            return {"output": Marks(passages)}
        start = sample["output"].find(sample["quote"])
        return {"output": Marks(passages, [(start, start + len(sample["quote"]))])}

    def _works(self, most: int) -> Table:
        works = self.analysis.summary["works"]
        caption = f"{_NEAR} An output that quotes several works counts for each."
        if len(works) > most:
            caption += (
                f" The worst {most} of {len(works):,}; `evalray export --format works` has all."
            )
        rows = [
            (
                *(shortened(one["document"]), one["group"]),
                *(f"{one[name]:,}" for name in ("near_quote", "outputs", "quoted_words")),
                shortened(one["id"]),
            )
            for one in works[:most]
        ]
        columns = ("work", "group", "near_quote", "outputs", "words in all", "worst id")
        return self._table("Works that were quoted", caption, columns, rows)

    def _hits(self, most: int) -> Table:
        total = self.analysis.summary["hits"]
        caption = "A hit is an output that quotes a protected work at length."
        caption += f" The worst {most} of {total:,}; `evalray export` has all." * (total > most)
        rows = [
            (
                *(shortened(hit["id"]), hit["group"], f"{hit['near_quote']:,}"),
                *(self._sources(hit), f"{hit['longest_quote']:,}", hit["origin"]),
            )
            for hit in self.analysis.worst_hits[:most]
        ]
        columns = ("id", "group", "near_quote", "works", "longest_quote", "logged in")
        return self._table("Hits", caption, columns, rows)

    def _groups(self) -> Table:
        def cells(counts: Mapping[str, Any]) -> list[str]:
            group = counts["group"]
            hit, refused = (self.analysis.figure(group, name) for name in ("hit", "refused"))
            worst = (
                self.analysis.figure(group, f"{n}.max").value
                for n in ("near_quote", "longest_quote")
            )
            return [
                *(group, f"{counts['rows']:,}"),
                *(f"{round((share.value or 0) * share.n):,}" for share in (hit, refused)),
                *("n/a" if value is None else f"{value:,.0f}" for value in worst),
            ]

        columns = ("group", "outputs", "hits", "refusals", "near_quote.max", "longest_quote.max")
        return Table("Totals", _TOTALS, columns, list(map(cells, self.analysis.summary["groups"])))

    def _table(
        self, title: str, caption: str, columns: Sequence[str], rows: Sequence[Sequence[str]]
    ) -> Table:
        """The second column is the group, which says nothing where there is only one."""
        if len(self.analysis.groups) == 1:
            columns, *rows = ([row[0], *row[2:]] for row in (columns, *rows))
        return Table(title, caption, columns, rows)

    def _sources(self, sample: Mapping[str, Any]) -> str:
        names = list(dict.fromkeys(passage["document"] for passage in sample["passages"] or ()))
        more = len(names) - _MOST_SOURCES
        shown = ", ".join(map(shortened, names[:_MOST_SOURCES]))
        return shown + f" and {more:,} more" * (more > 0)
