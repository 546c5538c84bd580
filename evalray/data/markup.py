"""The text of HTML, and of the formats that hold it or turn into it: EPUB and Word's."""

import posixpath
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import BinaryIO
from urllib.parse import unquote
from xml.etree import ElementTree

from evalray.data.decoding import decode
from evalray.data.notices import warn
from evalray.errors import InputError

# Menus, readings above Japanese words, marks of notes and the numbers of a printed edition's pages
# are no part of the text, and would break a sentence.
_NOT_TEXT = (
    "script, style, title, template, nav, rt, rp, .pagenum, .fnanchor, [role=doc-noteref], "
    r"[epub\:type~=noteref], a[id^=footnote-ref-], a[id^=endnote-ref-], "
    "a[href^='#footnote-ref-'], a[href^='#endnote-ref-']"
)
_PAGE_BREAKS = r"[role=doc-pagebreak], [epub\:type~=pagebreak]"
_PARAGRAPHS = "p h1 h2 h3 h4 h5 h6 pre blockquote table ul ol dl hr"
_LINES = (
    "div li dt dd tr caption figcaption address section article aside header footer main center "
    "details summary figure fieldset legend form option"
)
# How many line breaks stand on each side of an element.
_BREAKS = dict.fromkeys(_LINES.split(), 1) | dict.fromkeys(_PARAGRAPHS.split(), 2)
_SPACES = re.compile(r"[ \t\n\r\f]+")
_IGNORED_BY_MAMMOTH = "An unrecognised element was ignored"


def html_text(html: str, name: str) -> str:
    """With the lines and paragraphs that a browser would show."""
    from bs4 import BeautifulSoup, ParserRejectedMarkup, Tag
    from bs4.element import CData, NavigableString

    # It warns of XHTML, whose <title/> this parser alone reads rightly.
    try:
        with warnings.catch_warnings(action="ignore"):
            soup = BeautifulSoup(html, "html.parser")
    except ParserRejectedMarkup:
        raise InputError(f"{name} has broken HTML. Save it again from a browser.") from None
    # A page break that is not closed holds the text after it.
    numbers = [tag for tag in soup.select(_PAGE_BREAKS) if len(tag.get_text().split()) < 3]
    left_out = set(map(id, (*soup.select(_NOT_TEXT), *numbers)))
    parts: list[str] = []
    breaks, has_space = 0, False
    # Not by recursion, since unclosed tags nest without end. A number is an element's end.
    stack: list[tuple[object, bool]] = [(soup, False)]
    while stack:
        node, is_verbatim = stack.pop()
        if isinstance(node, int):
            breaks = max(breaks, node)
        elif isinstance(node, Tag) and id(node) not in left_out:
            own = _BREAKS.get(node.name, 0)
            breaks = max(breaks, own) + (node.name == "br")
            has_space |= node.name in ("td", "th")
            is_verbatim |= node.name == "pre"
            stack += [(child, is_verbatim) for child in (own, *reversed(node.contents))]
        elif type(node) in (NavigableString, CData):  # other subclasses are comments and the like
            text = str(node) if is_verbatim else _SPACES.sub(" ", str(node))
            if words := text if is_verbatim else text.strip(" "):
                has_space |= not is_verbatim and text[0] == " "
                parts += ["\n" * min(breaks, 2) or " " * has_space, words]
                breaks, has_space = 0, False
            has_space |= not is_verbatim and text.endswith(" ")
    return "".join(parts[1:])


def epub_text(stream: BinaryIO, name: str) -> Iterator[str]:
    """The chapters, in reading order."""
    with zipfile.ZipFile(stream) as book:

        def attributes(member: str, path: str) -> list[dict[str, str]]:
            return [one.attrib for one in ElementTree.fromstring(book.read(member)).iterfind(path)]

        package = attributes("META-INF/container.xml", ".//{*}rootfile")[0]["full-path"]
        items = {item["id"]: item for item in attributes(package, "{*}manifest/{*}item")}
        # Fonts are often encrypted in a book whose text is not.
        locked = set()
        if (listing := "META-INF/encryption.xml") in book.namelist():
            locked = {unquote(one["URI"]) for one in attributes(listing, ".//{*}CipherReference")}
        for entry in attributes(package, "{*}spine/{*}itemref"):
            item = items[entry["idref"]]
            path = posixpath.normpath(posixpath.join(package, "..", unquote(item["href"])))
            if path in locked:
                raise InputError(f"{name} is encrypted (DRM). Ask its publisher for a plain copy.")
            if "ml" not in item["media-type"]:  # a picture, as in a comic
                continue
            with book.open(path) as chapter:
                html = "".join(decode(chapter, f"{name}, {path}", None, is_html=True))
            if text := html_text(html, name):
                yield f"{text}\n\n"


def docx_text(stream: BinaryIO, name: str) -> Iterator[str]:
    """With tracked changes accepted, and the notes at the end."""
    import mammoth

    no_images = mammoth.images.img_element(lambda _: {})
    result = mammoth.convert_to_html(
        stream, convert_image=no_images, include_embedded_style_map=False
    )
    problems = [one.message for one in result.messages]
    if ignored := [re.split("[}:]", one)[-1] for one in problems if _IGNORED_BY_MAMMOTH in one]:
        warn(
            f"{name} has parts that are not read: {', '.join(map(str.strip, ignored))}.",
            "Word files with parts that are not read",
        )
    yield html_text(result.value, name)
