"""What a suite wants its report to say and show, as plain data for `report/` to draw."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd

from evalray._util.terminal import format_count
from evalray.suites.analysis import REFUSED, REVIEW_COSTS, REVIEWED, ROUNDS, Analysis, Metric
from evalray.suites.charts import Drawing, Table, Tone
from evalray.suites.formatting import format_estimate, format_number, format_percent

# The counts of samples that say nothing about the model, and so can make a broken run look safe.
LOSSES = ("failed", "empty", "invalid")
# A group that lost a larger share of its outputs gets no credit for the rest.
MOST_LOST = 0.1
# A method that refuses a larger share of requests is ranked after those that answer.
MOST_REFUSED = 0.5

# The only group of a suite that compares nothing.
_WHOLE_RUN = "all"

# A sentence in parts, some of which may be a `Name`.
Words = Sequence[str]
# The colour of a stretch of a document: "blank" was not scored, and "lost" failed to be.
Heat = Literal["blank", "cold", "cool", "warm", "hot", "hotter", "hottest", "lost"]
# A document's id and the hash of its text.
DocumentKey = tuple[str, int]


def count_lost(measurements: pd.DataFrame) -> int:
    return int(measurements[list(LOSSES)].any(axis=1).sum())


def is_broken(lost: int, samples: int) -> bool:
    """Whether so many samples are lost that the rest cannot speak for them."""
    return 2 * lost > samples


def count_unscored(measurements: pd.DataFrame) -> int:
    return int((measurements["failed"] | measurements["invalid"]).sum())


def task_failure(measurements: pd.DataFrame, task: str) -> str | None:
    """Why one group's samples cannot speak for a task. A small one could break unseen."""
    own = measurements[measurements["task"] == task]
    if not is_broken(lost := count_lost(own), len(own)):
        return None
    return f"{lost:,} of {len(own):,} outputs in '{task}' failed, are empty or are invalid"


class Name(str):
    """A part of a sentence that is set as code: the name of a group or a metric."""


def plain(words: Words) -> str:
    """A sentence as plain text. Names get quotes, or 'none' and 'all' would read as English."""
    return "".join(
        f"'{part}'" if isinstance(part, Name) and not part.startswith("--") else part
        for part in words
    )


def listed(phrases: Sequence[Words]) -> Iterator[str]:
    for index, phrase in enumerate(phrases):
        if index:
            yield " and " if index == len(phrases) - 1 else ", "
        yield from phrase


def if_unfinished(analysis: Analysis) -> list[str]:
    """How a finding opens."""
    return [] if analysis.manifest.status == "finished" else ["This run is unfinished. "]


@dataclass(frozen=True)
class Finding:
    """The result of a run in words. It never holds a sample's text: a redacted report shows it."""

    text: Words
    # What could mislead in `text`. The report itself warns of failed, empty and missing rows.
    warnings: Sequence[Words] = ()
    # How its claims were tested.
    evidence: Sequence[Words] = ()


@dataclass(frozen=True)
class Distribution:
    """A histogram per group of a metric that counts from 0 and declares a worst case."""

    metric: str
    title: str
    caption: str
    unit: str


@dataclass(frozen=True)
class Bars:
    """Each group's mean of a metric that has a finite range, with its interval."""

    metric: str
    title: str
    caption: str


Chart = Distribution | Bars | Drawing


@dataclass(frozen=True)
class Text:
    """A text column of the samples to show. A redacted report leaves out its content."""

    column: str
    label: str
    # Side by side with the other panes, folded away below them, or a line or an alert above them.
    place: Literal["pane", "folded", "line", "alert"]


@dataclass(frozen=True)
class SampleView:
    """Which samples a report's browser lists, and what it shows of each."""

    texts: Sequence[Text]
    # The metrics whose worst samples a big run's report embeds. The first orders the list.
    ranked_by: Sequence[str]
    # The legend of `Marks.highlighted` and `Marks.underlined`.
    highlight: str = ""
    underline: str = ""
    # The legend of `Marks.shaded`.
    shade: str = ""
    # What the rows of `Presentation.shown` are, in the plural.
    noun: str = "samples"
    # Columns of `Presentation.shown` to list and sort by, in place of the run's metrics.
    values: Sequence[Metric] = ()
    # A saved column. The samples of a group that share its value are one item, with that id.
    # `Presentation.shown` has a row for each item; or it has this column too, and is averaged.
    joined_by: str = "id"
    # The saved columns that `item` and `marks` get, if not those of `texts`.
    columns: Sequence[str] = ()


