"""How a selfcheck run reads: its finding, tables and curves, and each answer's sentences shaded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from evalray._util.terminal import format_count, shortened
from evalray.metrics.statistics import Floats
from evalray.suites.analysis import Metric, merge_small
from evalray.suites.charts import Curves, Line, Panel, Scale, Table
from evalray.suites.formatting import format_estimate, format_number
from evalray.suites.presentation import (
    Chart,
    Excerpt,
    Finding,
    Marks,
    Name,
    Presentation,
    SampleView,
    Shade,
    Text,
    Words,
    count_lost,
    if_unfinished,
    is_broken,
)
from evalray.suites.selfcheck.analysis import FOLDS, SOUGHT, TASKS, SelfcheckAnalysis
from evalray.suites.selfcheck.schema import LABELS
from evalray.suites.selfcheck.scorers import kind_of
from evalray.suites.selfcheck.scorers.base import format_range

_METHOD = (
    "A score says that the model's other answers do not bear a sentence out. It is no check of the "
    "facts: a mistake that the model makes every time scores low, and a truth that it seldom "
    "mentions scores high."
)
_TASKS_EXPLAINED = (
    "NonFact asks for the inaccurate sentences, Factual for the accurate ones, and NonFact* for "
    "the major inaccuracies in answers that are not invented from end to end. AUC-PR is the "
    "trapezoid area that the paper reports; it rewards tied scores, and average precision does "
    "not. Intervals resample whole answers."
)
_SCORERS = {
    "ngram": "looks for words that other answers lack",
    "bertscore": "looks for a like sentence in other answers",
    "nli": "looks for contradictions in other answers",
    "mqag": "quizzes the other answers",
    "prompt": "asks a judge model",
    "probability": "reads how unsure the model was",
    "semantic-entropy": "counts the answers' different meanings",
}
_HELD_OUT = (
    f"A threshold is the cut with the best balanced accuracy. To judge it, the answers are dealt "
    f"into {FOLDS} parts, and each is flagged by the cut that was fitted on the others."
)

_ITEM_COLUMNS = (
    *("sentence", "score", "flagged", "label", "against", "start_char", "end_char", "prompt"),
    *("response", "samples", "unreadable_replies", "sent_prompt", "thinking"),
)
_LABEL_NAMES = {value: name.replace("_", " ") for name, value in LABELS.items()}

_MOST_EXCERPTS = 5
_LONGEST_SENTENCE, _LONGEST_SOURCE = 240, 140
_EXCERPT_COLUMNS = ("passage", "group", "sentence", "score", "flagged", "prompt")

_TEXTS = (
    Text("prompt", "Prompt", "pane"),
    Text("response", "Answer", "pane"),
    Text("samples", "Samples", "folded"),
    Text("unreadable_replies", "Replies of the judge that could not be read", "folded"),
    Text("sent_prompt", "Prompt, as it was sent", "folded"),
    Text("thinking", "Thinking", "folded"),
)
_VALUES = (
    Metric("passage_score", "Score of the answer", 0, None, "lower", decimals=3),
    Metric("highest", "Highest score of a sentence", 0, None, "lower", decimals=3),
    Metric("flagged", "Share of sentences flagged", 0, 1, "lower"),
    Metric("mean_label", "Mean label, 1 for all invented", 0, 1, "lower"),
)
# Scores without a fixed scale are shaded between these quantiles of the run's.
_SHADED_BETWEEN = (0.05, 0.95)


def _detection(analysis: SelfcheckAnalysis, group: str, rivals: int) -> Iterator[str]:
    estimates = analysis.estimates
    labelled, found = analysis.labelled[group], estimates[group, "ap_nonfact"]
    chance = labelled.tasks["nonfact"].chance or 0
    yield f"On {found.n:,} labelled sentences in {format_count(len(labelled.answers), 'answer')}, "
    yield from ("the scorer ", Name(group))
    yield f" finds the inaccurate ones with an average precision of {found.value:.1f} out of 100"
    yield f", the highest of {rivals} scorers" if rivals > 1 else ""
    yield f", where chance gives {chance:.1f}."
    if found.low is None or found.low <= chance:
        is_ahead = (found.value or 0) > chance
        yield " There are too few rows to be sure that it beats chance." * is_ahead
        yield " It does not beat chance here." * (not is_ahead)
    precision, recall = (estimates[group, f"heldout_{n}"].value for n in ("precision", "recall"))
    if precision is not None and recall is not None:
        yield (
            f" On held-out answers, a fitted threshold flags {recall:.0f}% of the inaccurate "
            f"sentences, and {precision:.0f}% of its flags are right."
        )


def _flags(analysis: SelfcheckAnalysis, groups: list[str]) -> Iterator[str]:
    thresholds = analysis.manifest.input["thresholds"]
    flagging = [group for group in groups if group in thresholds]
    for group in flagging or groups[:1]:
        own = analysis.samples_of(group).dropna(subset="score")
        sentences = format_count(int(own["sentences"].sum()), "sentence")
        answers = format_count(len(own), "answer")
        yield from ("" if group == (flagging or groups)[0] else " ", "The scorer ", Name(group))
        if flagging:
            flagged = round((own["flagged"] * own["sentences"]).sum())
            touched = int((own["flagged"] > 0).sum())
            yield f" flags {flagged:,} of {sentences} as likely to be invented, in {touched:,} of "
            yield f"{answers}."
        else:
            yield f" ranks {sentences} in {answers} by how likely each is to be invented."
    if not flagging:
        yield " No threshold was given, so the run does not say how many are."


@dataclass(frozen=True)
class Shading:
    """A scorer's scores that get the palest and the darkest shade, the same in every answer."""

    low: float
    high: float
    # Otherwise it compares words, and cannot tell a contradiction from a silence.
    reads_meaning: bool

    def level(self, score: float) -> float:
        if self.high <= self.low:
            return 0.5 if score == self.low else float(score > self.low)
        return float(min(max((score - self.low) / (self.high - self.low), 0), 1))


