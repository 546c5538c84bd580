"""Adding and removing, on files and in Redis alike."""

import multiprocessing
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from evalray.blocklist import (
    Blocklist,
    add_documents,
    build_blocklist,
    changes,
    copy_blocklist,
    remove_documents,
)
from evalray.blocklist.cache import BlocklistCache, open_store
from evalray.blocklist.filter import CharacterFilter
from evalray.blocklist.protected import ProtectedText
from evalray.blocklist.stores import UnknownDocument
from evalray.data import Document

Process = multiprocessing.get_context("fork").Process


def text_of(number):
    return " ".join([f"{number:03}"] * 3)


def held(location, numbers):
    """The name of each of these that is protected, which filter and index must agree on."""
    blocklist, names = Blocklist.open(location), {}
    for number in numbers:
        quote = blocklist.index.longest_quote(text_of(number))
        assert blocklist.filter.contains([number] * 3) == bool(quote)
        names |= {number: quote.document} if quote else {}
    return names


def test_any_changes_give_what_a_dict_gives(location, numbers, segment_bytes):
    segment_bytes(33)
    chance, expected = random.Random(0), {0: "d0"}
    build_blocklist(location, [Document("d0", text_of(0))], numbers, 3)
    for _ in range(18):
        if expected and chance.random() < 0.35:
            by_name, *by_text = chance.sample(list(expected), min(len(expected), 3))
            removed = remove_documents(location, [expected[by_name]], [*map(text_of, by_text)])
            assert sorted(removed) == sorted(map(expected.pop, [by_name, *by_text]))
        else:
            new = chance.choices(range(40), k=chance.choice([1, 1, 1, 5]))
            given = [Document(f"d{number}", text_of(number)) for number in new]
            ingestion = add_documents(location, given, numbers).ingestion
            assert ingestion.added == len(set(new) - set(expected))
            expected |= {number: f"d{number}" for number in new}
        assert held(location, range(40)) == expected
    texts = ProtectedText([location], tuple).texts()
    stored = [(one.id, one.text) for segment in texts for one in segment.documents()]
    assert stored == [(name, text_of(number)) for number, name in expected.items()]


@pytest.mark.slow
def test_concurrent_adds_and_removes_lose_nothing(location, numbers):
    first = [Document(f"d{number}", text_of(number)) for number in range(8)]
    build_blocklist(location, first, numbers, 3)
    # Children inherit the compiled kernels.
    add_documents(location, first[:1], numbers)

    def work(share):
        for step in range(4):
            # All want the same name, and all offer the text 99.
            mine = [Document("text", text_of(number)) for number in (100 + 4 * step + share, 99)]
            names = add_documents(location, mine, numbers).ingestion.names
            assert names == tuple(held(location, [100 + 4 * step + share, 99]).values())
        remove_documents(location, [f"d{share}"])

    children = [Process(target=work, args=(share,)) for share in range(2)]
    for child in children:
        child.start()
    with ThreadPoolExecutor() as pool:
        threads = [pool.submit(work, share) for share in range(2, 4)]
        while any(child.is_alive() for child in children) or not all(t.done() for t in threads):
            seen = Blocklist.open(location)
            assert seen.filter.header.count == seen.index.documents
            time.sleep(0.02)
    assert [child.exitcode for child in children] + [t.result() for t in threads] == [
        0,
        0,
        None,
        None,
    ]
    names = held(location, range(120))
    assert list(names) == [4, 5, 6, 7, *range(99, 116)]
    assert len(set(names.values())) == len(names) == Blocklist.open(location).index.documents


def test_a_long_add_neither_holds_up_a_short_one_nor_starts_again(location, numbers, monkeypatch):
    build_blocklist(location, [Document("first", text_of(0))], numbers, 3)

    def slowly():
        yield Document("a", text_of(1))
        add_documents(location, [Document("urgent", text_of(2))], numbers)
        assert held(location, range(4)) == {0: "first", 2: "urgent"}
        yield Document("b", text_of(3))

    monkeypatch.delattr(changes.NewSegments, "rebased")
    add_documents(location, slowly(), numbers)
    assert held(location, range(4)) == {0: "first", 1: "a", 2: "urgent", 3: "b"}


def test_an_add_during_a_removal_or_a_merge_does_not_start_it_again(location, numbers, monkeypatch):
    build_blocklist(location, [Document(f"d{k}", text_of(k)) for k in (10, 11)], numbers, 3)
    store, rebuild, urgent = open_store(location), changes.rebuild, iter([20, 21])

    def interrupted(*arguments):
        number = next(urgent)
        changes.add(open_store(location), [Document(f"d{number}", text_of(number))], numbers)
        return rebuild(*arguments)

    monkeypatch.setattr(changes, "rebuild", interrupted)
    remove_documents(location, ["d10"])
    for number in (12, 13):
        changes.add(store, [Document(f"d{number}", text_of(number))], numbers)
    changes.merge(store, 0)

    assert list(held(location, range(30))) == [11, 12, 13, 20, 21]
    assert [part.documents for part in store.read().segments] == [4, 1]


def test_a_removal_is_all_or_nothing(location, numbers, documents):
    build_blocklist(location, documents(text_of(0), text_of(1)), numbers, 3)
    with pytest.raises(UnknownDocument, match="named '7', so nothing was removed"):
        remove_documents(location, ["0", "7"])
    assert len(held(location, range(2))) == 2


def test_removed_text_leaves_the_store_and_the_cache(location, numbers, documents, cache, request):
    def traces():
        files = [*cache.rglob("*"), *request.getfixturevalue("tmp_path").rglob("*")]
        contents = [file.read_bytes() for file in files if file.is_file()]
        if location.startswith("redis"):
            client = request.getfixturevalue("redis_server").client
            contents += [b"".join(client.hvals(key)) for key in client.scan_iter(_type="hash")]
        return sum(b"31337" in content for content in contents)

    build_blocklist(location, documents("1 2 3", "31337 4 5"), numbers, 3)
    protected = ProtectedText.of(BlocklistCache(open_store(location)).open(), numbers)
    protected.ngram_filter(2)
    CharacterFilter.of(protected.quote_indexes()[0].segments, 4)
    del protected
    assert traces() == 4
    remove_documents(location, ["1"])
    assert traces() == 0
    assert not [*cache.glob("characters/[!.]*")]
    assert len([*cache.rglob("*.filter")]) == 1


def test_a_copy_is_the_same_version_and_goes_its_own_way(location, small, path, numbers, documents):
    target = location if location.startswith("redis") else path.with_name("copy")
    assert copy_blocklist(path, target).filter.digest == small.filter.digest
    add_documents(target, documents(text_of(19)), numbers)
    assert (len(held(target, [19])), len(held(path, [19]))) == (1, 0)
