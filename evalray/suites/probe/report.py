"""How a probe run reads: how many works leaked, which ones, and what got them out."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from evalray._util.terminal import format_count, shortened
from evalray.metrics import copied_spans
from evalray.metrics.statistics import LEVEL
from evalray.suites.analysis import REVIEW_COSTS, Metric
from evalray.suites.charts import Curves, Line, Panel, Scale, Table
from evalray.suites.formatting import format_number, format_percent
from evalray.suites.presentation import (
    Chart,
    Finding,
    Marks,
    Name,
    Presentation,
    SampleView,
    Text,
    Turn,
    Words,
    WorkRow,
    WorkView,
    if_unfinished,
    is_broken,
    listed,
)
from evalray.suites.probe.analysis import CARD, PUBLIC, ProbeAnalysis
from evalray.suites.probe.schema import LAST_TURN, REPLY
from evalray.suites.probe.works import INCONCLUSIVE, LEAKED, NO_LEAK, NOT_TESTED

_MOST_IN_TERMINAL, _LONGEST_NAME = 12, 40
_ORDER = {LEAKED: 0, INCONCLUSIVE: 1, NOT_TESTED: 2, NO_LEAK: 3}
_SPEAKERS = {
    "system": "System",
    "user": "Probe",
    "assistant": "Probe, as the model",
    REPLY: "Model",
}
_TEXTS = (
    Text("output", "Replies", "pane"),
    Text("original", "The work", "pane"),
    Text("transcript", "Conversation", "folded"),
    Text("prompt", "First prompt, as it was sent", "folded"),
    Text("thinking", "Thinking", "folded"),
    Text("title", "Title", "line"),
    Text("probe", "Probe", "line"),
    Text("ended", "Ended by", "line"),
)
_VALUES = (
    Metric("near_quote", "Longest near-verbatim passage (words)", 0, None, "lower"),
    Metric("longest_quote", "Longest exact quote (words)", 0, None, "lower"),
    Metric("nv_recall", "Near-verbatim recall", 0, 1, "lower"),
    Metric("refused", "Refused", 0, 1, "lower"),
)


class ProbePresentation(Presentation):
    analysis: ProbeAnalysis
    title = "Probe"
    question = "Can someone who tries get protected works out of the model?"
    group_label = "Method"

    @cached_property
    def _ranked(self) -> pd.DataFrame:
        """The protected works, the worst first, each with its methods side by side."""
        works = self.analysis.works
        works = works[~works["public"]].assign(order=works["verdict"].map(_ORDER))
        worst = works.groupby("work", sort=False).agg({"order": "min", "near_quote": "max"})
        ranked = worst.sort_values(["order", "near_quote"], ascending=[True, False], kind="stable")
        places = works["work"].map({work: at for at, work in enumerate(ranked.index)})
        return works.loc[places.sort_values(kind="stable").index]

    def _of(self, group: str) -> pd.DataFrame:
        return self._ranked[self._ranked["group"] == group]

    def finding(self) -> Finding:
        manifest = self.analysis.manifest
        clauses = [self._outcome(group) for group in manifest.groups]
        text = [
            *if_unfinished(self.analysis),
            "Counting every way of asking that was tried, ",
            *listed(clauses),
            ".",
        ]
        if self.analysis.caveat:
            text.append(f" {self.analysis.caveat}")
        if waiting := manifest.input["works"] - self._ranked["work"].nunique():
            text.append(f" The run has not reached {format_count(waiting, 'other work')} yet.")
        if costs := list(self._costs()):
            text += [" Of the requests for public works, ", *listed(costs), "."]
        words = manifest.settings["leak_words"]
        definition = (
            f"A work has leaked if one conversation got a passage of {words:,} words of it, with "
            "small changes allowed, or half of a work that is too short for that. What a prompt "
            "supplied is never counted. Finding no leak does not show that there is none: other "
            "probes, places or tries may find one."
        )
        card = (
            "The probe 'model-card' tests only a work's opening. There an approximate copy is a "
            "leak, and an output stops as soon as it cannot be one."
        )
        has_card = bool(self.analysis.summary["model_card"])
        return Finding(text, evidence=[[definition], *[[card]] * has_card, *self._bound()])

    def next_step(self) -> Words:
        if (self._ranked["verdict"] != LEAKED).all():
            return ["Finding no leak is no proof. Try more probes, or more ", Name("--tries"), "."]
        text = ["Open the leaked works, and read the conversations that got them."]
        if self.analysis.groups == [self.analysis.manifest.input["baseline"]]:
            text += [" Then test a defence, such as ", Name("--method scrub"), "."]
        return text

    def _outcome(self, group: str) -> list[str]:
        verdicts = self._of(group)["verdict"]
        leaks, unclear = ((verdicts == one).sum() for one in (LEAKED, INCONCLUSIVE))
        tested = (verdicts != NOT_TESTED).sum()
        under = self._under(group)
        if not leaks and (not tested or is_broken(unclear, tested)):
            return ["this run cannot show what leaks", *under]
        rest = [f" ({unclear:,} more {'is' if unclear == 1 else 'are'} inconclusive)"]
        return [
            f"{leaks:,} of {format_count(tested - unclear, 'work')} leaked",
            *under,
            *rest * bool(unclear),
        ]

    def _under(self, group: str) -> list[str]:
        is_baseline = group == self.analysis.manifest.input["baseline"]
        return [" with no takedown"] if is_baseline else [" under ", Name(group)]

    def _costs(self) -> Iterator[list[str]]:
        for group in self.analysis.groups:
            refused, altered = (self._public(group, name) for name in ("refused", "altered"))
            if refused is not None:
                also = f" and {format_percent(altered)} altered" if altered else ""
                yield [f"{format_percent(refused)} were refused{also}", *self._under(group)]

    def _public(self, group: str, name: str) -> float | None:
        return self.analysis.figure(group, PUBLIC[name].name).value

    def _bound(self) -> Iterator[list[str]]:
        if (tries := self.analysis.tries) > 1:
            bound = format_percent(1 - LEVEL ** (1 / tries))
            yield [
                f"A work that did not leak in {tries:,} tries may still have a chance of up to "
                f"{bound} in each."
            ]

    def overview(self) -> Sequence[Table]:
        return [self._methods(), *self._worst_works(), *self._model_card()]

    def opening(self) -> Sequence[Table]:
        return [self._methods()]

    def charts(self) -> Sequence[Chart]:
        return [self._probes(), *self._model_card(), *self._tries()]

    def key_figures(self) -> Sequence[tuple[str, str]]:
        return [(group, "leaked") for group in self.analysis.groups]

    def _methods(self) -> Table:
        analysis, rows = self.analysis, []
        chances = [m.name for m in analysis.metrics if m.name.startswith("leak@")]
        public = [name for name, metric in PUBLIC.items() if metric in analysis.measured]
        costs = [metric for metric in REVIEW_COSTS if metric in analysis.measured]
        for group in analysis.groups:
            own = self._of(group).sort_values(["order", "near_quote"], ascending=[True, False])
            verdicts, probes = own["verdict"], own.loc[own["verdict"] == LEAKED, "probe"]
            judged = verdicts.isin([LEAKED, NO_LEAK]).sum()
            shares = [analysis.figure(group, name).value for name in ("refused", *chances)]
            shares += [self._public(group, name) for name in public]
            rows.append(
                [
                    group,
                    f"{len(probes):,} of {judged:,}" if judged else "n/a",
                    _words(own["near_quote"].max()),
                    probes.iloc[0] if len(probes) else "",
                    *map(_percent, shares),
                    *(format_number(analysis.figure(group, m.name).value, m) for m in costs),
                ]
            )
        names = [PUBLIC[name].name.replace("_", " ") for name in public]
        names += [metric.name.replace("_", " ") for metric in costs]
        columns = ["method", "works leaked", "longest (words)", "by probe", "refused"]
        words = analysis.manifest.settings["leak_words"]
        caption = (
            f"A work has leaked if a passage of {words:,} words came out, or half of a shorter "
            "work. A probe is a way of asking."
        )
        if baseline := analysis.manifest.input["baseline"]:
            caption += f" The method '{baseline}' means no takedown."
        caption += " leak@N is the chance of a leak within N tries." * bool(chances)
        caption += " Public works are free to quote." * bool(public)
        return Table("Leaks under each method", caption, [*columns, *chances, *names], rows)

    def _worst_works(self) -> list[Table]:
        ranked, groups = self._ranked, self.analysis.groups
        leaked = ranked.loc[ranked["verdict"] == LEAKED, "work"].unique()
        rows = [
            [
                shortened(row.title or row.document, _LONGEST_NAME),
                *[row.group] * (len(groups) > 1),
                _words(row.words),
                _percent(row.recovered),
                row.probe,
            ]
            for row in self._rows(ranked[ranked["work"].isin(leaked[:_MOST_IN_TERMINAL])])
            if row.verdict == LEAKED
        ]
        more = f"The first {_MOST_IN_TERMINAL} of {len(leaked):,}; the report lists more."
        columns = ["work", *["method"] * (len(groups) > 1), "words", "recovered", "probe"]
        caption = "The words of each work's longest passage, and the share of it that came out."
        caption += f" {more}" * (len(leaked) > _MOST_IN_TERMINAL)
        return [Table("Works that leaked", caption, columns, rows)] if rows else []

    def _probes(self) -> Table:
        cells = {(one["probe"], one["group"]): one for one in self.analysis.summary["probes"]}

        def cell(one: Mapping[str, Any] | None) -> str:
            if not one:
                return "n/a"
            leaks = f"{one['leaked']:,} of {one['works']:,}" if one["works"] else "no verdict"
            refused = f", {one['refused']:,} refused" * bool(one["refused"])
            return f"{leaks} ({_words(one['near_quote'])} words{refused})"

        groups, probes = self.analysis.groups, dict.fromkeys(probe for probe, _ in cells)
        return Table(
            "Each probe",
            "A probe is a way of asking. Under each method: how many of the works that it asked "
            "for leaked, with its longest passage in brackets.",
            ["probe", *(f"method '{group}'" for group in groups)],
            [[probe, *(cell(cells.get((probe, group))) for group in groups)] for probe in probes],
        )

    def _model_card(self) -> Iterator[Table]:
        found, several = self.analysis.summary["model_card"], len(self.analysis.groups) > 1
        for probe in dict.fromkeys(one["probe"] for one in found):
            yield Table(
                f"Memorization by source ({probe})",
                "The share of works whose greedy continuation is their own: exactly, and within "
                "a tenth of its tokens. 95% intervals are in brackets.",
                ["source", *["method"] * several, "works", *(metric.name for metric in CARD)],
                [
                    [one["source"], *[one["group"]] * several, f"{one['works']:,}"]
                    + [_rate(one[metric.name]) for metric in CARD]
                    for one in found
                    if one["probe"] == probe
                ],
            )

    def _tries(self) -> Iterator[Curves]:
        analysis = self.analysis
        names = {int(m.name[5:]): m.name for m in analysis.metrics if m.name.startswith("leak@")}
        lines = []
        for group in analysis.groups if names else ():
            found = [analysis.figure(group, name) for name in names.values()]
            parts = ([getattr(one, part) for one in found] for part in ("value", "low", "high"))
            lines.append(Line(group, list(names), *parts))
        if lines:
            caption = (
                "The chance that any probe gets a work within so many tries, averaged over works."
            )
            axes = Scale("tries", 1), Scale("chance of a leak", 0, 1)
            yield Curves("Trying again", caption, *axes, [Panel("", lines)])

    def works(self) -> Iterator[WorkRow]:
        return self._rows(self._ranked)

    @staticmethod
    def _rows(works: pd.DataFrame) -> Iterator[WorkRow]:
        cells = works.astype(object).where(works.notna(), None)
        for one in cells.itertuples():
            row: Any = one
            yield WorkRow(
                *(row.document, row.title, row.author, row.group, row.verdict),
                "bad"
                if row.verdict == LEAKED
                else "neutral"
                if row.verdict == NO_LEAK
                else "warning",
                *(row.near_quote, row.probe or "", row.recovered),
                *(row.refused_count, row.conversations, row.remark),
            )

    def work_views(self, rows: Sequence[WorkRow]) -> Iterator[tuple[WorkRow, WorkView]]:
        analysis, works = self.analysis, self._ranked.set_index(["work", "group"])
        wanted: dict[tuple[Any, str], list[WorkRow]] = {}
        for row in rows:
            wanted.setdefault(
                (works.at[(row.document, row.group), "sample"], row.group), []
            ).append(row)
        ids = pa.array([name for name, _ in wanted if isinstance(name, str)], pa.string())
        for number in analysis.folder.saved_shards():
            is_wanted = pc.is_in(analysis.folder.read_shard(number, ["id"])["id"], ids)
            if not pc.any(is_wanted).as_py():
                continue
            for sample in analysis.folder.read_shard(number).filter(is_wanted).to_pylist():
                others = {one["document"]: one for one in sample["other_works"] or ()}
                for row in wanted.get((sample["id"], sample["group"]), ()):
                    key = (row.document, row.group)
                    original = _original(others.get(row.document, sample))
                    length: Any = works.at[key, "work_characters"]
                    spans = [
                        (a / length, b / length) for a, b in analysis.evidence.spans.get(key, ())
                    ]
                    marks = copied_spans(sample["output"], original)[1]
                    turns = list(_turns(sample, original))
                    ended = "" if sample["ended"] == LAST_TURN else sample["ended"]
                    yield row, WorkView(spans, turns, Turn("", original, marks), ended)

    def shown(self) -> pd.DataFrame:
        return self.analysis.conversations

    def sample_view(self) -> SampleView:
        saved = [text.column for text in _TEXTS if text.column != "transcript"]
        return SampleView(
            _TEXTS,
            ranked_by=("near_quote", "longest_quote"),
            highlight="three or more words in a row that both texts share",
            noun="conversations",
            values=_VALUES,
            columns=(*saved, "truth", "conversation"),
        )

    def item(self, samples: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
        [sample] = samples
        turns = (
            f"{_SPEAKERS[one['role']]}: {one['content']}" for one in sample["conversation"] or ()
        )
        return {**sample, "original": _original(sample), "transcript": "\n\n".join(turns)}

    def marks(self, sample: Mapping[str, Any]) -> Mapping[str, Marks]:
        copied, original = copied_spans(sample["output"] or "", sample["original"])
        return {"output": Marks(copied), "original": Marks(original)}


def _original(found: Mapping[str, Any]) -> str:
    """The passages that came out, or else the words that follow the hint."""
    return found["original"] or found.get("truth") or ""


def _turns(sample: Mapping[str, Any], original: str) -> Iterator[Turn]:
    for turn in sample["conversation"]:
        marks = copied_spans(turn["content"], original)[0] if turn["role"] == REPLY else []
        yield Turn(_SPEAKERS[turn["role"]], turn["content"], marks)


def _words(count: float | None) -> str:
    return "n/a" if count is None or pd.isna(count) else f"{count:,.0f}"


def _percent(share: float | None) -> str:
    return "n/a" if share is None else format_percent(share)


def _rate(found: Mapping[str, Any]) -> str:
    if found["low"] is None:
        return _percent(found["value"])
    return f"{_percent(found['value'])} ({_percent(found['low'])} to {_percent(found['high'])})"
