"""Bytes to text, in one pass, whatever the encoding."""

import codecs
import logging
import re
from collections.abc import Iterator
from functools import lru_cache
from io import IncrementalNewlineDecoder
from typing import IO

from evalray.data.notices import warn
from evalray.errors import InputError

_CHUNK_BYTES = 1 << 18
# chardet is slow, so it is shown a few kilobytes: the words beyond ASCII, and four after each.
_TELLING_WORDS = re.compile(rb"[^\s\x80-\xff]{0,30}+[\x80-\xff]\S*(?:\s+\S+){0,4}")
# It ends where no character of several bytes is cut.
_SAMPLE = re.compile(rb".{0,4096}[\x30-\xff]*", re.DOTALL)
_PACKED = "compressed. Unpack it first"
_OTHER_FORMATS = {
    b"%PDF-": "a PDF, not plain text. Name it .pdf for --data, or save its text",
    b"PK\x03\x04": "an Excel, Word or zip file. Name it .xlsx, .docx or .epub for --data, or "
    "save it as CSV or plain text, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file that is encrypted, or in the format of 1997. "
    "Save it as .xlsx or .docx, without a password",
    b"{\\rtf": "a rich-text file. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run 'git lfs pull'",
    b"\x1f\x8b": _PACKED,  # gzip
    b"\x28\xb5\x2f\xfd": _PACKED,  # zstd
    b"\xfd7zXZ": _PACKED,
    b"BZh91AY&SY": _PACKED,
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_BINARY = re.compile(rb"[\x00-\x08]")

# It would speak of replacing characters in a sample that is then thrown away.
logging.getLogger("bs4.dammit").setLevel(logging.ERROR)


def decode(
    stream: IO[bytes], name: str, encoding: str | None, *, is_html: bool = False
) -> Iterator[str]:
    """The text in chunks, without a byte-order mark and with every line ending as \\n."""
    from bs4.dammit import EncodingDetector

    data = stream.read(_CHUNK_BYTES)
    refuse_other_formats(data, name)
    encoding = encoding and _known(encoding)
    encoding = EncodingDetector.strip_byte_order_mark(data)[1] or encoding
    if encoding:
        _tell(name, encoding)
    elif 100 * len(_BINARY.findall(data)) > max(len(data), 800):
        raise InputError(
            f"{name} is not text, or is UTF-16 without a byte-order mark. Save it as UTF-8, or "
            "for --data name its encoding, as in --encoding utf-16-le."
        )
    declared = EncodingDetector.find_declared_encoding(data, is_html=True) if is_html else None
    decoder = None
    newlines = IncrementalNewlineDecoder(None, translate=True)
    line, at_start = 1, True
    while True:
        # ASCII reads the same in every candidate, so the choice waits for the first other byte.
        if not encoding and not data.isascii():
            data += stream.read(_CHUNK_BYTES // 4)
            encoding = _encoding_of(data, declared)
            _tell(name, encoding, " If that is wrong, save it as UTF-8, or pass --encoding.")
        if decoder is None and encoding:
            errors = "surrogatepass" if encoding.startswith("utf") else "strict"
            decoder = codecs.getincrementaldecoder(encoding)(errors)
        try:
            text = decoder.decode(data, final=not data) if decoder else data.decode("ascii")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].count(b"\n")
            raise InputError(
                f"{name}, line {line} is not valid {encoding}. Save the whole file as UTF-8, or "
                "for --data name its encoding, as in --encoding cp1252."
            ) from error
        text = newlines.decode(text.lstrip("\ufeff") if at_start else text, final=not data)
        line, at_start = line + text.count("\n"), False
        if text:
            yield text
        if not data:
            return
        data = stream.read(_CHUNK_BYTES)


def refuse_other_formats(start: bytes, name: str) -> None:
    for signature, problem in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise InputError(f"{name} is {problem}.")


def encodable(text: str) -> str:
    """Replace lone surrogates, which neither Arrow nor a tokenizer can take."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _known(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise InputError(
            f"--encoding {encoding!r} is unknown. Examples: utf-8, utf-16, cp1252, cp1251."
        ) from None
    name = codecs.lookup(encoding).name
    # Python's own "utf-16" insists on a byte-order mark.
    return f"{name}-le" if name in ("utf-16", "utf-32") else name


def _tell(name: str, encoding: str, advice: str = "") -> None:
    if not encoding.startswith("utf-8"):
        warn(f"{name} is not UTF-8; it is read as {encoding}.{advice}", f"files in {encoding}")


def _encoding_of(data: bytes, declared: str | None) -> str:
    # UTF-8 with a stray byte has to fail at that line. In a code page all of it would be garbled.
    sound = data.decode("utf-8", "ignore")
    damaged = len(data) - len(sound.encode())
    if len(sound) - len(sound.encode("ascii", "ignore")) >= damaged:
        return "utf-8"
    return _detected(_SAMPLE.findall(b" ".join(_TELLING_WORDS.findall(data)))[0], declared)


@lru_cache(maxsize=256)
def _detected(sample: bytes, declared: str | None) -> str:
    """Cached, since a run reads its source several times."""
    from bs4 import UnicodeDammit

    found = UnicodeDammit(
        sample,
        user_encodings=["utf-8", *filter(None, [declared])],
        # A page that declares Latin-1 means Windows' wider version of it, as browsers know.
        exclude_encodings=["iso-8859-1"],
    )
    return found.original_encoding or "utf-8"
