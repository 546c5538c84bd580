"""What the blocklist commands print."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from evalray.cli.as_json import print_json
from evalray.terminal import printable
from evalray.wording import format_count

if TYPE_CHECKING:
    from evalray.blocklist import Blocklist


_OF_THE_FILTER = {"unit", "n", "count", "capacity", "current_error_rate", "tokenizer_fingerprint"}


def show_finding(finding: dict[str, Any], named: bool) -> None:
    if named:
        say(f"Text {finding['id']}")
    indent = "  " if named else ""
    origin = "" if finding["document"] is None else f", from document {finding['document']}"
    say(f"{indent}Longest quote: {format_count(finding['longest_quote'], 'word')}{origin}")
    near = format_count(finding["near_quote"], "word")
    origin = "" if finding["document"] is None else f", from document {finding['near_document']}"
    say(f"{indent}Near-verbatim quote: {near}{origin}")
    if finding["ngrams"] is not None:
        say(f"{indent}Blocked n-grams: {finding['blocked_ngrams']:,} of {finding['ngrams']:,}")
    for quote in finding["quotes"]:
        excerpt = " ".join(quote["text"].split())
        if len(excerpt) > 200:
            excerpt = f"{excerpt[:140]} [...] {excerpt[-50:]}"
        place = f"{quote['start']}-{quote['end']}"
        size = format_count(quote["words"], "word")
        say(f"{indent}  {place}, {size}, document {quote['document']}: {excerpt}")


def show(protected: Blocklist, as_json: bool) -> None:
    from evalray.blocklist.findings import summarise

    facts = summarise(protected)
    if facts.get("too_short"):
        short = format_count(facts["too_short"], "document")
        unit = "tokens" if facts["tokenizer"] else "words"
        warn(f"Not blocked, being shorter than n={facts['n']} {unit}: {short}.")
    warning = " ".join(filter(None, [protected.filter.warning, protected.index.warning])) or None
    warn(warning)
    if as_json:
        print_json(facts | {"warning": warning})
        return
    if not facts["tokenizer"]:
        facts = {name: facts[name] for name in facts if name not in _OF_THE_FILTER}
        facts["tokenizer"] = "none: a model that needs token n-grams derives them from the text"
    labels = {"count": "n-grams", "added": "documents added", "repeated": "already there"}
    for name, value in facts.items():
        style = {int: ",", float: ".2g"}.get(type(value), "")
        say(f"{labels.get(name, name.replace('_', ' ')):<23}{value:{style}}")


def warn(message: str | None) -> None:
    if message:
        say(f"Warning: {message}", err=True)


def say(line: str, err: bool = False) -> None:
    click.echo(printable(line.replace("\n", " ")), err=err)
