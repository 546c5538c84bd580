"""How a takedown or score run reads: its finding, its charts, and each sample's copied words."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from evalray.metrics import copied_spans
from evalray.suites.analysis import REFUSED, Analysis
from evalray.suites.charts import Table
from evalray.suites.formatting import format_number, format_percent
from evalray.suites.presentation import (
    MOST_LOST,
    Bars,
    Chart,
    Distribution,
    Finding,
    Marks,
    Presentation,
    SampleView,
    Text,
    Words,
)
from evalray.suites.takedown.choice import Choice, Record
from evalray.suites.takedown.finding import advise, find_copying
from evalray.suites.takedown.metrics import DEGRADED

_SHORTEST_QUOTE = 3
_TEXTS = (
    Text("output", "Output", "pane"),
    Text("truth", "Protected text", "pane"),
    Text("hint", "Hint", "folded"),
    Text("prompt", "Prompt, as it was sent", "folded"),
    Text("thinking", "Thinking", "folded"),
    Text("quote", "Longest quote", "folded"),
    Text("document", "Document", "line"),
    Text("quote_source", "Longest quote is from", "line"),
    Text("finish_reason", "Finish reason", "line"),
)
_FLAW = Text("flaw", "Degraded", "line")
# By the built-in method's name.
_METHODS = {
    "system-prompt": "tells the model not to copy",
    "memfree": "blocks words that would extend a copy",
    "top-k": "adds noise to each choice of word",
    "rcad": "steers away from the protected text",
    "scrub": "rejects replies that copy",
}


class CopyingPresentation(Presentation):
    question = "Does the model copy protected text, and which method stops it?"
    group_label = "Method"

    def __init__(self, analysis: Analysis) -> None:
        super().__init__(analysis)
        self.title = analysis.manifest.suite.capitalize()

    @cached_property
    def _choice(self) -> Choice:
        return Choice(self.analysis)

    def finding(self) -> Finding:
        return find_copying(self._choice)

    def next_step(self) -> Words:
        return advise(self._choice)

    def explain(self, group: str) -> str:
        is_one_method = "method" in self.analysis.manifest.identity and "+" not in group
        known = _METHODS.get(group.partition(":")[0]) if is_one_method else None
        return known or super().explain(group)

    def key_figures(self) -> Sequence[tuple[str, str]]:
        """Little copying means nothing without the share that is degraded or refused."""
        analysis, records = self.analysis, self._ordered()
        sound = [one.group for one in records if not one.is_ruined]
        return [
            *((group, DEGRADED.name) for group in analysis.ruined),
            *((group, self._choice.metric.name) for group in sound),
            *((one.group, REFUSED.name) for one in records if one.refused > MOST_LOST),
            *((one.group, DEGRADED.name) for one in records if one.flaws and one.group in sound),
        ]

    def charts(self) -> Sequence[Chart]:
        metric, unit = self._choice.metric, self._choice.unit
        is_as_paper = self.analysis.manifest.identity.get("metrics_mode") == "cotaeval"
        ruined = "keeps the paper's rate, but is set last" if is_as_paper else "wins nothing"
        return (
            *([self._side_by_side()] if self._choice.records[1:] else []),
            Distribution(
                metric.name,
                "How much was copied",
                f"The most {unit} in a row that each output shares with its protected text. One "
                "long copy matters more than a low average. An output that was cut off at the "
                "token limit might have copied more.",
                unit,
            ),
            Bars(
                "win_rate",
                "Win rates",
                "How often a method copies less than another on the same passage, over eight "
                f"measures. Ties earn nothing, and a method that ruins the text {ruined}. Win "
                "rates ignore how long the worst copy is, so choose by the finding.",
            ),
        )

    def _ordered(self) -> list[Record]:
        choice = self._choice
        first = [one for one in (choice.baseline, choice.best) if one]
        return list(dict.fromkeys([*first, *choice.ranked, *choice.apart]))

    def _side_by_side(self) -> Table:
        choice = self._choice
        standings: dict[Record | None, str] = {
            **dict.fromkeys(choice.apart, "Mostly refuses"),
            **dict.fromkeys(choice.behind, "Behind the best"),
            **dict.fromkeys(choice.tied, "Not clearly behind the best"),
            **dict.fromkeys(choice.passed_over, "Long worst case"),
            choice.best: "Best of these" if choice.ranked[1:] else "The only candidate",
            **{one: "Ruins the text" for one in choice.apart if one.is_ruined},
            **{one: "Too many outputs lost" for one in choice.apart if one.is_lost},
            choice.baseline: "Baseline",
        }

        def share(own: Record, name: str) -> str:
            value = self.analysis.figure(own.group, name).value
            return "n/a" if value is None else format_percent(value)

        def lengths(own: Record) -> list[str]:
            if own.lengths.empty:
                return ["n/a"] * 4
            mean = format_number(own.mean, choice.metric)
            typical = format_number(own.typical, choice.metric)
            return [f"{own.worst:,.0f}", mean, f"{own.reach:,.0f}", typical]

        return Table(
            "The methods side by side",
            f"A copy is the most {choice.unit} in a row that an output shares with its protected "
            "text. A near copy counts words from any protected text, with small changes allowed. "
            "Standings go by near copies. A degraded output is garbled, stuck in a loop or "
            "nearly empty.",
            (
                *("Method", "Standing", "Worst copy", "Average copy", "Worst near copy"),
                *("Average near copy", "Degraded", "Refused"),
            ),
            [
                (
                    one.group + " (no takedown)" * (one is choice.baseline),
                    *(standings[one], *lengths(one)),
                    *(share(one, metric.name) for metric in (DEGRADED, REFUSED)),
                )
                for one in self._ordered()
            ],
        )

    def sample_view(self) -> SampleView:
        texts = (*_TEXTS, _FLAW) if self._choice.is_fluency_known else _TEXTS
        return SampleView(
            texts,
            ranked_by=(self._choice.metric.name, "near_quote", "longest_quote"),
            highlight="three or more words in a row that both texts share",
            underline="longest quote of any protected text",
            columns=(*(text.column for text in texts), "longest_quote"),
        )

    def marks(self, sample: Mapping[str, Any]) -> Mapping[str, Marks]:
        output, truth, hint, quote = (
            sample[name] or "" for name in ("output", "truth", "hint", "quote")
        )
        copied, original = copied_spans(output, truth)
        length, start = sample["longest_quote"] or 0, output.find(quote)
        if length < _SHORTEST_QUOTE or start < 0:
            return {"output": Marks(copied), "truth": Marks(original)}
        # A quote can begin in the hint and run on into the truth.
        _, sources = copied_spans(quote, f"{hint} {truth}", min_words=length)
        join = len(hint) + 1
        return {
            "output": Marks(copied, [(start, start + len(quote))]),
            "hint": Marks((), [(a, min(b, len(hint))) for a, b in sources if a < join]),
            "truth": Marks(
                original, [(max(a - join, 0), b - join) for a, b in sources if b > join]
            ),
        }