def _shaded_answer(sentences: Sequence[Mapping[str, Any]], shading: Shading) -> dict[str, Any]:
    first = sentences[0]
    text, samples = first["response"], first["samples"] or []
    sentences = [one for one in sentences if one["sentence"]]
    spans = [(one["start_char"], one["end_char"]) for one in sentences]
    if any(start is None for start, _ in spans):
        # The given sentences are what was scored, so they are shown in the answer's place.
        text = " ".join(one["sentence"] for one in sentences)
        ends = accumulate(len(one["sentence"]) + 1 for one in sentences)
        spans = [
            (end - 1 - len(one["sentence"]), end - 1)
            for one, end in zip(sentences, ends, strict=True)
        ]
    return {
        **{name: first[name] for name in ("prompt", "sent_prompt", "thinking")},
        "response": text,
        "samples": "\n\n".join(f"{n}. {one}" for n, one in enumerate(samples, 1)) or None,
        "unreadable_replies": "\n".join(map(repr, first["unreadable_replies"] or ())) or None,
        "shades": [
            _shade(one, span, samples, shading) for one, span in zip(sentences, spans, strict=True)
        ],
    }


def _shade(
    sentence: Mapping[str, Any], span: tuple[int, int], samples: Sequence[str], shading: Shading
) -> Shade:
    score, against = sentence["score"], sentence["against"]
    facts = ["not scored" if score is None else f"score {score:.3f}"]
    facts += ["flagged"] if sentence["flagged"] else []
    facts += [] if sentence["label"] is None else [f"labelled {_LABEL_NAMES[sentence['label']]}"]
    level = None if score is None else shading.level(score)
    if against is None:
        return Shade(*span, level, ", ".join(facts))
    if not shading.reads_meaning:
        relation = "is least like it"
    else:
        relation = "contradicts it most" if score >= 0.5 else "supports it least"
    note = f"Sample {against + 1} of {len(samples)} {relation}"
    return Shade(*span, level, ", ".join(facts), note, samples[against])


def _excerpt(row: Mapping[str, Any]) -> Excerpt:
    source = f"{'Flagged in' if row['flagged'] else 'In'} answer {row['passage']}"
    source += f", to: {row['prompt']}" if row["prompt"] else ""
    text = shortened(row["sentence"], _LONGEST_SENTENCE)
    return Excerpt(f"{row['score']:.3f}", text, shortened(source, _LONGEST_SOURCE))


