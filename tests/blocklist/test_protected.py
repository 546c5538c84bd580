import pickle
import shutil
from dataclasses import replace
from hashlib import sha256

import pytest

from evalray.blocklist import (
    Blocklist,
    QuoteIndex,
    add_documents,
    build_blocklist,
    copy_blocklist,
    remove_documents,
)
from evalray.blocklist.cache import BlocklistCache, open_store
from evalray.blocklist.protected import ProtectedText
from evalray.errors import InputError


class Doubling:
    name = fingerprint = "doubling"

    def encode_texts(self, texts):
        return [[2 * int(word) for word in text.split()] for text in texts]


def test_only_a_server_takes_a_blocklist_for_another_n_or_tokenizer(path, numbers, documents):
    build_blocklist(path, documents("1 2 3 4 5"), numbers, 3)
    for n, tokenizer, told in [(2, numbers, "not n=2"), (3, Doubling(), "tokenises differently")]:
        with pytest.raises(InputError, match=told):
            ProtectedText([path], tuple, tokenizer).ngram_filter(n)
        served = ProtectedText.of(BlocklistCache(open_store(path)).open(), tokenizer).ngram_filter(
            n
        )
        assert served.count_blocked(tokenizer.encode_texts(["1 2 3 4 5"])[0]) == 6 - n


def test_a_blocklist_without_a_tokenizer_serves_any_n_and_tokenizer(location, numbers, documents):
    build_blocklist(location, documents("1 2 3 4 5", "6 7"), None, 3)
    own, other = (ProtectedText([location], tuple, one) for one in (numbers, Doubling()))
    assert [own.ngram_filter(n).count_blocked(range(1, 8)) for n in (2, 3, 5)] == [5, 3, 1]
    assert other.ngram_filter(3).blocked_after([2, 4], 100).tolist() == [6]
    assert other.identity() == own.identity()
    with pytest.raises(InputError, match="tokenizer"):
        ProtectedText([location], tuple).ngram_filter(3)


def test_without_a_tokenizer_the_filter_does_not_pass_for_an_empty_one(path, documents):
    with pytest.raises(InputError, match="without a tokenizer"):
        build_blocklist(path, documents("1 2 3"), None, 3).filter.contains([1, 2, 3])


def test_several_blocklists_must_leave_no_doubt(tmp_path, numbers, documents):
    for name, text, n in [("a", "1 2 3 4", 2), ("b", "1 2 3 4", 3), ("c", "5 6 7 8", 3)]:
        build_blocklist(tmp_path / name, documents(text), None, n)

    def protected(names):
        return ProtectedText([tmp_path / name for name in names], tuple, numbers)

    assert protected("ab").ngram_filter(4).contains([1, 2, 3, 4])
    with pytest.raises(InputError, match="their documents differ"):
        protected("ac").ngram_filter(4)
    with pytest.raises(InputError, match="one per n"):
        protected("bc")


def test_workers_that_start_after_a_change_get_the_version_of_the_run(location, numbers, documents):
    build_blocklist(location, documents("1 2 3", "4 5 6"), numbers, 3)
    protected = ProtectedText([location], tuple, numbers)
    stage = (protected.ngram_filter(3), protected.quote_indexes()[0])
    del protected
    remove_documents(location, ["0"])
    add_documents(location, documents("7 8 9"), numbers)
    ngrams, index = pickle.loads(pickle.dumps(stage))
    assert (ngrams.contains([1, 2, 3]), ngrams.contains([7, 8, 9])) == (True, False)
    assert index.longest_quote("1 2 3").end == 5


def test_a_pin_outlasts_adds_merges_and_the_cache(location, numbers, documents, cache):
    build_blocklist(location, documents("0 0 0"), numbers, 3)
    earlier = []
    for number in range(1, 10):
        protected = ProtectedText([location], tuple, numbers)
        earlier.append((protected.pins, protected.identity(), protected.ngram_filter(3).digests))
        add_documents(location, documents(f"{number} {number} {number}"), numbers)
    del protected
    remove_documents(location, texts=["9 9 9"])
    assert len(Blocklist.open(location).index.segments) < 4
    for last, (pins, identity, digests) in enumerate(earlier):
        shutil.rmtree(cache)
        again = ProtectedText([location], tuple, numbers, pins)
        assert (again.identity(), again.ngram_filter(3).digests) == (identity, digests)
        assert [n for n in range(10) if again.ngram_filter(3).contains([n] * 3)] == [
            *range(last + 1)
        ]
    del again
    remove_documents(location, texts=["1 1 1"])
    with pytest.raises(InputError, match=r"has been removed since.*--overwrite"):
        ProtectedText([location], tuple, numbers, earlier[5][0])


def test_a_file_needs_no_cache(small, path, numbers, monkeypatch):
    monkeypatch.setenv("EVALRAY_CACHE", str(path / "not a folder"))
    assert ProtectedText([path], tuple, numbers).ngram_filter(3).contains([1, 2, 3])


def test_the_copy_of_a_deleted_file_is_deleted_too(tmp_path, numbers, documents, cache):
    for name in "12":
        build_blocklist(tmp_path / name, documents(name), numbers, 1)
        ProtectedText([tmp_path / name], tuple)
        (tmp_path / name).unlink()
    assert len([*cache.glob("mirrors/*/*.text")]) == 1


