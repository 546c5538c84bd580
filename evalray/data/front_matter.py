"""Finding a book's own text, without its licence, copyright page and table of contents."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from evalray.data.notices import warn

_GUTENBERG_START = (
    r"(?<![\"'`*])\*+ ?START OF TH(?:E|IS) PROJECT GUTENBERG(?:[^*]{0,300}\*+|.{0,300})"
    r"|\*END\* ?THE SMALL PRINT.{0,80}"
)
_GUTENBERG_END = (
    r"(?:(?<![\"'`*])\*{3} ?|^ *)END OF (?:TH(?:E|IS) )?PROJECT GUTENBERG(?:.S| E-?(?:BOOK|TEXT))"
)
_GUTENBERG_MARK = re.compile(rf"(?P<start>{_GUTENBERG_START})|{_GUTENBERG_END}", re.I | re.M)
_GUTENBERG = re.compile(r"project\s+gutenberg|gutenberg\.(?:org|net)", re.I)
_LICENCE_END = re.compile(r"hear\s+about\s+new\s+eBooks\.")
# In characters. The licence has about 19,000.
_LONGEST_LICENCE = 25_000
_LONGEST_LINE = 200
_LINE = re.compile(r"\S.*")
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
_NUMBERED = re.compile(r"([ivxlc]+|\d+)[.)]?\s", re.I)
# A title page or a dedication may stand between two pieces of front matter.
_MOST_BETWEEN = 800
_LONGEST_ENTRY = 120
_LINES_PER_ENTRY = 3
_MOST_LINES = 2000
_SHORTEST_BODY = 60


def work_in(text: str, origin: str) -> str:
    """Without Project Gutenberg's header and licence. Other works may stand before and after."""
    if "Gutenberg" not in text and "GUTENBERG" not in text:
        return text
    parts, at = [], 0
    while mark := _GUTENBERG_MARK.search(text, at):
        if mark["start"]:
            first = _GUTENBERG.search(text, max(at, mark.start() - _LONGEST_LICENCE), mark.end())
            opening = first.start() if first else mark.start()
            # No more than a title before the header is part of it.
            if (earliest := opening - _LONGEST_LINE) > at:
                parts.append(text[at : max(text.rfind("\n", earliest, opening), earliest)])
            at = mark.end()
        else:
            parts.append(text[at : mark.start()])
            at = _licence_end(text, mark)
    if not at:
        return text
    work = "\n\n".join(filter(None, map(str.strip, [*parts, text[at:]])))
    warn(
        f"{origin}: Project Gutenberg's header and licence are left out "
        f"({len(text) - len(work):,} characters).",
        "texts from Project Gutenberg",
    )
    return work


def gutenberg_header(text: str) -> str:
    """What stands before the work, if the text opens with Project Gutenberg's header."""
    start = text[:_LONGEST_LICENCE]
    mark = _GUTENBERG.search(start, 0, _MOST_BETWEEN) and _GUTENBERG_MARK.search(start)
    return start[: mark.start()] if mark and mark["start"] else ""


def _licence_end(text: str, mark: re.Match[str]) -> int:
    marks = _GUTENBERG_MARK.finditer(text, mark.end(), mark.end() + _LONGEST_LICENCE)
    most = next((one.start() for one in marks if one["start"]), mark.end() + _LONGEST_LICENCE)
    if closing := _LICENCE_END.search(text, mark.end(), most):
        return closing.end()
    last = max(found.end() for found in _GUTENBERG.finditer(text, mark.start(), most))
    most = min(most, last + _LONGEST_LINE, len(text))
    return most if (end := text.find("\n", last, most)) < 0 else end


def body_start(text: str) -> int:
    """Where the work starts."""
    if "\n" not in text:
        return 0
    lines = list(islice(_LINE.finditer(text), _MOST_LINES))
    first, between = 0, 0
    for line in _front_lines(lines) if len(lines) > 1 else ():
        if line.start() - first > _MOST_BETWEEN:
            break
        # A notice goes on to the end of its paragraph.
        rest = _PARAGRAPH_END.search(text, line.end(), line.end() + _MOST_BETWEEN)
        between += max(line.start() - first, 0)
        first = max(first, rest.start() if rest and _NOTICE.search(line[0]) else line.end())
    # Otherwise the notice is the work, or stands under it.
    return first if len(text) - first > max(between, _SHORTEST_BODY) else 0


def _front_lines(lines: Sequence[re.Match[str]]) -> Iterator[re.Match[str]]:
    texts = [line[0].strip() for line in lines]
    entries = [bool(_ENTRY.match(text[:_LONGEST_ENTRY])) for text in texts]
    # The line of a heading of contents, for as long as its table goes on.
    heading: int | None = None
    for number, text in enumerate(texts):
        if len(text) > _MOST_BETWEEN:
            return
        earlier = entries[max(number - _LINES_PER_ENTRY, 0) : number]
        if _CONTENTS.fullmatch(text):
            heading = number
        elif heading is not None:
            entries[number] |= bool(_NUMBERED.match(text))
            following = texts[number + 1] if number + 1 < len(texts) else ""
            goes_on = following[:1].islower() and not _NUMBERED.match(following)
            is_prose = len(text) > _LONGEST_ENTRY or text[-1] in ",;，。" or goes_on
            # The first entry comes again, standing alone, where the work begins.
            is_again = number > heading + 1 and text.casefold() == texts[heading + 1].casefold()
            is_again &= bool(_PARAGRAPH_END.match(lines[number].string, lines[number].end()))
            # An entry may run on into the next line, and on up to the next entry.
            is_listed = entries[number] or (any(earlier) and _has_entry_soon(texts, number))
            heading = None if is_again or (is_prose and not is_listed) else heading
        # A heading alone opens a chapter; several close together are a table.
        others = [*earlier, *entries[number + 1 : number + 1 + _LINES_PER_ENTRY]]
        if heading is not None or (entries[number] and any(others)) or _NOTICE.search(text):
            yield lines[number]


def _has_entry_soon(texts: Sequence[str], number: int) -> bool:
    return any(map(_NUMBERED.match, texts[number + 1 : number + _LINES_PER_ENTRY]))
