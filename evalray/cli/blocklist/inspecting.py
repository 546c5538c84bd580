"""The commands that read a blocklist."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from evalray.cli.as_json import json_option, print_json
from evalray.cli.blocklist.arguments import (
    given_documents,
    only_file,
    split,
)
from evalray.cli.blocklist.options import TokenizerChoice, file_arguments, tokenizer_options
from evalray.cli.blocklist.printing import show, show_finding, warn
from evalray.cli.options import source_options
from evalray.errors import InputError

if TYPE_CHECKING:
    from evalray.blocklist import Blocklist, Tokenizing
    from evalray.data import Source


@click.command()
@file_arguments("FILE [TEXT]")
@source_options
@click.option("--text", help="One text, in place of -d.")
@click.option(
    "--min-words",
    type=click.IntRange(1),
    default=5,
    show_default=True,
    help="The shortest quote to list.",
)
@tokenizer_options()
@json_option()
def check(
    arguments: tuple[str, ...],
    file: str | None,
    source: Source | None,
    text: str | None,
    min_words: int,
    choice: TokenizerChoice,
    as_json: bool,
) -> None:
    """Find quotes of protected documents in -d DATA, one TEXT, or standard input."""
    from evalray.blocklist import Blocklist
    from evalray.blocklist.findings import examine
    from evalray.blocklist.mirror import BlocklistCache, open_store, open_version

    file, rest = split(file, arguments)
    store = open_store(file)
    version = open_version(store)
    protected = Blocklist(version.filter, version.index)
    # Every word of a suspect text is searched, and a quote's place counts from its very start.
    documents = given_documents(source, text, rest, keep_licence=True)
    warn(version.warning)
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
    warn(protected.filter.warning)
    findings = (examine(protected, tokenizer, document, min_words) for document in documents)
    if not as_json:
        for finding in findings:
            show_finding(finding, named=source is not None)
    elif source is None:
        print_json(next(findings))
    else:
        texts = list(findings)
        worst = {name: max(one[name] for one in texts) for name in ("longest_quote", "near_quote")}
        print_json({**worst, "texts": texts})


@click.command()
@file_arguments("FILE")
@json_option()
def info(arguments: tuple[str, ...], file: str | None, as_json: bool) -> None:
    """Verify a blocklist and say what it holds."""
    from evalray.blocklist import Blocklist
    from evalray.blocklist.mirror import open_store
    from evalray.blocklist.recovery import verified_version

    version = verified_version(open_store(only_file(file, arguments)))
    warn(version.loss)
    show(Blocklist(version.filter, version.index), as_json)


def _tokenizer_at_hand(protected: Blocklist, choice: TokenizerChoice) -> Tokenizing | None:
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
    warn(f"The recorded tokenizer ({name}) is not at hand. To count blocked n-grams, pass -m.")
    return None
