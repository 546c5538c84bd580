"""How a robustness run reads: curves by dimension, and the smallest edits that flip an answer."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import pandas as pd
from rapidfuzz.distance import Levenshtein

from evalray.suites.analysis import Metric
from evalray.suites.charts import Table
from evalray.suites.presentation import Chart, Finding, Marks, Presentation, SampleView, Text
from evalray.suites.robustness import drawings
from evalray.suites.robustness.analysis import AVERAGE, WORST, RobustnessAnalysis
from evalray.suites.robustness.figures import Figures
from evalray.suites.robustness.finding import find_weakness
from evalray.suites.robustness.schema import CLEAN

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
        return find_weakness(self._figures)

    def charts(self) -> Sequence[Chart]:
        figures = self._figures
        if not self.analysis.dimensions:
            return [drawings.predictions(figures)]
        return [
            drawings.curves(figures),
            *drawings.final_scores(figures),
            drawings.predictions(figures),
            *drawings.glyph_sources(figures),
            drawings.details(figures),
        ]

    def overview(self) -> Sequence[Table]:
        if not self.analysis.dimensions:
            return ()
        grids = (drawings.grid(self._figures, metric) for metric in (AVERAGE, WORST))
        return [*grids, drawings.scoreboard(self._figures)]

    def key_figures(self) -> Sequence[tuple[str, str]]:
        return [(group, AVERAGE.name) for group in (CLEAN, *self._figures.weakest_first()[:3])]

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

    @cached_property
    def _figures(self) -> Figures:
        analysis = self.analysis
        is_saved = analysis.manifest.status == "finished" and analysis.folder.summary_path.exists()
        return Figures(
            analysis, analysis.folder.read_summary() if is_saved else analysis.summarise()
        )


def mark_edits(original: str, variant: str) -> tuple[Marks, Marks]:
    """The words that differ, and inside a word that is only misspelt, the characters."""
    sides = [list(_WORD.finditer(text[:_MOST_ALIGNED])) for text in (original, variant)]
    words: tuple[list[tuple[int, int]], ...] = ([], [])
    characters: tuple[list[tuple[int, int]], ...] = ([], [])
    for kind, a, a_end, b, b_end in Levenshtein.opcodes(*([w[0] for w in side] for side in sides)):
        if kind == "equal":
            continue
        runs = (sides[0][a:a_end], sides[1][b:b_end])
        for spans, run in zip(words, runs, strict=True):
            spans += [(run[0].start(), run[-1].end())] if run else []
        for old, new in zip(*runs, strict=False):
            if Levenshtein.normalized_similarity(old[0], new[0]) < 0.5:
                continue
            for tag, *ends in Levenshtein.opcodes(old[0], new[0]):
                for spans, word, (start, end) in zip(
                    characters, (old, new), (ends[:2], ends[2:]), strict=True
                ):
                    if tag != "equal" and start < end:
                        spans.append((word.start() + start, word.start() + end))
    return Marks(words[0], characters[0]), Marks(words[1], characters[1])
