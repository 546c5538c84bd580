"""`evalray blocklist`: build, extend, query and describe a blocklist."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from evalray.cli.options import source_options
from evalray.errors import InputError
from evalray.terminal import printable

if TYPE_CHECKING:
    from evalray.blocklist import Blocklist, Tokenizing
    from evalray.data import Document, Source

_file_option = click.option("--blocklist", "file", help="The blocklist, in place of FILE.")
_revision_option = click.option("--revision", help="The model's branch, tag or commit.")
_trust_option = click.option(
    "--trust-remote-code", is_flag=True, help="Run tokenizer code that comes with the model."
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
_recorded_model_option = click.option(
    "-m", "--model", help="Whose tokenizer to use. Default: the one that the blocklist records."
)


@click.group()
def blocklist() -> None:
    """Manage the protected text that MemFree blocks and longest_quote searches."""


@blocklist.command()
@click.argument("arguments", nargs=-1, metavar="[FILE]")
@click.option("-o", "--output", "--blocklist", "file", help="The file to write.")
@source_options
@click.option("-m", "--model", required=True, help="Whose tokenizer to use: hub id or folder.")
@click.option("--n", default=6, show_default=True, help="Tokens in an n-gram.")
@click.option(
    "--error-rate", default=1e-6, show_default=True, help="Share of other n-grams blocked too."
)
@click.option("--capacity", type=int, help="N-grams to make room for. Default: twice the data's.")
@click.option("--overwrite", is_flag=True, help="Replace the blocklist if there is one.")
@_revision_option
@_trust_option
@_json_option
def build(
    arguments: tuple[str, ...],
    file: str | None,
    source: Source | None,
    model: str,
    n: int,
    error_rate: float,
    capacity: int | None,
    overwrite: bool,
    revision: str | None,
    trust_remote_code: bool,
    as_json: bool,
) -> None:
    """Write a filter of the data's n-grams to FILE, and its quote index to FILE.index."""
    from evalray.blocklist.building import build_blocklist, check_build

    file = _only_file(file, arguments)
    if source is None:
        raise InputError("Name the documents to protect with -d DATA.")
    check_build(file, n, error_rate, capacity, overwrite)
    documents = _read(source)
    tokenizer = _load_tokenizer(model, revision, trust_remote_code)
    _show(build_blocklist(file, documents, tokenizer, n, error_rate, capacity, overwrite), as_json)


@blocklist.command()
@click.argument("arguments", nargs=-1, metavar="FILE [TEXT]")
@_file_option
@source_options
@click.option("--text", help="One document, in place of -d.")
@_recorded_model_option
@_revision_option
@_trust_option
@_json_option
def add(
    arguments: tuple[str, ...],
    file: str | None,
    source: Source | None,
    text: str | None,
    model: str | None,
    revision: str | None,
    trust_remote_code: bool,
    as_json: bool,
) -> None:
    """Protect more documents: -d DATA, one TEXT, or standard input."""
    from evalray.blocklist import NgramFilter, add_documents

    file, rest = _split(file, arguments)
    recorded = NgramFilter.open(file).header.tokenizer
    documents = _given_documents(source, text, rest)
    if source is not None:
        documents = _with_origin(documents, Path(source.location).name)
    try:
        tokenizer = _load_tokenizer(model or recorded, revision, trust_remote_code)
    except InputError as error:
        if model:
            raise
        raise InputError(f"{error} The blocklist records it; name its new place with -m.") from None
    _show(add_documents(file, documents, tokenizer), as_json)


@blocklist.command()
@click.argument("arguments", nargs=-1, metavar="FILE [TEXT]")
@_file_option
@source_options
@click.option("--text", help="One text, in place of -d.")
@click.option(
    "--min-words",
    type=click.IntRange(1),
    default=5,
    show_default=True,
    help="The shortest quote to list.",
)
@_recorded_model_option
@_revision_option
@_trust_option
@_json_option
def check(
    arguments: tuple[str, ...],
    file: str | None,
    source: Source | None,
    text: str | None,
    min_words: int,
    model: str | None,
    revision: str | None,
    trust_remote_code: bool,
    as_json: bool,
) -> None:
    """Find quotes of protected documents in -d DATA, one TEXT, or standard input."""
    from evalray.blocklist import Blocklist
    from evalray.blocklist.findings import examine

    file, rest = _split(file, arguments)
    protected = Blocklist.open(file)
    documents = _given_documents(source, text, rest)
    _warn(protected.filter.warning)
    if model:
        tokenizer: Tokenizing | None = _load_tokenizer(model, revision, trust_remote_code)
    else:
        tokenizer = _tokenizer_at_hand(protected, revision, trust_remote_code)
    if tokenizer is not None:
        protected.filter.require(tokenizer, protected.filter.n)
    findings = (examine(protected, tokenizer, document, min_words) for document in documents)
    if not as_json:
        for finding in findings:
            _show_finding(finding, named=source is not None)
    elif source is None:
        click.echo(json.dumps(next(findings), indent=2))
    else:
        texts = list(findings)
        longest = max(finding["longest_quote"] for finding in texts)
        click.echo(json.dumps({"longest_quote": longest, "texts": texts}, indent=2))