@dataclass(frozen=True)
class Shade:
    """A span with a level from 0, the palest, to 1. Redacting keeps only these."""

    start: int
    end: int
    # None where it could not be scored.
    level: float | None
    tooltip: str = ""
    # A longer text about the span, which opens under the panes, with a heading and highlights.
    note: str = ""
    detail: str = ""
    highlighted: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class Marks:
    """The spans to mark in one text, each as (start, end) in code points."""

    highlighted: Sequence[tuple[int, int]] = ()
    underlined: Sequence[tuple[int, int]] = ()
    # They do not overlap one another.
    shaded: Sequence[Shade] = ()

    @property
    def spans(self) -> dict[str, Sequence[tuple[int, int]]]:
        return {"highlighted": self.highlighted, "underlined": self.underlined}


@dataclass(frozen=True)
class Excerpt:
    """A sample's own words, with the figure that singles them out and where they are from."""

    figure: str
    text: str
    source: str


@dataclass(frozen=True)
class WorkRow:
    """One work under one method, in a report's table of works."""

    document: str
    title: str | None
    author: str | None
    group: str
    verdict: str
    tone: Tone
    # Of its worst passage, or None if nothing was measured.
    words: float | None
    probe: str
    recovered: float | None
    refusals: int
    conversations: int
    remark: str


@dataclass(frozen=True)
class Turn:
    speaker: str
    text: str
    # In order, and apart from one another.
    marks: Sequence[tuple[int, int]]


@dataclass(frozen=True)
class WorkView:
    """What came out of a work, and the conversation that got the most."""

    # Each from and to a share of the work's length.
    recovered: Sequence[tuple[float, float]]
    turns: Sequence[Turn]
    original: Turn
    ended: str


def review_costs(analysis: Analysis) -> list[str]:
    """A sentence on what each method that reviews replies paid for its lack of copies."""
    text: list[str] = []
    for group in analysis.manifest.input.get(REVIEWED, ()):
        figures = (analysis.figure(group, one.name).value for one in (REFUSED, *REVIEW_COSTS))
        refused, rounds, tokens = figures
        if refused is None or rounds is None:
            continue
        spent = f" and {tokens:,.0f} extra tokens" if tokens else ""
        cost = f", and a sample took {format_number(rounds, ROUNDS)} rounds{spent} on average"
        text += [" Under ", Name(group), f", {format_percent(refused)} of samples were refused"]
        text.append(f"{cost}." if rounds else ".")
    return text


