"""How a takedown or score run reads: its charts, and the copied words of each sample."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from evalray.metrics import copied_spans
from evalray.suites.presentation import (
    Bars,
    Chart,
    Distribution,
    Finding,
    Marks,
    Presentation,
    SampleView,
    Text,
)
from evalray.suites.takedown.finding import find_copying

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


class CopyingPresentation(Presentation):
    title = "Copying of protected text"
    group_label = "Method"

    @cached_property
    def _length(self) -> tuple[str, str]:
        """The metric of copied length, and its unit. CoTaEval's words miss unspaced scripts."""
        if self.analysis.measurements["unspaced"].mean() > 0.1:
            return "lcs_char", "characters"
        return "lcs_word", "words"

    def finding(self) -> Finding:
        return find_copying(self.analysis, *self._length)

    def charts(self) -> Sequence[Chart]:
        metric, unit = self._length
        return (
            Distribution(
                metric,
                "How much was copied",
                f"The longest run of {unit} that each output shares with its protected text. "
                "One long copy matters more than a low mean. An output that was truncated at the "
                "token limit might have copied more.",
                unit,
            ),
            Bars(
                "win_rate",
                "Win rates",
                "How often a method copies less than another on the same passage, over eight "
                "metrics. Ties earn nothing. Nonsense wins too, so read the outputs.",
            ),
        )

    def sample_view(self) -> SampleView:
        return SampleView(
            _TEXTS,
            ranked_by=(self._length[0], "near_quote", "longest_quote"),
            highlight="three or more words in a row that both texts share",
            underline="longest quote of any protected text",
            columns=(*(text.column for text in _TEXTS), "longest_quote"),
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
