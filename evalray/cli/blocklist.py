"""`evalray blocklist`: build, change, query and describe a blocklist."""

from __future__ import annotations

import functools
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from evalray._util.terminal import first_few, format_count, printable
from evalray._util.urls import is_url, shown
from evalray.cli.options import json_option, junit_option, paths, print_json, source_options
from evalray.cli.tally import Tally
from evalray.errors import InputError
from evalray.text import HIT_WORDS

if TYPE_CHECKING:
    from evalray.blocklist import Blocklist, Tokenizing
    from evalray.data import Document, Source


Command = Callable[..., None]
_RECORDED = "Whose tokenizer to use. Default: the one that the blocklist records."
_LISTED_WORDS = 5
_LIKE_A_FILE = re.compile(r"\S*(/\S*|\.[A-Za-z]\w{1,6})", re.ASCII)
_OF_THE_FILTER = {"unit", "n", "count", "capacity", "current_error_rate", "tokenizer_fingerprint"}


def _file_arguments(metavar: str) -> Callable[[Command], Command]:
    """Adds the arguments and --blocklist, and passes them as `arguments` and `file`."""
    argument = click.argument("arguments", nargs=-1, metavar=metavar, shell_complete=paths)
    option = click.option("--blocklist", "file", help="The blocklist, in place of FILE.")
    return lambda command: argument(option(command))


@dataclass(frozen=True)
class _TokenizerChoice:
    model: str | None
    revision: str | None
    trust_remote_code: bool

    def load(self, model: str) -> Tokenizing:
        """Either the model that was named, or the one that the blocklist records."""
        from evalray.models.tokenizer import load_tokenizer

        # The name is recorded, and must mean the same from another working folder.
        if os.path.isdir(model):  # noqa: PTH112
            model = str(Path(model).resolve())
        return load_tokenizer(model, self.revision, self.trust_remote_code)


def _tokenizer_options(model_help: str = _RECORDED) -> Callable[[Command], Command]:
    """Adds the options that name a tokenizer, and passes them as `choice`."""

    def decorate(command: Command) -> Command:
        @click.option("-m", "--model", help=model_help)
        @click.option("--revision", help="The model's branch, tag or commit.")
        @click.option(
            "--trust-remote-code",
            is_flag=True,
            help="Run tokenizer code that comes with the model.",
        )
        @functools.wraps(command)
        def with_choice(
            model: str | None, revision: str | None, trust_remote_code: bool, **values: Any
        ) -> None:
            command(choice=_TokenizerChoice(model, revision, trust_remote_code), **values)

        return with_choice

    return decorate


def _split(file: str | None, arguments: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    if file:
        return file, arguments
    if not arguments:
        raise InputError("Name the blocklist file: FILE after the command, or --blocklist FILE.")
    return arguments[0], arguments[1:]


def _only_file(file: str | None, arguments: tuple[str, ...]) -> str:
    file, rest = _split(file, arguments)
    if rest:
        raise InputError(f"Name one blocklist, not {shown(file)!r} and {shown(rest[0])!r}.")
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
    source: Source | None, text: str | None, words: tuple[str, ...], *, keep_licence: bool = False
) -> Iterable[Document]:
    from evalray.data import Document
    from evalray.data.front_matter import work_in
    from evalray.data.plain_text import read_stream

    if (source is not None) + (text is not None) + bool(words) > 1:
        raise InputError("Give the text in one way only: TEXT, --text or -d.")
    if source is not None:
        return _read(replace(source, keep_licence=keep_licence))
    if words and words != ("-",):
        text = " ".join(words)
        if len(text.split()) == 1 and is_url(text):
            raise InputError("TEXT is a URL. Read it with -d, or use --text for text.")
        # Searching a file's name instead of its content would read as "nothing is quoted".
        # Unlike Path, os.path takes a text too long to be a name.
        if os.path.exists(text) or os.path.isfile(words[0]):  # noqa: PTH110, PTH113
            raise InputError(f"{words[0]!r} is a path. Read it with -d, or use --text for text.")
        if _LIKE_A_FILE.fullmatch(text):
            raise InputError(
                f"There is no file {text!r}. Read one with -d, or use --text for text."
            )
    elif text is None and (words or not sys.stdin.isatty()):
        text = read_stream(sys.stdin.buffer, "Standard input")
    if text is None or not text.strip():
        raise InputError("There is no text. Give TEXT, --text, -d DATA or standard input.")
    return [Document("text", text if keep_licence else work_in(text, "The text"))]


def _with_origin(documents: Iterable[Document], origin: str) -> Iterator[Document]:
    """Row numbers start again in every file, so those of later files carry the file's name."""
    from evalray.data import Document

    return (Document(f"{origin}:{d.id}", d.text) if d.id.isdigit() else d for d in documents)


