"""Finding a book's own text, without its licence, copyright page and table of contents."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

_GUTENBERG_START = re.compile(
    r"^(\W*START OF TH(E|IS) PROJECT GUTENBERG|\*END\*\W*THE SMALL PRINT).*", re.I | re.M
)
_GUTENBERG_END = re.compile(r"^\W*END OF (TH(E|IS) )?PROJECT GUTENBERG", re.I | re.M)
_LINE = re.compile(r"^.*\S.*$", re.M)
_PARAGRAPH_END = re.compile(r"\n[^\S\n]*\n")
_NOTICE = re.compile(
    r"all rights reserved|©|^\W*copyright\b.*\d{4}|\bISBN\b|library of congress|project gutenberg"
    r"|no part of this \w+ may|this e-?book is|licen[sc]ed under|creative commons"
    r"|^\W*(produced by|first published|printed in)\b|distributed proofread",
    re.I,
)
_CONTENTS = re.compile(
    r"\W*((table of )?contents|list of illustrations|table des matières|sommaire|inhalt"
    r"|inhaltsverzeichnis|[íi]ndice|содержание|оглавление|目\s*[录錄次])\W*",
    re.I,
)
_ENTRY = re.compile(
    r"\W*(chapter|part|book|volume|section|act|canto|letter)\s+(\d+|[ivxlc]+\b|\w+\W*$).{0,90}$"
    r"|.*(\.\s?){3}\s*\d+\s*$|\W*第.{1,6}[章回节]",
    re.I,
)
# A title page or a dedication may stand between two pieces of front matter.
_MOST_BETWEEN = 800
_LONGEST_ENTRY = 120
_MOST_LINES = 2000


def body_of(text: str) -> tuple[int, int]:
    """Where the work starts and ends. A text that is mostly such matter is taken whole."""
    if "\n" not in text:
        return 0, len(text)
    opening = _GUTENBERG_START.search(text)
    start = opening.end() if opening else 0
    closing = _GUTENBERG_END.search(text, start)
    end = closing.start() if closing else len(text)
    lines, first = list(islice(_LINE.finditer(text, start, end), _MOST_LINES)), start
    for line in _front_lines(lines):
        if line.start() - first > _MOST_BETWEEN:
            break
        # A notice goes on to the end of its paragraph.
        rest = _PARAGRAPH_END.search(text, line.end(), line.end() + _MOST_BETWEEN)
        first = max(first, rest.start() if rest and _NOTICE.search(line[0]) else line.end())
    return first if 2 * (first - start) < end - start else start, end


def _front_lines(lines: Sequence[re.Match[str]]) -> Iterator[re.Match[str]]:
    texts = [line[0].strip() for line in lines]
    entries = [False, *(bool(_ENTRY.match(text[:_LONGEST_ENTRY])) for text in texts), False]
    # What stands under a heading of contents so far, for as long as that goes on.
    listed: set[str] | None = None
    for number, text in enumerate(texts):
        following = texts[number + 1] if number + 1 < len(texts) else ""
        is_prose = len(text) > _LONGEST_ENTRY or text[-1] in ",;，。" or following[:1].islower()
        if _CONTENTS.fullmatch(text):
            listed = set()
        elif listed is not None and (is_prose or text.casefold() in listed):
            listed = None
        # A heading alone opens a chapter; two together are a table.
        is_table = entries[number + 1] and (entries[number] or entries[number + 2])
        is_notice = len(text) < _MOST_BETWEEN and _NOTICE.search(text)
        if listed is not None:
            listed.add(text.casefold())
        if listed is not None or is_table or is_notice:
            yield lines[number]
