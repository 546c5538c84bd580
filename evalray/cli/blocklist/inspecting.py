"""The commands that read a blocklist."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from evalray.cli.blocklist.arguments import (
    file_option,
    given_documents,
    json_option,
    named_tokenizer,
    only_file,
    recorded_model_option,
    revision_option,
    split,
    trust_option,
)
from evalray.cli.blocklist.printing import show, show_finding, warn
from evalray.cli.completion import paths
from evalray.cli.options import source_options
from evalray.errors import InputError

if TYPE_CHECKING:
    from evalray.blocklist import Blocklist, Tokenizing
    from evalray.data import Source


@click.command()
@click.argument("arguments", nargs=-1, metavar="FILE [TEXT]", shell_complete=paths)
@file_option
@source_options
@click.option("--text", help="One text, in place of -d.")
@click.option(
    "--min-words",
    type=click.IntRange(1),
    default=5,
    show_default=True,
    help="The shortest quote to list.",
)
@recorded_model_option
@revision_option
@trust_option
@json_option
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
    from evalray.blocklist.mirror import Mirror, open_store, open_version

    file, rest = split(file, arguments)
    store = open_store(file)
    version = open_version(store)
    protected = Blocklist(version.filter, version.index)
    documents = given_documents(source, text, rest)
    warn(version.warning)
    tokenizer: Tokenizing | None
    if model:
        tokenizer = named_tokenizer(model, revision, trust_remote_code)
        if version.manifest.tokenizer_fingerprint:
            version.filter.require(tokenizer, version.manifest.n)
        else:
            # What is derived goes to the cache, never into the blocklist's own folder.
            version = Mirror(store, verify=False).open()
            protected = Blocklist(version.filter_for(version.manifest.n, tokenizer), version.index)
    elif version.manifest.tokenizer_file:
        tokenizer = version.tokenizer
    else:
        tokenizer = _tokenizer_at_hand(protected, revision, trust_remote_code)
    warn(protected.filter.warning)
    findings = (examine(protected, tokenizer, document, min_words) for document in documents)
    if not as_json:
        for finding in findings:
            show_finding(finding, named=source is not None)
    elif source is None:
        click.echo(json.dumps(next(findings), indent=2))
    else:
        texts = list(findings)
        longest = max(finding["longest_quote"] for finding in texts)
        click.echo(json.dumps({"longest_quote": longest, "texts": texts}, indent=2))


@click.command()
@click.argument("arguments", nargs=-1, metavar="FILE", shell_complete=paths)
@file_option
@json_option
def info(arguments: tuple[str, ...], file: str | None, as_json: bool) -> None:
    """Verify a blocklist and say what it holds."""
    from evalray.blocklist import Blocklist
    from evalray.blocklist.mirror import open_store
    from evalray.blocklist.recovery import verified_version

    version = verified_version(open_store(only_file(file, arguments)))
    warn(version.warning)
    show(Blocklist(version.filter, version.index), as_json)


def _tokenizer_at_hand(
    protected: Blocklist, revision: str | None, trust_remote_code: bool
) -> Tokenizing | None:
    """The recorded tokenizer if this machine has it. Finding quotes needs no download."""
    from huggingface_hub import errors, try_to_load_from_cache

    name = protected.filter.header.tokenizer
    if not name:
        return None
    try:
        if Path(name).is_dir() or isinstance(
            try_to_load_from_cache(name, "tokenizer_config.json", revision=revision), str
        ):
            tokenizer = named_tokenizer(name, revision, trust_remote_code)
            protected.filter.require(tokenizer, protected.filter.n)
            return tokenizer
    except (InputError, OSError, errors.HFValidationError):
        pass
    warn(f"The recorded tokenizer ({name}) is not at hand. To count blocked n-grams, pass -m.")
    return None
