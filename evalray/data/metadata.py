"""The title and author that a document states for itself."""

import re
import warnings
import zipfile
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import PurePosixPath
from typing import BinaryIO
from xml.etree import ElementTree

from evalray.data.front_matter import gutenberg_header

# The values stated for "title" and for "author", the best first.
Metadata = dict[str, list[str]]

# A long value goes on in indented lines.
_HEADER_LINE = re.compile(r"^ *(Title|Author)s?: *(\S.*(?:\n[ \t]{2,}(?![\w ]+: )\S.*)*)", re.M)
_HEAD_END = re.compile(r"</head\s*>|<body\b", re.I)
_LONGEST_HEAD = 1 << 20
_LONGEST_VALUE = 500
_OPF_ROLE = "{http://www.idpf.org/2007/opf}role"
# What programs write when nobody has filled the field in.
_ANY_JUNK = r"[\W_]*|\W*(unknown|unspecified|undefined|none|null|n/a|default)\W*"
_JUNK = {
    "title": re.compile(
        rf"{_ANY_JUNK}|\W*(untitled|no title|unknown title|title|new page|sans titre|unbenannt"
        r"|sin título|без названия|无标题|(microsoft )?(word |new |untitled )?document|index"
        r"|(powerpoint )?presentation)([ _-]?\d{1,3})?\W*"
        r"|(book|doc|layout)\d+|microsoft (office )?\w+ - .*|(https?://|[a-z]:\\).*"
        r"|.*\.(docx?|rtf|odt|txt|pdf|indd|qx[dp]|tex|dvi|e?ps|x?html?|epub|md|pages|tmp)",
        re.I,
    ),
    "author": re.compile(
        rf"{_ANY_JUNK}|\W*(unknown author|un-named|author|admin(istrator)?|owner|root|calibre"
        r"|((microsoft|windows|office|valued) )*(user|customer)\d*|python-docx|apache poi|docx4j"
        r"|phpword|pandoc|(?-i:anonymous))\W*",
        re.I,
    ),
}


def own_metadata(text: str, stated: Metadata, name: str) -> dict[str, str]:
    """Project Gutenberg's header comes first, since a file's properties may name its typist."""
    header = {key.lower(): value for key, value in _HEADER_LINE.findall(gutenberg_header(text))}
    found = {}
    for key, junk in _JUNK.items():
        values = (" ".join(value.split()) for value in stated.get(key, ()))
        sound = (one for one in values if len(one) <= _LONGEST_VALUE and not junk.fullmatch(one))
        if value := header.get(key) or next((one for one in sound if not _is_stem(one, name)), ""):
            found[key] = value
    return found


def _is_stem(value: str, name: str) -> bool:
    """Converters copy in the file's name. "Emma" in Emma.pdf is a title; "emma_v2" is not."""
    return value == PurePosixPath(name).stem and bool(
        re.search(r"_|^[a-z\d-]*[a-z][a-z\d-]*$", value)
    )


def book_metadata(stream: BinaryIO, suffix: str) -> Metadata:
    """Of a PDF, EPUB or Word file whose text has been read. Broken properties state nothing."""
    if suffix == ".pdf":
        import pypdfium2 as pdfium

        with suppress(UnicodeError), closing(pdfium.PdfDocument(stream)) as document:
            return {key: [document.get_metadata_value(key.title())] for key in _JUNK}
        return {}
    broken = (LookupError, ValueError, ElementTree.ParseError, zipfile.BadZipFile)
    with suppress(*broken), zipfile.ZipFile(stream) as book:
        member = "docProps/core.xml"
        if suffix == ".epub":
            container = ElementTree.fromstring(book.read("META-INF/container.xml"))
            member = container.findall(".//{*}rootfile")[0].attrib["full-path"]
        return _dublin_core(ElementTree.fromstring(book.read(member)))
    return {}


def _dublin_core(root: ElementTree.Element) -> Metadata:
    # Translators and illustrators are creators too.
    roles = {
        one.get("refines", "").removeprefix("#"): (one.text or "").strip()
        for one in root.iterfind(".//{*}meta[@property='role']")
    }
    authors = [
        (one.text or "").strip()
        for one in root.iterfind(".//{*}creator")
        if one.get(_OPF_ROLE, roles.get(one.get("id", "#"), "aut")) == "aut"
    ]
    titles = [one.text or "" for one in root.iterfind(".//{*}title")]
    return {"title": titles, "author": [_together(authors)]}


def html_metadata(html: str) -> Metadata:
    from bs4 import BeautifulSoup, ParserRejectedMarkup

    end = _HEAD_END.search(html, 0, _LONGEST_HEAD)
    try:
        with warnings.catch_warnings(action="ignore"):
            head = BeautifulSoup(html[: end.start() if end else _LONGEST_HEAD], "html.parser")
    except ParserRejectedMarkup:
        return {}

    def meta(name: str) -> list[str]:
        tags = head.select(f"meta[name='{name}' i], meta[property='{name}' i]")
        return [str(tag.get("content", "")) for tag in tags]

    # <title> comes last, since it often has the site's name too.
    titles = [*meta("citation_title"), *meta("dc.title"), *meta("og:title")]
    titles += [tag.get_text() for tag in head.select("title:not(svg title)", limit=1)]
    authors = [_together(meta(name)) for name in ("citation_author", "dc.creator", "author")]
    return {"title": titles, "author": authors}


def _together(authors: Iterable[str]) -> str:
    names = list(dict.fromkeys(filter(None, authors)))
    return ("; " if any("," in name for name in names) else ", ").join(names)
