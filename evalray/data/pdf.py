"""The text of a PDF, which runs on from page to page without running heads and page numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any, BinaryIO

from evalray._util.terminal import first_few, format_count
from evalray.data import source
from evalray.data.notices import warn
from evalray.data.unpacking import size_of
from evalray.errors import InputError

_OCR = "Run OCR on it first, as with ocrmypdf."
# PDFium writes this for a hyphen and the end of its line.
_HYPHEN = "\x02"
_LINE = re.compile(rf"[^\s{_HYPHEN}][^\r\n{_HYPHEN}]*{_HYPHEN}?")
_NUMBER = re.compile(r"\d{1,5}|^[ivxlc]{1,8}\b|\b[ivxlc]{1,8}$")
_ROMAN = {"i": 1, "v": 5, "x": 10, "l": 50, "c": 100}
_MARGIN_LINES = 3
# A gap this many times the usual one sets a line apart from the body.
_APART = 1.4
# Left and right pages have heads of their own, and a chapter's first page has none.
_NEARBY_PAGES = 4
_MOST_SCANNED = 0.8
# Characters that a scanner may print on a page, such as its own name.
_STAMP = 30
_MOST_NAMED = 20


@dataclass(frozen=True, eq=False)
class _Line:
    text: str
    height: float


_Page = list[_Line]


def pdf_text(stream: BinaryIO, name: str) -> Iterator[str]:
    pages, pictured = _read_pages(stream, name)
    running = {line for is_top in (True, False) for line in _running_lines(pages, is_top)}
    if not pictured and len(running) == sum(map(len, pages)):
        running.clear()  # There is no body for them to stand beside.
    texts = ["".join(f"{one.text}\n" for one in page if one not in running) for page in pages]
    scanned = [number + 1 for number in pictured if len(texts[number]) < _STAMP]
    blank = [number + 1 for number, text in enumerate(texts) if not text and number not in pictured]
    if not any(texts) or len(scanned) > _MOST_SCANNED * (len(texts) - len(blank)):
        raise InputError(
            f"{name} has no text on {len(scanned) + len(blank):,} of its "
            f"{format_count(len(texts), 'page')}, like a scan. {_OCR}"
        )
    _refuse_glyph_codes("".join(texts), name)
    if scanned:
        warn(
            f"{name} has a picture and no text on {_listed(scanned)}. "
            "If those are scans, their text is not read.",
            "PDFs with pages that may be scans",
        )
    if blank:
        warn(
            f"{name} has no text on {_listed(blank)}. If they should have some, it is damaged.",
            "PDFs with blank pages",
        )
    if running:
        warn(
            f"{name}: left out as running heads or page numbers: "
            f"{format_count(len(running), 'line')}.",
            "PDFs with running heads or page numbers",
        )
    yield from texts


def _listed(pages: Sequence[int]) -> str:
    return f"{format_count(len(pages), 'page')}: {first_few(pages, _MOST_NAMED)}"


def _read_pages(stream: BinaryIO, name: str) -> tuple[list[_Page], list[int]]:
    """Also which pages have a picture."""
    import pypdfium2 as pdfium

    room = source.most_unpacked(size_of(stream))
    try:
        document = pdfium.PdfDocument(stream)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise InputError(f"{name} is encrypted. Save a copy without a password.") from None
        raise
    pages, pictured = [], []
    with closing(document):
        for number, page in enumerate(document):
            with closing(page), closing(page.get_textpage()) as text:
                if (room := room - text.count_chars()) < 0:
                    raise source.unpacks_too_far(name, "save it as plain text")
                pages.append(_lines(text))
                if any(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])):
                    pictured.append(number)
    return pages, pictured


def _lines(page: Any) -> _Page:
    from pypdfium2.raw import FPDFText_GetUnicode

    # One by one, since the whole text of a page does not keep the places of its characters.
    codes = (FPDFText_GetUnicode(page.raw, at) for at in range(page.count_chars()))
    text = "".join(chr(code) if 0 < code < 0x110000 else "\ufffd" for code in codes)
    return [
        _Line(line[0].rstrip().replace(_HYPHEN, "-"), page.get_charbox(line.start(), loose=True)[1])
        for line in _LINE.finditer(text)
    ]


def _running_lines(pages: Sequence[_Page], is_top: bool) -> Iterator[_Line]:
    """Those at one edge that come again on nearby pages, the same or counting with the pages."""
    ordered = [sorted(page, key=lambda line: line.height, reverse=is_top) for page in pages]
    gaps = [[abs(a.height - b.height) for a, b in pairwise(page)] for page in ordered]
    usual = median([gap for own in gaps for gap in own if gap > 1] or [0])
    edges = [
        {line: _marks(line.text, number, line is page[0]) for line in page[:_MARGIN_LINES]}
        for number, page in enumerate(ordered)
    ]
    marks = [set().union(*edge.values()) for edge in edges]
    everywhere = Counter(mark for own in marks for mark in own)
    for number, edge in enumerate(edges):
        before = marks[max(number - _NEARBY_PAGES, 0) : number]
        nearby = set().union(*before, *marks[number + 1 : number + 1 + _NEARBY_PAGES])
        outer = [*gaps[number], float("inf")][:_MARGIN_LINES]
        apart = max((at for at, gap in enumerate(outer, 1) if gap > _APART * usual), default=0)
        # From the edge inwards, so that a refrain behind a line of the body stays.
        found = []
        for at, (line, own) in enumerate(edge.items()):
            # A line that is not set apart from the body needs more than one echo.
            is_common = any(3 * everywhere[mark] > max(len(pages), 6) for mark in own)
            if not (is_common or (at < apart and own & nearby)):
                break
            found.append(line)
        # Where the body repeats as well, the pages are merely alike.
        yield from found[:apart] if len(found) == _MARGIN_LINES else found


def _marks(text: str, page: int, is_outermost: bool) -> set[tuple[str, int]]:
    """Two lines share a mark if they are the same, or if their numbers follow the pages'."""
    marks = {(text, 0)}
    for found in _NUMBER.finditer(text):
        ahead = _value(found[0]) - page
        marks.add((f"{text[: found.start()]}\n{text[found.end() :]}", ahead))
        # Beside its number, each page may have a head of its own.
        if is_outermost and (found.start() == 0 or found.end() == len(text)):
            marks.add(("\n", ahead))
    return marks


def _value(number: str) -> int:
    if number.isdecimal():
        return int(number)
    values = [_ROMAN[letter] for letter in number]
    return sum(-one if one < following else one for one, following in pairwise([*values, 0]))


def _refuse_glyph_codes(text: str, name: str) -> None:
    """A font need not say which letters its shapes are."""
    counts = Counter(text)
    unreadable = sum(
        count
        for letter, count in counts.items()
        if letter == "\ufffd" or (unicodedata.category(letter) in ("Cc", "Co") and letter != "\n")
    )
    if 4 * unreadable > len(text):
        raise InputError(f"{name} has fonts that do not say which letters they show. {_OCR}")