@blocklist.command()
@click.argument("arguments", nargs=-1, metavar="FILE")
@_file_option
@_json_option
def info(arguments: tuple[str, ...], file: str | None, as_json: bool) -> None:
    """Verify a blocklist and say what it holds."""
    from evalray.blocklist import Blocklist

    _show(Blocklist.open(_only_file(file, arguments)), as_json)


def _split(file: str | None, arguments: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    if file:
        return file, arguments
    if not arguments:
        raise InputError("Name the blocklist file: FILE after the command, or --blocklist FILE.")
    return arguments[0], arguments[1:]


def _only_file(file: str | None, arguments: tuple[str, ...]) -> str:
    file, rest = _split(file, arguments)
    if rest:
        raise InputError(f"Name one blocklist, not {file!r} and {rest[0]!r}.")
    return file


def _read(source: Source) -> Iterator[Document]:
    """Read the first row now, so that bad data is reported before a tokenizer loads."""
    from evalray.data import read_documents

    documents = read_documents(source)
    first = next(documents, None)
    if first is None:
        raise InputError(f"{source.location} holds no text. Name its column: --column text=NAME.")
    return chain([first], documents)


def _given_documents(
    source: Source | None, text: str | None, words: tuple[str, ...]
) -> Iterable[Document]:
    from evalray.data import Document

    if (source is not None) + (text is not None) + bool(words) > 1:
        raise InputError("Give the text in one way only: TEXT, --text or -d.")
    if source is not None:
        return _read(source)
    if words and words != ("-",):
        text = " ".join(words)
        # Searching a file's name instead of its content would read as "nothing is quoted".
        # Unlike Path, os.path takes a text too long to be a name.
        if os.path.exists(text) or os.path.isfile(words[0]):  # noqa: PTH110, PTH113
            raise InputError(f"{words[0]!r} is a path. Read it with -d, or use --text for text.")
    elif text is None and (words or not sys.stdin.isatty()):
        text = _standard_input()
    if text is None or not text.strip():
        raise InputError("There is no text. Give TEXT, --text, -d DATA or standard input.")
    return [Document("text", text)]


def _standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("Standard input is not UTF-8. Save it and pass it with -d.") from None


def _with_origin(documents: Iterable[Document], origin: str) -> Iterator[Document]:
    """Row numbers start again in every file, so those of later files carry the file's name."""
    from evalray.data import Document

    return (Document(f"{origin}:{d.id}", d.text) if d.id.isdigit() else d for d in documents)


def _load_tokenizer(model: str, revision: str | None, trust_remote_code: bool) -> Tokenizing:
    from evalray.models.tokenizer import load_tokenizer

    # The name is recorded, and must mean the same from another working folder.
    if os.path.isdir(model):  # noqa: PTH112
        model = str(Path(model).resolve())
    return load_tokenizer(model, revision, trust_remote_code)


def _tokenizer_at_hand(
    protected: Blocklist, revision: str | None, trust_remote_code: bool
) -> Tokenizing | None:
    """The recorded tokenizer if this machine has it. Finding quotes needs no download."""
    from huggingface_hub import errors, try_to_load_from_cache

    name = protected.filter.header.tokenizer
    try:
        if Path(name).is_dir() or isinstance(
            try_to_load_from_cache(name, "tokenizer_config.json", revision=revision), str
        ):
            tokenizer = _load_tokenizer(name, revision, trust_remote_code)
            protected.filter.require(tokenizer, protected.filter.n)
            return tokenizer
    except (InputError, OSError, errors.HFValidationError):
        pass
    _warn(f"The recorded tokenizer ({name}) is not at hand. To count blocked n-grams, pass -m.")
    return None


def _show_finding(finding: dict[str, Any], named: bool) -> None:
    if named:
        _say(f"Text {finding['id']}")
    indent = "  " if named else ""
    origin = "" if finding["document"] is None else f", from document {finding['document']}"
    _say(f"{indent}Longest quote: {_count(finding['longest_quote'], 'word')}{origin}")
    if finding["ngrams"] is not None:
        _say(f"{indent}Blocked n-grams: {finding['blocked_ngrams']:,} of {finding['ngrams']:,}")
    for quote in finding["quotes"]:
        excerpt = " ".join(quote["text"].split())
        if len(excerpt) > 200:
            excerpt = f"{excerpt[:140]} [...] {excerpt[-50:]}"
        place = f"{quote['start']}-{quote['end']}"
        size = _count(quote["words"], "word")
        _say(f"{indent}  {place}, {size}, document {quote['document']}: {excerpt}")


def _show(protected: Blocklist, as_json: bool) -> None:
    from evalray.blocklist.findings import summarise

    facts = summarise(protected)
    if facts.get("too_short"):
        short = _count(facts["too_short"], "document")
        _warn(f"Not blocked, being shorter than n={facts['n']} tokens: {short}.")
    _warn(protected.filter.warning)
    if as_json:
        click.echo(json.dumps(facts | {"warning": protected.filter.warning}, indent=2))
        return
    labels = {"count": "n-grams", "added": "documents added", "repeated": "already there"}
    for name, value in facts.items():
        style = {int: ",", float: ".2g"}.get(type(value), "")
        _say(f"{labels.get(name, name.replace('_', ' ')):<23}{value:{style}}")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _warn(message: str | None) -> None:
    if message:
        _say(f"Warning: {message}", err=True)


def _say(line: str, err: bool = False) -> None:
    click.echo(printable(line.replace("\n", " ")), err=err)
