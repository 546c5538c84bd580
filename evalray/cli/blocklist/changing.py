"""The commands that make and change a blocklist."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import click

from evalray.cli.as_json import json_option, print_json
from evalray.cli.blocklist.arguments import (
    given_documents,
    only_file,
    read,
    split,
    with_origin,
)
from evalray.cli.blocklist.options import TokenizerChoice, file_arguments, tokenizer_options
from evalray.cli.blocklist.printing import say, show
from evalray.cli.completion import paths
from evalray.cli.options import source_options
from evalray.errors import InputError
from evalray.wording import format_count

if TYPE_CHECKING:
    from evalray.data import Source


@click.command()
@click.argument("arguments", nargs=-1, metavar="[FILE]", shell_complete=paths)
@click.option("-o", "--output", "--blocklist", "file", help="The file or Redis URL to write.")
@source_options
@click.option("--n", default=6, show_default=True, help="Tokens in an n-gram.")
@click.option(
    "--error-rate", default=1e-6, show_default=True, help="Share of other n-grams blocked too."
)
@click.option(
    "--segment-size",
    type=click.FloatRange(0.001, 1000),
    metavar="MB",
    help="The text in one segment; building it takes seven times that in memory. Default: 500.",
)
@click.option("--overwrite", is_flag=True, help="Replace the blocklist if there is one.")
@click.option(
    "--executor",
    type=click.Choice(["ray", "inline"]),
    help="Default: inline, unless --workers or --address is given.",
)
@click.option(
    "--workers", type=click.IntRange(1), help="Ray actors. Default: as many as the nodes hold."
)
@click.option("--address", help="The Ray cluster to join. Default: RAY_ADDRESS, or a private one.")
@tokenizer_options("Build the filter of memfree:unit=token ahead, with this model's tokenizer.")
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
    choice: TokenizerChoice,
    as_json: bool,
) -> None:
    """Write a blocklist of the data's documents to FILE and FILE.index, or to Redis."""
    from evalray.blocklist.building import build_blocklist, check_build
    from evalray.blocklist.parts import Compiler, compile_parts

    file = only_file(file, arguments)
    if source is None:
        raise InputError("Name the documents to protect with -d DATA.")
    if executor == "inline" and (workers or address):
        raise InputError("--executor inline runs in this process. Drop --workers and --address.")
    check_build(file, n, error_rate, overwrite)
    documents = read(source)
    with ExitStack() as stack:
        compiler: Compiler = compile_parts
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
    show(built, as_json)


@click.command()
@file_arguments("FILE [TEXT]")
@source_options
@click.option("--text", help="One document, in place of -d.")
@tokenizer_options()
@json_option()
def add(
    arguments: tuple[str, ...],
    file: str | None,
    source: Source | None,
    text: str | None,
    choice: TokenizerChoice,
    as_json: bool,
) -> None:
    """Protect more documents: -d DATA, one TEXT, or standard input."""
    from evalray.blocklist import add_documents
    from evalray.blocklist.mirror import open_store

    file, rest = split(file, arguments)
    manifest = open_store(file).read()
    documents = given_documents(source, text, rest)
    if source is not None:
        documents = with_origin(documents, Path(source.location).name)
    # The tokenizer that a blocklist carries loads in a fraction of the time.
    needed = choice.model or (None if manifest.tokenizer_file else manifest.tokenizer)
    try:
        tokenizer = choice.load(needed) if needed else None
    except InputError as error:
        if choice.model:
            raise
        raise InputError(f"{error} The blocklist records it; name its new place with -m.") from None
    show(add_documents(file, documents, tokenizer), as_json)


@click.command()
@file_arguments("FILE [NAME|TEXT]")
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

    file, rest = split(file, arguments)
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
        documents = () if only_names else given_documents(source, text, rest)
        removed = remove_documents(file, names, [document.text for document in documents])
    if as_json:
        print_json({"removed": len(removed), "names": removed})
    else:
        listed = ", ".join(removed[:20]) + ", ..." * (len(removed) > 20)
        say(f"Removed {format_count(len(removed), 'document')}: {listed}")


@click.command()
@click.argument("source", shell_complete=paths)
@click.argument("target", shell_complete=paths)
@click.option("--overwrite", is_flag=True, help="Replace the blocklist if there is one.")
@json_option()
def copy(source: str, target: str, overwrite: bool, as_json: bool) -> None:
    """Copy a blocklist from a file to Redis, or back, or within either."""
    from evalray.blocklist import copy_blocklist

    show(copy_blocklist(source, target, overwrite), as_json)


@click.command()
@file_arguments("URL")
@json_option()
def restore(arguments: tuple[str, ...], file: str | None, as_json: bool) -> None:
    """Put back what Redis has lost, from the copy of a server on this machine."""
    from evalray.blocklist.recovery import restore_blocklist

    restored = restore_blocklist(only_file(file, arguments))
    if as_json:
        print_json({"restored": restored})
    else:
        say(f"The blocklist is whole. Put back: {format_count(restored, 'document')}.")
