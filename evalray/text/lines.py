"""Where a line break ends a sentence, as in the lists and headings that chat models write."""

import re
from collections.abc import Iterator

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|$)")
_MARKERS = re.compile(r"^(?:(?:[-*+•–>]|#{1,6}|(?:\*\*)?\d{1,3}[.)]|\(?[a-z]\))[ \t]+(?=\S))+")
# A rule, the line under a table's head, or a fence around code.
_DECORATION = re.compile(r"[-=*_|:+ ]{3,}|```\w*")
_STANDS_ALONE = re.compile(r"#{1,6} .*|\|.*|\*\*[^*]+\*\*:?")
# Prose is wrapped at this many characters or more.
_WRAPPED = 55


def blocks(text: str) -> Iterator[tuple[int, int]]:
    """The spans of paragraphs, headings and list items, without their bullets and numbers.

    A line goes on in the next if that opens in lower case, or if it is a full line of prose.
    """
    start = end = 0
    is_open = is_full = False
    for line in _LINE.finditer(text):
        whole = line[0].strip()
        content = _MARKERS.sub("", whole)
        if not content or _DECORATION.fullmatch(whole):
            is_open = False
            continue
        is_marked, is_alone = content != whole, _STANDS_ALONE.fullmatch(whole)
        line_end = line.start() + len(line[0].rstrip())
        if is_marked or is_alone or not (is_open and (is_full or content[0].islower())):
            if start < end:
                yield start, end
            start = line_end - len(content)
        # The stars of "**1. Early life**" go with its number.
        end, is_open = line_end - 2 * (is_marked and whole[:2] == whole[-2:] == "**"), not is_alone
        is_full = len(content) >= _WRAPPED and not is_marked and not content.endswith(":")
    if start < end:
        yield start, end