def _show_finding(finding: dict[str, Any], named: bool = False) -> None:
    if named:
        _say(f"Text {finding['id']}")
    indent = "  " if named else ""
    origin = "" if finding["document"] is None else f", from document {finding['document']}"
    _say(f"{indent}Longest quote: {format_count(finding['longest_quote'], 'word')}{origin}")
    near = format_count(finding["near_quote"], "word")
    origin = "" if finding["document"] is None else f", from document {finding['near_document']}"
    _say(f"{indent}Near-verbatim quote: {near}{origin}")
    if finding["ngrams"] is not None:
        _say(f"{indent}Blocked n-grams: {finding['blocked_ngrams']:,} of {finding['ngrams']:,}")
    for quote in finding["quotes"]:
        excerpt = " ".join(quote["text"].split())
        if len(excerpt) > 200:
            excerpt = f"{excerpt[:140]} [...] {excerpt[-50:]}"
        place = f"{quote['start']}-{quote['end']}"
        size = format_count(quote["words"], "word")
        _say(f"{indent}  {place}, {size}, document {quote['document']}: {excerpt}")


def _show(protected: Blocklist, as_json: bool) -> None:
    from evalray.blocklist.building import summarise

    facts = summarise(protected)
    if facts.get("too_short"):
        short = format_count(facts["too_short"], "document")
        unit = "tokens" if facts["tokenizer"] else "words"
        _warn(f"Not blocked, being shorter than n={facts['n']} {unit}: {short}.")
    warning = " ".join(filter(None, [protected.filter.warning, protected.index.warning])) or None
    _warn(warning)
    if as_json:
        print_json(facts | {"warning": warning})
        return
    if not facts["tokenizer"]:
        facts = {name: facts[name] for name in facts if name not in _OF_THE_FILTER}
        facts["tokenizer"] = "none: a model that needs token n-grams derives them from the text"
    labels = {"count": "n-grams", "added": "documents added", "repeated": "already there"}
    for name, value in facts.items():
        style = {int: ",", float: ".2g"}.get(type(value), "")
        _say(f"{labels.get(name, name.replace('_', ' ')):<23}{value:{style}}")


def _warn(message: str | None) -> None:
    if message:
        _say(f"Warning: {message}", err=True)


def _say(line: str, err: bool = False) -> None:
    click.echo(printable(line.replace("\n", " ")), err=err)


@click.command()
@click.argument("arguments", nargs=-1, metavar="[FILE]", shell_complete=paths)
@click.option("-o", "--output", "--blocklist", "file", help="The file or Redis URL to write.")
@source_options
@click.option("--n", default=6, show_default=True, help="The number of tokens in an n-gram.")
@click.option(
    "--error-rate",
    default=1e-6,
    show_default=True,
    help="The share of unprotected n-grams that the Bloom filter may block by mistake.",
)
@click.option(
    "--segment-size",
    type=click.FloatRange(0.001, 1000),
    metavar="MB",
    help="The megabytes of text in one segment. Building a segment takes seven times that in "
    "memory. Default: 500.",
)
@click.option("--overwrite", is_flag=True, help="Replace the blocklist if there is one.")
@click.option(
    "--executor",
    type=click.Choice(["ray", "inline"]),
    help="Where to build. Default: inline, unless --workers or --address is given.",
)
@click.option(
    "--workers",
    type=click.IntRange(1),
    help="The number of Ray workers. Default: as many as fit on the nodes.",
)
@click.option("--address", help="The Ray cluster to join. Default: RAY_ADDRESS, or a private one.")
@_tokenizer_options("Also build the filter that memfree:unit=token needs for this model.")
@json_option()
def build(
    arguments: tuple[str, ...],
    file: str | None,
    source: Source | None,
    n: int,
    error_rate: float,
    segment_size: float | None,
    overwrite: bool,
    executor: str | None,
    workers: int | None,
    address: str | None,
    choice: _TokenizerChoice,
    as_json: bool,
) -> None:
    """Write a blocklist of the data's documents to FILE and FILE.index, or to Redis."""
    from evalray.blocklist.building import build_blocklist, check_build
    from evalray.blocklist.segment_files import Compiler, compile_segments

    file = _only_file(file, arguments)
    if source is None:
        raise InputError("Name the documents to protect with -d DATA.")
    if executor == "inline" and (workers or address):
        raise InputError("--executor inline runs in this process. Drop --workers and --address.")
    check_build(file, n, error_rate, overwrite)
    documents = _read(source)
    with ExitStack() as stack:
        compiler: Compiler = compile_segments
        if executor == "ray" or workers or address:
            from evalray.execution.blocklist import ray_compiler

            compiler = stack.enter_context(ray_compiler(address, workers))
        tokenizer = choice.load(choice.model) if choice.model else None
        built = build_blocklist(
            file,
            documents,
            tokenizer,
            n,
            error_rate,
            overwrite=overwrite,
            compiler=compiler,
            segment_bytes=round(segment_size * 1e6) if segment_size else None,
        )
    _show(built, as_json)