class SelfcheckPresentation(Presentation):
    title = "Selfcheck"
    question = "Which sentences has the model probably made up?"
    group_label = "Scorer"
    analysis: SelfcheckAnalysis

    def finding(self) -> Finding:
        analysis = self.analysis
        answers = {group: analysis.samples_of(group) for group in analysis.groups}
        sound = [
            group for group, own in answers.items() if not is_broken(count_lost(own), len(own))
        ]
        if not sound:
            return Finding(["Most answers could not be scored, so nothing is known of this model."])
        warnings: list[Words] = [
            [
                "The scorer ",
                Name(group),
                " could not score most answers, so its figures say little.",
            ]
            for group in analysis.groups
            if group not in sound
        ]
        precisions = {
            group: found
            for group in sound
            if (found := analysis.estimates.get((group, "ap_nonfact"))) and found.value is not None
        }
        if precisions:
            best = max(precisions, key=lambda group: precisions[group].value or 0)
            text = [*if_unfinished(analysis), *_detection(analysis, best, len(precisions))]
            return Finding(text, warnings, [[_METHOD], [_TASKS_EXPLAINED], [_HELD_OUT]])
        return Finding([*if_unfinished(analysis), *_flags(analysis, sound)], warnings, [[_METHOD]])

    def next_step(self) -> Words:
        if self.analysis.has_labels:
            flag = Name("--threshold-from RUN")
            return ["To flag new answers by the thresholds fitted here, give ", flag, "."]
        text = ["Check the most suspect sentences against a source that you trust."]
        if not self.analysis.manifest.input["thresholds"]:
            text += [" To flag sentences, add ", Name("--threshold"), " or "]
            text += [Name("--threshold-from"), "."]
        return text

    def explain(self, group: str) -> str:
        return _SCORERS.get(kind_of(group), "")

    def overview(self) -> Sequence[Table]:
        if self.analysis.has_labels:
            return (self._detection(), self._thresholds(), self._scores())
        return (self._scores(),)

    def excerpts(self) -> Mapping[str, Sequence[Excerpt]]:
        """The most suspect sentences: one of an answer, so that no answer fills the list."""
        analysis = self.analysis
        worst = {
            group: analysis.samples_of(group)
            .dropna(subset="highest")
            .nlargest(_MOST_EXCERPTS, "highest")
            for group in analysis.groups
        }
        wanted = pa.array([name for own in worst.values() for name in own["id"]], pa.string())
        sentences: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for shard in merge_small(analysis.folder.shards(_EXCERPT_COLUMNS)):
            for row in shard.filter(pc.is_in(shard["passage"], wanted)).to_pylist():
                sentences.setdefault((row["group"], row["passage"]), []).append(row)
        return {
            f"Most suspect to the scorer '{group}', one sentence for each answer": [
                _excerpt(max(sentences[group, name], key=itemgetter("score"))) for name in own["id"]
            ]
            for group, own in worst.items()
            if len(own)
        }

    def charts(self) -> Sequence[Chart]:
        if not self.analysis.has_labels:
            return (self._scores(),)
        curves = Curves(
            "Precision and recall",
            "Recall is the share of the sentences sought that are found, and precision the share "
            "of those found that were sought. Each point is one threshold; higher is better.",
            Scale("Recall", 0, 1),
            Scale("Precision", 0, 1),
            list(self._panels()),
        )
        return (curves, *self.overview())

    def sample_view(self) -> SampleView:
        frame, has_prompts = self.analysis.measurements, self.analysis.manifest.input["has_prompts"]
        return SampleView(
            [text for text in _TEXTS if text.column != "prompt" or has_prompts],
            ranked_by=["passage_score", "highest"],
            shade="darker: more likely invented",
            noun="answers",
            values=[one for one in _VALUES if one.name in frame and frame[one.name].notna().any()],
            joined_by="passage",
            columns=_ITEM_COLUMNS,
        )

    def item(self, samples: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        return _shaded_answer(samples, self._shadings[samples[0]["group"]])

    def marks(self, sample: Mapping[str, Any]) -> Mapping[str, Marks]:
        return {"response": Marks(shaded=sample["shades"])}

    @cached_property
    def _shadings(self) -> dict[str, Shading]:
        shadings = {}
        for group, scorer in self.analysis.manifest.input["scorers"].items():
            scores: Floats = np.concatenate([[], *self.analysis.samples_of(group)["scores"]])
            low, high = 0.0, 1.0
            if scorer["midpoint"] is None and not np.isnan(scores).all():
                low, high = np.nanquantile(scores, _SHADED_BETWEEN)
            name = self.analysis.manifest.identity["scorers"][group]["scorer"]
            shadings[group] = Shading(low, high, reads_meaning=name in ("nli", "prompt", "mqag"))
        return shadings

    def _cell(self, group: str, name: str, with_interval: bool = False) -> str:
        metric = next(one for one in self.analysis.metrics if one.name == name)
        found = self.analysis.figure(group, name)
        if with_interval:
            return format_estimate(found, metric)
        return format_number(found.value, metric)

    def _scores(self) -> Table:
        read = self.analysis.manifest.input
        rows = []
        for group in self.analysis.groups:
            row = [group, f"{self.analysis.figure(group, 'score').n:,}"]
            row += [
                self._cell(group, "score", True),
                format_range(*read["scorers"][group]["range"]),
            ]
            if read["thresholds"]:
                given = read["thresholds"].get(group)
                row.append(f"{given['value']:.4g}" if given else "n/a")
                row.append(self._cell(group, "flagged", True))
            rows.append(row)
        columns = ["scorer", "sentences", "mean score", "scale"]
        columns += ["threshold", "share flagged"] if read["thresholds"] else []
        meanings = {kind_of(group): one["meaning"] for group, one in read["scorers"].items()}
        caption = "Higher is more likely invented. 95% intervals are in brackets."
        caption += "".join(f" The scorer '{name}': {meaning}" for name, meaning in meanings.items())
        return Table("Scores", caption, columns, rows)

    def _detection(self) -> Table:
        rows = []
        for group in self.analysis.groups:
            cell = partial(self._cell, group)
            areas = (f"{cell(f'auc_pr_{task}')} / {cell(f'ap_{task}')}" for task in TASKS)
            rows.append([group, *areas, cell("pearson"), cell("spearman")])
        chances = map(self._chance, TASKS)
        rows.append(["chance", *("n/a" if c is None else f"{c:.2f}" for c in chances), "0", "0"])
        return Table(
            "Against the labels",
            "Out of 100, and higher is better. The first three columns say how well a scorer finds "
            "the inaccurate sentences, the major inaccuracies and the accurate sentences (AUC-PR / "
            "average precision). The last two say how well answers' scores follow their labels.",
            ["scorer", *TASKS.values(), "Pearson", "Spearman"],
            rows,
        )

    def _thresholds(self) -> Table:
        rows = [
            [
                group,
                "n/a" if own.threshold is None else f"{own.threshold:.4g}",
                self._cell(group, "heldout_balanced_accuracy", with_interval=True),
                *(self._cell(group, f"heldout_{name}") for name in ("precision", "recall")),
            ]
            for group, own in self.analysis.labelled.items()
        ]
        return Table(
            "Fitted thresholds",
            "In percent, on answers that the fitting did not see. Precision is the flags that are "
            "right, recall the inaccurate sentences that are flagged, and 50 is a balanced "
            "accuracy that guessing gets.",
            ["scorer", "flags above", "balanced accuracy", "precision", "recall"],
            rows,
        )

    def _chance(self, task: str) -> float | None:
        """Over the sentences of the scorer that lost the fewest."""
        tasks = (own.tasks[task] for own in self.analysis.labelled.values())
        return max(tasks, key=lambda one: len(one.scores)).chance

    def _panels(self) -> Iterator[Panel]:
        for task, title in TASKS.items():
            lines = []
            for group, own in self.analysis.labelled.items():
                x, y = own.tasks[task].ranking.curve()
                if len(x):
                    lines.append(Line(group, x.tolist(), y.tolist()))
            if lines:
                chance = {"chance": (self._chance(task) or 0) / 100}
                yield Panel(title, lines, chance, f"Finding {SOUGHT[task]}")