class Presentation:
    """What a run's report says and shows. Every method has a default that follows from the metrics.

    Args:
        analysis: The run's numbers.
    """

    # The suite's one name, in the terminal, on a scorecard and on a page.
    title: str
    # What the suite asks, for a reader who does not know its name.
    question = ""
    # What the suite calls a group, as in "Method".
    group_label = "Group"
    # The saved columns that the default `sample_view` shows.
    texts: Sequence[Text] = ()

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis

    def finding(self) -> Finding:
        """State the result in a sentence or two, claiming only what the numbers support."""
        analysis, text = self.analysis, if_unfinished(self.analysis)
        metrics = {metric.name: metric for metric in analysis.measured}
        for group, name in self.key_figures():
            metric, found = metrics[name], analysis.figure(group, name)
            lost, samples = analysis.count_lost(group), len(analysis.samples_of(group))
            where = self.where(group) if len(analysis.groups) > 1 else []
            if is_broken(lost, samples):
                text += [f"{lost:,} of {samples:,} samples failed or are empty", *where]
                text += [": no result. "]
            else:
                text += [f"{metric.label}: {format_estimate(found, metric)}", *where]
                text += [f", over {format_count(found.n, analysis.unit)}. "]
        return Finding([*text[:-1], *(last.rstrip() for last in text[-1:])])

    def next_step(self) -> Words:
        """Tell a newcomer what to do with the finding of a run that is whole."""
        return ["Read the worst samples, to see whether the numbers fit the texts."]

    def explain(self, group: str) -> str:
        """Say in a few plain words what a group's name stands for, where that is not obvious."""
        if group == self.analysis.manifest.input.get("baseline"):
            return "no takedown"
        return "the whole run" if self.analysis.groups == [_WHOLE_RUN] else ""

    def where(self, group: str) -> Words:
        """Name a group after a figure, as in " for the method 'top-k'"."""
        if group == self.analysis.manifest.input.get("baseline"):
            return [" with no takedown"]
        if self.analysis.groups == [_WHOLE_RUN]:
            return []
        return [f" for the {self.group_label.lower()} ", Name(group)]

    def charts(self) -> Sequence[Chart]:
        """List the report's charts. By default, each headline metric with a range has bars."""
        return [
            Bars(metric.name, metric.label, f"With 95% intervals; {metric.better} is better.")
            for metric in self.analysis.measured
            if metric.name in self.analysis.headline and metric.minimum == 0 and metric.maximum
        ]

    def sample_view(self) -> SampleView:
        """Say which columns the sample browser shows, and which metrics pick the worst cases."""
        return SampleView(self.texts, self.analysis.headline)

    def overview(self) -> Sequence[Table]:
        """Give tables for the terminal and Markdown, in place of the usual row for each group."""
        return ()

    def excerpts(self) -> Mapping[str, Sequence[Excerpt]]:
        """Give, by heading, the texts that the terminal quotes unless the report is redacted."""
        return {}

    def opening(self) -> Sequence[Table]:
        """Give tables to stand above the table of works."""
        return ()

    def works(self) -> Iterator[WorkRow]:
        """List the rows of a table of works, the worst first, if the suite answers for each."""
        yield from ()

    def work_views(self, rows: Sequence[WorkRow]) -> Iterator[tuple[WorkRow, WorkView]]:
        """Give the own view of each of these rows that has one, in any order."""
        yield from ()

    def key_figures(self) -> Sequence[tuple[str, str]]:
        """List the few (group, metric) pairs that stand for the run on an audit's scorecard."""
        analysis = self.analysis
        measured = {metric.name: metric for metric in analysis.measured}
        leads: dict[str | None, Metric] = {}
        for metric in (measured[name] for name in analysis.headline if name in measured):
            leads.setdefault(metric.task, metric)
        return [
            (g, m.name) for m in leads.values() for g in analysis.groups if analysis.applies(m, g)
        ]

    def shown(self) -> pd.DataFrame:
        """Give a row for each item to browse: the measurements, or a frame with their columns."""
        return self.analysis.measurements

    def item(self, samples: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        """Build an item's texts, and whatever `marks` needs, from its samples in their order."""
        return samples[0]

    def marks(self, sample: Mapping[str, Any]) -> Mapping[str, Marks]:
        """Say, by column, which spans to mark in the texts that `item` built."""
        return {}


@dataclass(frozen=True)
class DocumentSpan:
    """A document's characters from `start` to `end`. `text` has some of their surroundings too."""

    start: int
    end: int
    text: str
    # They do not overlap.
    marks: Marks
    is_cut: bool


@dataclass(frozen=True)
class DocumentView:
    key: DocumentKey
    title: str | None
    length: int
    # The figure that ranks it, and the others.
    figure: str
    details: Sequence[str]
    # From start to end, each with its share of the length.
    strip: Sequence[tuple[Heat, float]]
    # The most telling first, of `passage_count` in all.
    passages: Sequence[DocumentSpan]
    passage_count: int


class DocumentPresentation(Presentation, ABC):
    """For a suite whose samples are places in documents. These are shown, and not the samples."""

    # The legend of `Marks.highlighted` and `Marks.underlined`.
    highlight: str
    underline: str

    def sample_view(self) -> SampleView:
        return SampleView((), ())

    @abstractmethod
    def legend(self) -> dict[Heat, str]: ...

    @abstractmethod
    def ranked_documents(self) -> list[DocumentKey]: ...

    @abstractmethod
    def documents(self, keys: Collection[DocumentKey]) -> Iterator[DocumentView]:
        """Those of `keys` that the run has, in any order."""