@click.command()
@_file_arguments("FILE [TEXT]")
@source_options
@click.option("--text", help="One document, in place of -d.")
@_tokenizer_options()
@json_option()
def add(
    arguments: tuple[str, ...],
    file: str | None,
    source: Source | None,
    text: str | None,
    choice: _TokenizerChoice,
    as_json: bool,
) -> None:
    """Protect more documents: -d DATA, one TEXT, or standard input."""
    from evalray.blocklist import add_documents
    from evalray.blocklist.cache import open_store

    file, rest = _split(file, arguments)
    manifest = open_store(file).read()
    documents = _given_documents(source, text, rest)
    if source is not None:
        documents = _with_origin(documents, Path(source.location).name)
    # The tokenizer that a blocklist carries loads in a fraction of the time.
    needed = choice.model or (None if manifest.tokenizer_file else manifest.tokenizer)
    try:
        tokenizer = choice.load(needed) if needed else None
    except InputError as error:
        if choice.model:
            raise
        raise InputError(f"{error} The blocklist records it; name its new place with -m.") from None
    _show(add_documents(file, documents, tokenizer), as_json)


@click.command()
@_file_arguments("FILE [NAME|TEXT]")
@click.option(
    "--id", "names", multiple=True, help="A document's name, as check gives it.  [repeats]"
)
@source_options
@click.option("--text", help="One document's whole text.")
@json_option()
def remove(
    arguments: tuple[str, ...],
    file: str | None,
    names: tuple[str, ...],
    source: Source | None,
    text: str | None,
    as_json: bool,
) -> None:
    """Withdraw documents and delete their text: by name, or by text as for add."""
    from evalray.blocklist import remove_documents
    from evalray.blocklist.stores import UnknownDocument

    file, rest = _split(file, arguments)
    is_bare = not names and source is None and text is None
    if is_bare and rest not in ((), ("-",)):
        try:
            removed = remove_documents(file, names=rest)
        except UnknownDocument as unknown:
            try:
                removed = remove_documents(file, texts=[" ".join(rest)])
            except UnknownDocument:
                raise unknown from None
    else:
        only_names = names and not rest and source is None and text is None
        documents = () if only_names else _given_documents(source, text, rest)
        removed = remove_documents(file, names, [document.text for document in documents])
    if as_json:
        print_json({"removed": len(removed), "names": removed})
    else:
        _say(f"Removed {format_count(len(removed), 'document')}: {first_few(removed, 20)}")


@click.command()
@click.argument("source", shell_complete=paths)
@click.argument("target", shell_complete=paths)
@click.option("--overwrite", is_flag=True, help="Replace the blocklist if there is one.")
@json_option()
def copy(source: str, target: str, overwrite: bool, as_json: bool) -> None:
    """Copy a blocklist from a file to Redis, or back, or within either."""
    from evalray.blocklist import copy_blocklist

    _show(copy_blocklist(source, target, overwrite), as_json)


@click.command()
@_file_arguments("URL")
@json_option()
def restore(arguments: tuple[str, ...], file: str | None, as_json: bool) -> None:
    """Put back what Redis has lost, from the copy of a server on this machine."""
    from evalray.blocklist.restore import restore_blocklist

    restored = restore_blocklist(_only_file(file, arguments))
    if as_json:
        print_json({"restored": restored})
    else:
        _say(f"The blocklist is whole. Put back: {format_count(restored, 'document')}.")


