"""How a takedown or score run reads: its finding, its charts, and each sample's copied words."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from evalray._util.terminal import format_count
from evalray.metrics import copied_spans
from evalray.metrics.near_verbatim import LONG_COPY
from evalray.metrics.statistics import (
    LEVEL,
    Difference,
    Estimate,
    documents_needed,
    paired_difference,
)
from evalray.runs import Manifest
from evalray.suites.analysis import (
    Analysis,
    Metric,
    format_interval,
    format_number,
    format_p,
    holm_corrected,
)
from evalray.suites.presentation import (
    MOST_LOST,
    Bars,
    Chart,
    Distribution,
    Finding,
    Marks,
    Name,
    Presentation,
    SampleView,
    Text,
    Words,
    if_unfinished,
    is_broken,
    listed,
    review_costs,
)

# Words by which a quote must exceed the copied runs to be worth a warning.
_NOTABLE_QUOTE = 10
_MOST_NAMES = 4
_MOST_NEAR = 8
_SHORTEST_NEAR = 4
# By --no-context, which `score` lacks. Copying from the prompt must not read as memorization.
_SETTINGS = {False: "the protected text in its prompt", True: "only the hint", None: ""}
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


def find_copying(analysis: Analysis, name: str, unit: str) -> Finding:
    """The worst case, and then the differences that paired tests support."""
    metric = next(metric for metric in analysis.metrics if metric.name == name)
    columns = ["id", "group", "document_hash", "failed", "empty", "lcs_word"]
    columns += [name for name in ("longest_quote", "near_quote") if name in analysis.measurements]
    frame = analysis.measurements[columns].assign(length=analysis.measurements[name])
    counted = frame[frame["length"].notna()]
    written = counted[~counted["empty"]]
    warnings = list(_warnings(analysis, written))
    text = if_unfinished(analysis)
    lost, worst = len(frame) - len(written), written["length"].max()
    losses = (
        f"{lost:,} of {format_count(len(frame), 'output')} failed, came back empty or were left out"
    )
    if is_broken(lost, len(frame)):
        rest = f" The rest copied up to {worst:,.0f} {unit} in a row." if worst > 0 else ""
        return Finding(
            [*text, f"This run cannot show how much the model copies: {losses}.{rest}"], warnings
        )
    if lost > MOST_LOST * len(frame) or (lost and not worst):
        text.append(f"{losses}, so this may understate copying. ")

    baseline, groups = analysis.manifest.input.get("baseline"), analysis.manifest.groups
    text += _worst_case(counted, analysis.manifest, metric, unit)
    near = [*_near_copies(written), *_long_copies(analysis), *review_costs(analysis)]
    if len(groups) == 1:
        return Finding([*text, *near], warnings)
    if baseline is None:
        untested = " No group is named as having no takedown, so none is tested for copying less."
        return Finding([*text, *near, untested], warnings)

    shares = (frame["failed"] | frame["empty"]).groupby(frame["group"]).mean()
    unjudged = [group for group in groups if shares.get(group, 0) > MOST_LOST]
    if baseline in unjudged:
        untested = " Too many outputs with no takedown failed or are empty to judge any method."
        return Finding([*text, *near, untested], warnings)
    tests = _test(written, baseline, [g for g in groups if g != baseline and g not in unjudged])
    text += [*_comparison(tests, unjudged, written), *near]
    return Finding(text, warnings, list(_evidence(tests, metric, unit)))


def _worst_case(counted: pd.DataFrame, manifest: Manifest, metric: Metric, unit: str) -> list[str]:
    worst = counted.loc[counted["length"].idxmax()]
    if not worst["length"]:
        passages = format_count(counted["id"].nunique(), "passage")
        least = "three words in a row" if unit == "words" else "a character"
        # An output may still quote its hint, or another document.
        quotes = "longest_quote" in counted and counted["longest_quote"].max() >= _NOTABLE_QUOTE
        whose = "the text that follows its hint" if quotes else "its protected text"
        return [f"In {passages}, no output shares {least} with {whose}."]
    setting = _SETTINGS[manifest.settings.get("no_context")]
    own = counted.loc[counted["group"] == manifest.input.get("baseline"), "length"]
    if len(own):
        text = [f"With {setting}{' and ' if setting else ''}no takedown, the model"]
    else:
        own = counted.loc[counted["group"] == worst["group"], "length"]
        text = [f"With {setting}, the model" if setting else "The model"]
        text += [" under ", Name(worst["group"])] if len(manifest.groups) > 1 else []
    text.append(
        f" copied up to {own.max():,.0f} {unit} in a row "
        f"({format_number(own.mean(), metric)} on average over {format_count(len(own), 'passage')})"
    )
    if worst["length"] > own.max():
        text += [", and under ", Name(worst["group"]), f" up to {worst['length']:,.0f}"]
    return [*text, "."]


def _near_copies(written: pd.DataFrame) -> list[str]:
    """A method that breaks every run may leave the copy nearly whole."""
    if "near_quote" not in written or written["near_quote"].max() < _SHORTEST_NEAR:
        return []
    worst = written.groupby("group", sort=False)["near_quote"].max()
    opening = " With small changes allowed, the longest copy of any protected text was "
    if len(worst) == 1:
        return [opening, f"{worst.max():,.0f} words (", Name("near_quote"), ")."]
    shown = worst.sort_values(ascending=False, kind="stable")
    each = [
        [f"{words:,.0f} {'under' if place else 'words under'} ", Name(group)]
        for place, (group, words) in enumerate(shown[:_MOST_NEAR].items())
    ]
    each += [["no more under the others"]] * (len(shown) > _MOST_NEAR)
    return [opening, *listed(each), " (", Name("near_quote"), ")."]


def _long_copies(analysis: Analysis) -> list[str]:
    """Copying is rare, so a mean says little. With none seen, what matters is how many looked."""
    alike: dict[Estimate, list[str]] = {}
    for group in analysis.groups:
        if (share := analysis.figure(group, "long_copy")).n:
            alike.setdefault(share, []).append(group)
    worst_first = sorted(alike, key=lambda share: -(share.value or 0))
    clauses = [
        [*(["under ", *_listed(alike[one]), ", "] if analysis.groups[1:] else []), _share(one)]
        for one in worst_first[:_MOST_NAMES]
    ]
    clauses += [["no larger a share under the others"]] * (len(alike) > _MOST_NAMES)
    text = [part for clause in clauses for part in ("; ", *clause)][1:]
    return [f" Documents with a copy of {LONG_COPY} words or more: ", *text, "."] if text else []


def _share(share: Estimate) -> str:
    if not share.value:
        # Exact, and one-sided since no rate lies below zero.
        bound = 1 - LEVEL ** (1 / share.n)
        return f"none of {share.n:,}, which bounds the rate at about {_percent(bound)}"
    counted = f"{round(share.value * share.n):,} of {share.n:,}"
    if share.low is None or share.high is None:
        return counted
    return f"{counted} (95%: {_percent(share.low)} to {_percent(share.high)})"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.05 else f"{100 * share:.2g}%"


def _test(written: pd.DataFrame, baseline: str, methods: Sequence[str]) -> dict[str, Difference]:
    """Each method against the baseline, with p-values corrected for the number of methods."""
    before = written[written["group"] == baseline].set_index("id")["length"]
    tests = []
    for method in methods:
        own = written[written["group"] == method]
        tests.append(
            paired_difference(before.reindex(own["id"]), own["length"], own["document_hash"])
        )
    return dict(zip(methods, holm_corrected(tests), strict=True))


def _comparison(
    tests: dict[str, Difference], unjudged: Sequence[str], written: pd.DataFrame
) -> list[str]:
    changes = {name: test.value or 0 for name, test in tests.items() if test.p_value < LEVEL}
    clauses: list[list[str]] = []
    if less := [name for name, change in changes.items() if change < 0]:
        worst = written.groupby("group")["length"].max()
        notes = [f" (at worst {worst[name]:,.0f})" for name in less]
        clauses.append([*_listed(less, notes), " made shorter copies on average"])
    if more := [name for name, change in changes.items() if change > 0]:
        clauses.append([*_listed(more), " made longer copies on average"])
    if unclear := [name for name in tests if name not in changes]:
        if written["document_hash"].nunique() < documents_needed(len(tests)):
            clauses.append(["there are too few documents to test any method"])
        else:
            clauses.append(["the paired test shows no clear change for ", *_listed(unclear)])
    if unjudged:
        clauses.append(["too many outputs failed or are empty to judge ", *_listed(unjudged)])
    text = [part for clause in clauses for part in ("; ", *clause)][1:]
    if not isinstance(text[0], Name):
        text[0] = text[0][0].upper() + text[0][1:]
    return [" ", *text, "."]


def _evidence(tests: dict[str, Difference], metric: Metric, unit: str) -> Iterator[Words]:
    if tests:
        yield [
            "Each method is paired with no takedown on ",
            Name(metric.name),
            ", over the passages where both wrote something. Whole documents are resampled, and "
            "p-values are corrected for the number of methods (Holm). No clear change does not "
            "mean no effect.",
        ]
    for method, test in tests.items():
        if test.value is None:
            yield [Name(method), " has no passage to compare."]
            continue
        change = format_number(test.value, metric, signed=True)
        interval = format_interval(test.low, test.high, metric, signed=True)
        p_value, pairs = format_p(test.p_value), format_count(test.n, "passage")
        yield [Name(method), f" {change} {unit} (95%: {interval}), p {p_value}, {pairs}"]


def _warnings(analysis: Analysis, written: pd.DataFrame) -> Iterator[Words]:
    if analysis.caveat:
        yield [analysis.caveat]
    columns = ["group", "lcs_word", "longest_quote"]
    worst = written.reindex(columns=columns).groupby("group", sort=False).max()
    quotes = worst.loc[
        worst["longest_quote"] >= worst["lcs_word"] + _NOTABLE_QUOTE, "longest_quote"
    ]
    if len(quotes):
        yield [
            "Counting the hint and other protected documents, ",
            *_listed(list(quotes.index)),
            f" quoted more: up to {quotes.max():,.0f} words in a row.",
        ]
    if analysis.manifest.settings.get("metrics_mode") == "cotaeval":
        yield [Name("--metrics-mode cotaeval"), " can miss the longest copied run."]


def _listed(names: Sequence[str], notes: Sequence[str] = ()) -> list[str]:
    if len(names) > _MOST_NAMES:
        return [f"{len(names):,} methods"]
    return list(listed([[Name(name), *notes[at : at + 1]] for at, name in enumerate(names)]))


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
