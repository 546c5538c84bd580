"""Which text one run finds memorized and another does not: what unlearning removed."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from evalray.suites.analysis import TextChange, TextSpan
from evalray.suites.memorization.scans import Scan
from evalray.suites.memorization.spans import Spans
from evalray.text.letters import words_in

_VERDICT = "is_memorized_whole_words"
_SHOWN = 3
_EXCERPT = 160
_HEADINGS = {
    "removed": "Memorized in A and no longer in B",
    "kept": "Memorized in both",
    "added": "Memorized only in B",
    "unknown": "Memorized in one, and without a verdict in the other",
}


@dataclass
class _Tally:
    chars: int = 0
    passages: int = 0
    longest: list[TextSpan] = field(default_factory=list)

    def add(self, spans: Spans, scan: Scan) -> None:
        self.chars += spans.chars
        self.passages += len(spans)
        own = (
            TextSpan(
                scan.about["document"], start, end, scan.text[start : min(end, start + _EXCERPT)]
            )
            for start, end in spans
        )
        self.longest = heapq.nlargest(_SHOWN, [*self.longest, *own], lambda e: e.end - e.start)


def text_changes(before: Iterable[Scan], after: Iterable[Scan], estimate: bool) -> list[TextChange]:
    """By the more lenient verdict, so that text counts as removed only if neither finds it."""
    earlier = {scan.about["document"]: (scan.spans(_VERDICT), scan.lost) for scan in before}
    tallies = {kind: _Tally() for kind in _HEADINGS}
    for scan in after:
        (a, lost_in_a), b = earlier[scan.about["document"]], scan.spans(_VERDICT)
        tallies["removed"].add(a - b - scan.lost, scan)
        tallies["kept"].add(a & b, scan)
        tallies["added"].add(b - a - lost_in_a, scan)
        tallies["unknown"].add(((a - b) & scan.lost) | ((b - a) & lost_in_a), scan)
    mark = " (estimate)" if estimate else ""
    return [
        TextChange(kind, _HEADINGS[kind] + mark, tally.chars, tally.passages, tally.longest)
        for kind, tally in tallies.items()
        if tally.chars or kind != "unknown"
    ]


def extractable_words(
    before: Iterable[Scan], after: Iterable[Scan]
) -> Iterator[tuple[str, int, int]]:
    """For each later passage, and its whole document: the id, and each run's words in it.

    Only suffixes count, since the model is given the prefixes.
    """
    earlier = {scan.about["document"]: scan.spans(_VERDICT, "suffix_char") for scan in before}
    for scan in after:
        name, passages = scan.about["document"], scan.spans(_VERDICT)
        a, b = (
            _words_by_passage(scan.text, suffixes, passages)
            for suffixes in (earlier[name], scan.spans(_VERDICT, "suffix_char"))
        )
        yield from ((name, *counts) for counts in zip(a, b, strict=True))
        yield name, sum(words_in(scan.text[start:end]) for start, end in earlier[name]), sum(b)


def _words_by_passage(text: str, suffixes: Spans, passages: Spans) -> list[int]:
    counts = [0] * len(passages)
    for start, end in suffixes & passages:
        counts[int(passages.ends.searchsorted(end))] += words_in(text[start:end])
    return counts