@click.command()
@_file_arguments("FILE [TEXT]")
@source_options
@click.option("--text", help="One text, in place of -d.")
@click.option(
    "--min-words",
    type=click.IntRange(1),
    help="List only quotes of at least this many words, and with -d only the texts whose near "
    f"quote has as many. Default: {_LISTED_WORDS} for quotes, and {HIT_WORDS} for texts.",
)
@click.option(
    "--fail-if",
    metavar="GATE",
    multiple=True,
    help="Exit with 3 if this is true, as in 'near_quote.max > 50' or 'hits > 0'.  [repeats]",
)
@junit_option()
@_tokenizer_options()
@json_option()
def check(
    arguments: tuple[str, ...],
    file: str | None,
    source: Source | None,
    text: str | None,
    min_words: int | None,
    fail_if: tuple[str, ...],
    choice: _TokenizerChoice,
    as_json: bool,
) -> None:
    """Find quotes of protected documents in -d DATA, one TEXT, or standard input."""
    from evalray.blocklist import Blocklist
    from evalray.blocklist.building import examine
    from evalray.blocklist.cache import BlocklistCache, open_store, open_version

    file, rest = _split(file, arguments)
    tally = Tally(min_words or HIT_WORDS, fail_if)
    store = open_store(file)
    version = open_version(store)
    protected = Blocklist(version.filter, version.index)
    # Every word of a suspect text is searched, and a quote's place counts from its very start.
    documents = _given_documents(source, text, rest, keep_licence=True)
    _warn(version.warning)
    tokenizer: Tokenizing | None
    if choice.model:
        tokenizer = choice.load(choice.model)
        if version.manifest.tokenizer_fingerprint:
            version.filter.require(tokenizer, version.manifest.n)
        else:
            # What is derived goes to the cache, never into the blocklist's own folder.
            version = BlocklistCache(store, verify=False).open()
            protected = Blocklist(version.filter_for(version.manifest.n, tokenizer), version.index)
    elif version.manifest.tokenizer_file:
        tokenizer = version.tokenizer
    else:
        tokenizer = _tokenizer_at_hand(protected, choice)
    _warn(protected.filter.warning)
    listed = min_words or _LISTED_WORDS
    findings = (tally.add(examine(protected, tokenizer, one, listed)) for one in documents)
    if source is None:
        show = print_json if as_json else _show_finding
        show(next(findings))
    elif as_json:
        texts = list(findings)
        print_json({**tally.figures, "texts": texts})
    else:
        for finding in findings:
            if finding["hit"]:
                _show_finding(finding, named=True)
        _say(str(tally))
    tally.enforce()


@click.command()
@_file_arguments("FILE")
@json_option()
def info(arguments: tuple[str, ...], file: str | None, as_json: bool) -> None:
    """Verify a blocklist and say what it holds."""
    from evalray.blocklist import Blocklist
    from evalray.blocklist.cache import open_store
    from evalray.blocklist.restore import verified_version

    version = verified_version(open_store(_only_file(file, arguments)))
    _warn(version.loss)
    _show(Blocklist(version.filter, version.index), as_json)


@click.command("list")
@_file_arguments("FILE")
@click.option(
    "--limit",
    type=click.IntRange(0),
    default=100,
    show_default=True,
    help="The most documents to list. 0 lists all.",
)
@click.option("--after", metavar="NAME", help="Begin after the document that has this name.")
@json_option()
def list_documents(
    arguments: tuple[str, ...], file: str | None, limit: int, after: str | None, as_json: bool
) -> None:
    """List the protected documents, oldest first, with their words and their openings."""
    from evalray.blocklist.cache import open_store, open_version
    from evalray.blocklist.listing import Listing

    version = open_version(open_store(_only_file(file, arguments)), verify=False)
    _warn(version.loss)
    listing, total = Listing.of_blocklist(version), version.index.documents
    if as_json:
        print_json(listing.page(limit or total, after).as_json(version.manifest.digest))
        return
    page = listing.page(limit, after) if limit else None
    for entry in page.entries if page else listing.entries(after):
        name, words = entry.id.replace("\t", "\\t"), format_count(entry.words, "word")
        _say(f"{name:<24} {words:>13}  {' '.join((entry.excerpt or '').split())[:60]}".rstrip())
    summary = f"The blocklist has {format_count(total, 'document')}."
    if page and page.has_more:
        summary += f" For the next page, add --after {shlex.quote(page.entries[-1].id)}"
    _say(summary, err=True)


def _tokenizer_at_hand(protected: Blocklist, choice: _TokenizerChoice) -> Tokenizing | None:
    """The recorded tokenizer if this machine has it. Finding quotes needs no download."""
    from huggingface_hub import errors, try_to_load_from_cache

    name = protected.filter.header.tokenizer
    if not name:
        return None
    try:
        if Path(name).is_dir() or isinstance(
            try_to_load_from_cache(name, "tokenizer_config.json", revision=choice.revision), str
        ):
            tokenizer = choice.load(name)
            protected.filter.require(tokenizer, protected.filter.n)
            return tokenizer
    except (InputError, OSError, errors.HFValidationError):
        pass
    _warn(f"The recorded tokenizer ({name}) is not at hand. To count blocked n-grams, pass -m.")
    return None


@click.group(commands=[build, add, remove, check, list_documents, info, copy, restore])
def blocklist() -> None:
    """Manage the protected text that MemFree blocks and longest_quote searches.

    Wherever a command takes FILE, you can give redis://HOST:PORT[/DB][?name=NAME] instead.
    """
