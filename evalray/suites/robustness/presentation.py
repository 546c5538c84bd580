"""How a robustness run reads: curves by dimension, and the smallest edits that flip an answer."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from rapidfuzz.distance import Levenshtein

from evalray.suites.analysis import Metric
from evalray.suites.charts import Table
from evalray.suites.presentation import Chart, Finding, Marks, Presentation, SampleView, Text
from evalray.suites.robustness import drawings
from evalray.suites.robustness.analysis import AVERAGE, WORST, RobustnessAnalysis
from evalray.suites.robustness.finding import find_weakness
from evalray.suites.robustness.schema import CLEAN

Span = tuple[int, int]

_TEXTS = (
    Text("text", "Original", "pane"),
    Text("variant", "Variant", "pane"),
    Text("other_text", "The other text of the pair", "folded"),
    Text("reply", "Reply", "folded"),
    Text("label", "Label", "line"),
    Text("prediction", "Prediction on the variant", "line"),
    Text("source", "Source", "line"),
)
# The smaller the edit that fools a model, the worse.
_SIZE = Metric("degree_reached", "Degree reached", 0, None, "higher", decimals=3)
_WORD = re.compile(r"\S+")
# Aligning takes quadratic time, and a report shows only a part of a long text.
_MOST_ALIGNED = 20_000


class RobustnessPresentation(Presentation):
    title = "Robustness to perturbed text"
    group_label = "Perturbation"
    analysis: RobustnessAnalysis

    def finding(self) -> Finding:
        return find_weakness(self.analysis)

    def charts(self) -> Sequence[Chart]:
        analysis = self.analysis
        if not analysis.dimensions:
            return [drawings.predictions(analysis)]
        return [
            drawings.curves(analysis),
            *drawings.final_scores(analysis),
            drawings.predictions(analysis),
            *drawings.glyph_sources(analysis),
            drawings.details(analysis),
        ]

    def overview(self) -> Sequence[Table]:
        if not self.analysis.dimensions:
            return ()
        grids = (drawings.grid(self.analysis, metric) for metric in (AVERAGE, WORST))
        return [*grids, drawings.scoreboard(self.analysis)]

    def key_figures(self) -> Sequence[tuple[str, str]]:
        return [(group, AVERAGE.name) for group in (CLEAN, *self.analysis.weakest_first()[:3])]

    def sample_view(self) -> SampleView:
        return SampleView(
            _TEXTS,
            ranked_by=[_SIZE.name],
            highlight="words that differ",
            underline="characters that differ",
            noun="smallest edits that flipped a prediction",
            values=[_SIZE],
        )

    def shown(self) -> pd.DataFrame:
        """For each example and dimension the smallest flip; and the samples that failed."""
        frame = self.analysis.measurements
        frame = frame[frame["group"].isin(self.analysis.manifest.groups)]
        flips = frame[(frame["flipped"] == 1) & frame["nearest_degree"].notna()]
        flips = flips.assign(dimension=flips["group"].str.replace("@.*", "", regex=True))
        flips = flips.sort_values("nearest_degree", kind="stable")
        flips = flips.drop_duplicates(["id", "dimension"]).assign(failed=False)
        failures = frame[frame["failed"]]
        return pd.concat(
            [
                flips.assign(id=flips["nearest_wrong"], degree_reached=flips["nearest_degree"]),
                failures.assign(id=failures["first_failed"], degree_reached=float("nan")),
            ],
            ignore_index=True,
        )

    def marks(self, sample: Mapping[str, Any]) -> Mapping[str, Marks]:
        if sample["variant"] is None:
            return {}
        before, after = mark_edits(sample["text"], sample["variant"])
        return {"text": before, "variant": after}


def mark_edits(original: str, variant: str) -> tuple[Marks, Marks]:
    """The words that differ, and inside a word that is only misspelt, the characters."""
    old, new = (list(_WORD.finditer(text[:_MOST_ALIGNED])) for text in (original, variant))
    runs = list(_differences([word[0] for word in old], [word[0] for word in new]))
    misspelt = [
        (a, b, spans)
        for before, after in runs
        for a, b in zip(old[slice(*before)], new[slice(*after)], strict=False)
        if Levenshtein.normalized_similarity(a[0], b[0]) >= 0.5
        for spans in _differences(a[0], b[0])
    ]

    def marks(side: int, words: Sequence[re.Match[str]]) -> Marks:
        changed = (run[side] for run in runs)
        inside = (((a, b)[side].start(), *spans[side]) for a, b, spans in misspelt)
        return Marks(
            [(words[start].start(), words[end - 1].end()) for start, end in changed if start < end],
            [(at + start, at + end) for at, start, end in inside if start < end],
        )

    return marks(0, old), marks(1, new)


def _differences(a: Sequence[str], b: Sequence[str]) -> Iterator[tuple[Span, Span]]:
    for step in Levenshtein.opcodes(a, b):
        if step.tag != "equal":
            yield (step.src_start, step.src_end), (step.dest_start, step.dest_end)
