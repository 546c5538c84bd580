"""Paging through what a blocklist or a corpus protects."""

import json

import pytest
from click.testing import CliRunner

from evalray.blocklist import build_blocklist, remove_documents
from evalray.blocklist.listing import Entry
from evalray.blocklist.protected import ProtectedText
from evalray.blocklist.stores import UnknownDocument
from evalray.cli.blocklist import blocklist
from evalray.data import Document
from tests import tiny

TEXTS = [" ".join(tiny.prose(seed, 20 * seed).split()) for seed in range(1, 8)]
DOCUMENTS = [Document(f"doc {number}", text) for number, text in enumerate(TEXTS)]
ENTRIES = [
    Entry(one.id, len(one.text.split()), " ".join(one.text.split()[:60])) for one in DOCUMENTS
]


def pages(listing_of, limit):
    entries, after = [], None
    while True:
        page = listing_of().page(limit, after)
        assert len(page.entries) == limit or not page.has_more
        entries += page.entries
        if not page.has_more:
            return entries
        after = page.entries[-1].id


def test_pages_of_any_size_join_to_all_documents(location, segment_bytes):
    segment_bytes(500)
    build_blocklist(location, DOCUMENTS, None, 6)
    kept = ProtectedText([location], tuple)

    assert len(kept.quote_indexes()[0].segments) > 2
    for limit in (1, 3, 7, 8):
        assert pages(lambda: kept.listing, limit) == ENTRIES
    # Each page may come from another replica.
    assert pages(lambda: ProtectedText([location], tuple).listing, 2) == ENTRIES

    remove_documents(location, ["doc 2"])
    listing = ProtectedText([location], tuple).listing
    assert listing.page(2, "doc 1") == (ENTRIES[3:5], True, 6)
    assert listing.page(2, "doc 6") == ([], False, 6)
    with pytest.raises(UnknownDocument, match="doc 2"):
        listing.page(2, "doc 2")


def test_a_corpus_is_read_once_for_all_pages_and_never_lends_a_wrong_excerpt():
    corpus, readings = [*DOCUMENTS[:3], Document("again", TEXTS[0]), *DOCUMENTS[3:]], []
    listing = ProtectedText([], lambda: readings.append(1) or corpus).listing
    readings.clear()

    assert pages(lambda: listing, 2) == ENTRIES
    assert len(readings) == 1

    corpus[1] = Document("doc 1", "It has been edited since.")
    assert listing.page(2).entries == [ENTRIES[0], ENTRIES[1]._replace(excerpt=None)]


def test_a_blocklist_without_text_lists_no_excerpts(format_1):
    path = next(path for path in sorted(format_1.iterdir()) if path.is_file())

    entries = ProtectedText([str(path)], tuple).listing.page(100).entries

    assert entries
    assert all(entry.words and entry.excerpt is None for entry in entries)


def test_the_command_lists_pages_and_keeps_ids_as_text(path):
    evil = Document("a\x1b[2J\nb", "The \x1b]0;title\x07 ferry")
    build_blocklist(path, [evil, *DOCUMENTS], None, 6)

    def run(*flags):
        return CliRunner().invoke(blocklist, ["list", str(path), *flags], color=True)

    first = run("--limit", "2")
    rest = json.loads(run("--after", "doc 0", "--limit", "0", "--json").stdout)

    assert "\x1b" not in first.output
    assert [line[:10] for line in first.stdout.splitlines()] == ["a\\x1b[2J b", "doc 0     "]
    assert "8 documents. For the next page, add --after 'doc 0'" in first.stderr
    assert [Entry(**entry) for entry in rest["data"]] == ENTRIES[1:]
    assert (rest["has_more"], rest["last_id"], rest["total"]) == (False, "doc 6", 8)
    assert len(run("--limit", "0").stdout.splitlines()) == 8