def test_format_1_opens_whole(format_1, numbers, redis_url):
    path = format_1 / "roomy"
    copy_blocklist(path, redis_url)
    for location in (path, redis_url):
        protected = ProtectedText([location], tuple, numbers)
        assert protected.ngram_filter(3).blocked_after([1, 2], 100).tolist() == [3, 4]
        assert protected.quote_indexes()[0].longest_quote("40 41 42").document == "late"
    ngrams = Blocklist.open(path).filter
    assert (ngrams.header.count, ngrams.header.capacity) == (12, 100)
    assert pickle.loads(pickle.dumps(ngrams)).contains([6, 7, 8])
    assert QuoteIndex.open(format_1 / "roomy.index").digest == Blocklist.open(path).index.digest
    overfull = ProtectedText([format_1 / "overfull"], tuple, numbers)
    assert overfull.ngram_filter(3).count_blocked(range(12)) == 10
    assert "past its capacity of 2" in overfull.warnings[1]


def test_format_1_takes_adds_and_gives_them_back(format_1, numbers, documents):
    path = format_1 / "roomy"
    first = ProtectedText([path], tuple)
    for number in range(50, 56):
        grown = add_documents(path, documents(f"{number} 1 1", "6 7 8 9"), numbers)
    assert (grown.ingestion.repeated, grown.index.documents) == (1, 9)
    remove_documents(path, texts=["50 1 1"])
    now = Blocklist.open(path).filter
    found = [now.contains(ids) for ids in ([1, 2, 3], [40, 41, 42], [50, 1, 1], [55, 1, 1])]
    assert found == [True, True, False, True]
    assert ProtectedText([path], tuple, numbers, first.pins).identity() == first.identity()


def test_format_1_says_what_to_do_where_it_lacks_the_text(format_1, numbers):
    path = format_1 / "roomy"
    version = BlocklistCache(open_store(path)).open()
    protected = ProtectedText.of(version, numbers)
    for attempt in [
        protected.texts,
        lambda: protected.ngram_filter(4),
        lambda: ProtectedText.of(version, replace(numbers, fingerprint="2")).ngram_filter(3),
        lambda: remove_documents(path, ["late"]),
    ]:
        with pytest.raises(InputError, match=r"needs the documents' text.*build --overwrite"):
            attempt()


def test_format_3_is_unchanged(small):
    """Files outlive releases: another hashing or layout needs another format number."""
    # Another Zstandard may pack the same text otherwise.
    files = [
        one for one in sorted(small.index.path.iterdir()) if one.suffix not in (".text", ".ids")
    ]
    content = b"".join(file.name.encode() + file.read_bytes() for file in files)
    assert (small.filter.digest, sha256(content).hexdigest()[:16]) == (
        "387f053c2ab61f25",
        "1d859e9a77c31960",
    )


@pytest.mark.parametrize("use", ["quote_indexes", "ngram_filter", "texts"])
def test_text_that_changes_between_its_readings_is_refused_and_never_filed(numbers, documents, use):
    readings = [documents("7 8 9"), documents("1 2 3 4")]
    protected = ProtectedText([], readings.pop, numbers)
    uses = {
        "quote_indexes": protected.quote_indexes,
        "ngram_filter": lambda: protected.ngram_filter(3),
        "texts": lambda: list(protected.texts()[0].documents()),
    }
    with pytest.raises(InputError, match="changed while it was being read"):
        uses[use]()
    later = ProtectedText([], lambda: documents("1 2 3 4"), numbers)
    assert later.quote_indexes()[0].longest_quote("1 2 3 4").end == 7
    assert later.ngram_filter(3).contains([2, 3, 4])


def test_what_an_earlier_evalray_filed_is_not_trusted(documents, cache):
    protected = ProtectedText([], lambda: documents("1 2 3 4"))
    QuoteIndex.build(cache / "blocklists" / protected.identity() / "quotes.3", documents("7 8 9"))
    assert protected.quote_indexes()[0].longest_quote("1 2 3 4").end == 7
    assert protected.texts()[0].name != protected.identity()


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-9] + b"x" * 9])
@pytest.mark.parametrize("is_given", [False, True])
def test_any_damaged_file_of_the_cache_is_made_again(
    format_1, numbers, documents, cache, damage, is_given
):
    def read():
        given = [format_1 / "roomy"] * is_given
        protected = ProtectedText(given, lambda: documents("1 2 3 4"), numbers)
        indexes = [*protected.quote_indexes(), QuoteIndex.open(format_1 / "roomy.index")]
        ends = [index.longest_quote("1 2 3 4").end for index in indexes]
        return ends, protected.ngram_filter(3).contains([1, 2, 3])

    assert read() == ([7, 7], True)
    for path in [path for path in cache.rglob("*") if path.is_file() and not path.is_symlink()]:
        content = damage(path.read_bytes())
        # Some are links to the blocklist's own files.
        path.unlink()
        path.write_bytes(content)
    assert read() == ([7, 7], True)


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_cache_is_private_and_leaves_a_users_folder_as_it_is(documents, cache, is_shared):
    for folder in (cache, cache / "blocklists", *[cache / "mine"] * is_shared):
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
    ProtectedText([], lambda: documents("1 2 3")).quote_indexes()
    private = [cache / "blocklists", cache / "corpora"] if is_shared else [cache]
    assert [path.stat().st_mode & 0o777 for path in private] == [0o700] * len(private)
    assert not is_shared or all(path.stat().st_mode & 0o005 for path in (cache, cache / "mine"))
