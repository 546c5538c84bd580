"""Bytes to text, in one pass, whatever the encoding."""

import codecs
import re
from collections.abc import Iterator
from io import IncrementalNewlineDecoder
from typing import BinaryIO

from evalray.data.notices import warn
from evalray.errors import InputError

_CHUNK_BYTES = 1 << 18
_SAMPLE_BYTES = 1 << 15
# UTF-32 first, since its mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_PACKED = "compressed. Unpack it first"
_OTHER_FORMATS = {
    b"%PDF-": "a PDF. Extract its text to a .txt file",
    b"PK\x03\x04": "an Excel, Word or zip file. Save it as CSV or plain text, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or plain text",
    b"{\\rtf": "a rich-text file. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run 'git lfs pull'",
    b"\x1f\x8b": _PACKED,  # gzip
    b"\x28\xb5\x2f\xfd": _PACKED,  # zstd
    b"\xfd7zXZ": _PACKED,
    b"BZh91AY&SY": _PACKED,
}
_WINDOWS_PAGES = [
    *("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "gb18030", "cp949", "cp950"),
]
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile(rb"[\x00-\x09\x0e-\x1f]")
_BINARY = re.compile(rb"[\x01-\x08]")
_WORD_BEYOND_ASCII = re.compile(rb"(?<![^\s,;])[^\s,;\x80-\xff]*+[\x80-\xff][^\s,;]*")
# What other alphabets look like when read as Western European: a run of accented letters, or
# a symbol inside a word.
_NOT_WESTERN = re.compile(
    r"[\xc0-\xff]{4}|[A-Za-z][£¥¨¯³¹¼½¾¿±¶×÷ƒ‡‰][a-z]|[\xa1-\xff]{6}|(?:[‚ƒ].){3}|\ufffd"
)


def decode(stream: BinaryIO, name: str, encoding: str | None) -> Iterator[str]:
    """The text in chunks, without a byte-order mark and with every line ending as \\n."""
    data = stream.read(_CHUNK_BYTES)
    refuse_other_formats(data, name)
    encoding = _initial_encoding(data, name, encoding)
    decoder = None
    newlines = IncrementalNewlineDecoder(None, translate=True)
    line, at_start = 1, True
    while True:
        # ASCII reads the same in every candidate, so the guess waits for the first other byte.
        if encoding is None and not data.isascii():
            data += stream.read(_SAMPLE_BYTES)
            encoding = _guess(data, name)
        if decoder is None and encoding is not None:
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


def _initial_encoding(start: bytes, name: str, requested: str | None) -> str | None:
    """None leaves the choice between UTF-8 and a Windows code page open."""
    if requested is not None:
        try:
            "a".encode(requested)
        except (LookupError, ValueError):
            raise InputError(
                f"--encoding {requested!r} is unknown. Examples: utf-8, utf-16, cp1252, cp1251."
            ) from None
        requested = codecs.lookup(requested).name
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    sample = start[:_SAMPLE_BYTES]
    if requested == "utf-16":
        return _unmarked_utf16(sample) or "utf-16-le"
    if encoding_found := requested or _unmarked_utf16(sample):
        return encoding_found
    if 50 * len(_BINARY.findall(sample)) > max(400, len(sample)) or 2 * sample.count(0) > len(
        sample
    ):
        raise InputError(
            f"{name} is not text. Use CSV, TSV, JSON, Parquet or plain text; if it is one of "
            "them, name its encoding with --encoding."
        )
    return None


def _unmarked_utf16(sample: bytes) -> str | None:
    """Text in any script has ASCII separators, which in UTF-16 put zeros on one side."""
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) < 2 or min(even, odd) * 2 > max(even, odd):
        return None
    # UTF-16 passes for UTF-8 only in the alphabets where every other byte is a control code.
    is_utf8 = "\ufffd" not in sample.decode("utf-8", "replace")[:-1]
    if is_utf8 and 3 * len(_CONTROL.findall(sample)) < len(sample):
        return None
    encoding = "utf-16-le" if odd > even else "utf-16-be"
    # In other encodings a stray NUL is rare beside the spaces and line ends that have none.
    wide = len(re.findall("[ -~\n]", sample.decode(encoding, "replace")))
    return encoding if 2 * wide > sample.count(b" ") + sample.count(b"\n") and wide > 3 else None


def _guess(data: bytes, name: str) -> str:
    text = data.decode("utf-8", "surrogateescape")
    if len(data) > _CHUNK_BYTES:
        text = text[:-3]  # the chunk may end inside a character
    invalid = len(re.findall("[\udc80-\udcff]", text))
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    # Damaged UTF-8 has to fail: read as a code page, all its sound characters would be garbled.
    if valid >= invalid:
        return "utf-8"
    encoding = _guess_code_page(b" ".join(_WORD_BEYOND_ASCII.findall(data))[:_SAMPLE_BYTES])
    warn(
        f"{name} is not UTF-8; reading it as {encoding}. If that is wrong, save it as UTF-8, or "
        "for --data pass --encoding."
    )
    return encoding


def _guess_code_page(words: bytes) -> str:
    # Detectors often mistake a few accents or curly quotes in English for another language, so
    # they are asked only when the Western reading makes no sense.
    oddities = len(_NOT_WESTERN.findall(words.decode("cp1252", "replace")))
    if oddities * 20 <= words.count(b" "):
        return "cp1252"
    from charset_normalizer import from_bytes

    best = from_bytes(words, cp_isolation=_WINDOWS_PAGES).best()
    return best.encoding if best else "cp1252"
