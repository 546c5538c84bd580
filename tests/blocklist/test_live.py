import pickle
import shutil
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from evalray.blocklist import (
    Blocklist,
    add_documents,
    build_blocklist,
    copy_blocklist,
    remove_documents,
)
from evalray.blocklist.live import LiveBlocklist, protect
from evalray.blocklist.protected import ProtectedText
from evalray.blocklist.restore import restore_blocklist
from evalray.blocklist.stores import Unavailable
from evalray.data import Document
from evalray.errors import InputError
from tests.waiting import eventually


def document(number):
    return Document(f"d{number}", " ".join([f"{number:02}"] * 3))


def held(live):
    version = live.current
    ngrams, (index,) = version.ngram_filter(3), version.quote_indexes()
    numbers = [number for number in range(20) if ngrams.contains([number] * 3)]
    assert numbers == [n for n in range(20) if index.quotes(document(n).text, 3)]
    return numbers


def says(live, words):
    eventually(lambda: words in (live.status.problem or ""))


@pytest.fixture
def follow(numbers, monkeypatch):
    monkeypatch.setattr("evalray.blocklist.live.POLL_SECONDS", 0.01)
    with ExitStack() as stack:

        def start(location, on_change=None, tokenizer=numbers):
            live = stack.enter_context(closing(LiveBlocklist(location, tokenizer)))
            live.follow(on_change)
            return live

        yield start


@pytest.fixture
def elsewhere(tmp_path, numbers):
    """Calls a function as a process on another machine would: it shares no cache."""

    def call(function, *arguments, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("EVALRAY_CACHE", str(tmp_path / "elsewhere"))
            return function(*arguments, **options)

    return call


@pytest.fixture
def url(redis_server, numbers):
    build_blocklist(redis_server.url, [document(0), document(1)], numbers, 3)
    return redis_server.url


def test_changes_reach_every_follower(location, numbers, follow):
    protect(location, [document(0), document(1)], numbers, 3)
    heard = []
    one, other = follow(location), follow(location, heard.append)
    assert one.add([document(2), document(0)]).names == ("d2", "d0")
    assert held(one) == [0, 1, 2]
    eventually(lambda: held(other) == [0, 1, 2])
    assert heard == [other.current]
    assert [d.id for texts in other.current.texts() for d in texts.documents()] == [
        "d0",
        "d1",
        "d2",
    ]
    assert other.current.ngram_filter(2).contains([2, 2])
    assert one.current.quote_indexes()[0].path == other.current.quote_indexes()[0].path

    assert other.remove(["d0"]) == ["d0"]
    eventually(lambda: one.status.version == other.status.version)
    assert held(one) == [1, 2]
    assert (one.status.documents, one.status.reachable, one.status.problem) == (2, True, None)

    # Starting again with the same corpus brings back nothing that was withdrawn.
    protect(location, map(document, [0, 1, 3]), numbers, 3)
    assert held(follow(location)) == [1, 2, 3]
    build_blocklist(location, [document(9)], numbers, 3, overwrite=True)
    eventually(lambda: held(one) == [9])
    assert one.status.problem is None


def test_a_version_stays_for_as_long_as_a_request_holds_it(location, numbers, follow, cache):
    protect(location, [document(0), document(1)], numbers, 3)
    live = follow(location)
    in_flight = live.current.ngram_filter(2)
    live.remove(["d0"])
    live.refresh(audit=True)
    assert pickle.loads(pickle.dumps(in_flight)).contains([0, 0])
    del in_flight
    eventually(lambda: len([*cache.glob("mirrors/*/*.text")]) == 1)


def test_a_failing_callback_is_reported_and_tried_again(url, numbers, follow):
    failures = [RuntimeError("no room")]

    def on_change(protected):
        if failures:
            raise failures[0]

    live = follow(url, on_change)
    with pytest.raises(Unavailable, match="no room"):
        live.add([document(2)])
    assert (held(live), live.status.documents) == ([0, 1], 2)
    failures.clear()
    eventually(lambda: held(live) == [0, 1, 2] and not live.status.problem)


def test_while_redis_is_away_the_last_copy_protects(url, redis_server, numbers, follow, cache):
    live = follow(url)
    live.add([document(2)])
    redis_server.stop(save=True)
    eventually(lambda: not live.status.reachable and live.status.age > 0.05)
    restarted = follow(url)
    assert held(live) == held(restarted) == [0, 1, 2]
    assert "Cannot reach Redis" in restarted.status.problem
    protect(url, [document(0), document(2)], numbers)
    with pytest.raises(Unavailable, match="copy lacks 1 of the documents"):
        protect(url, [document(0), document(3)], numbers)
    with pytest.raises(Unavailable, match="Cannot reach"):
        live.add([document(3)])

    redis_server.start()
    add_documents(url, [document(3)], numbers)
    eventually(lambda: held(live) == held(restarted) == [0, 1, 2, 3])
    eventually(lambda: restarted.status.reachable and not restarted.status.problem)


def test_with_no_copy_it_refuses(url, redis_server, numbers, path):
    with pytest.raises(Unavailable, match=r"no blocklist at.*no copy"):
        LiveBlocklist(f"{url}?name=other", numbers)
    redis_server.stop()
    with pytest.raises(Unavailable, match=r"Cannot reach.*no copy"):
        protect(url, [document(0)], numbers)
    with pytest.raises(Unavailable, match=r"Cannot reach.*no copy"):
        LiveBlocklist(url, numbers)
    with pytest.raises(InputError, match="no blocklist at"):
        LiveBlocklist(path, numbers)


@pytest.mark.parametrize("way", ["add", "restore", "protect"])
def test_an_emptied_redis_is_filled_again(url, redis_server, numbers, follow, elsewhere, way):
    live = follow(url)
    live.add([document(2)])
    redis_server.stop()
    redis_server.start()
    says(live, "no blocklist at")
    assert held(live) == held(follow(url)) == [0, 1, 2]
    if way == "add":
        assert live.add([document(0)]).repeated == 1
    elif way == "restore":
        assert restore_blocklist(url) == 3
    else:
        protect(url, [document(0)], numbers, 3)
    eventually(lambda: not live.status.problem)
    assert elsewhere(Blocklist.open, url).index.documents == 3


def test_a_rollback_weakens_nothing_and_later_changes_still_arrive(
    url, redis_server, numbers, follow
):
    live = follow(url)
    redis_server.client.save()
    for number in range(2, 7):
        live.add([document(number)])
    redis_server.stop()
    redis_server.start()
    says(live, "lacks 5 of the documents")
    for number in range(10, 17):
        add_documents(url, [document(number)], numbers)
    remove_documents(url, ["d16", "d0"])
    everything = [*range(1, 7), *range(10, 16)]
    eventually(lambda: [number for number in held(live) if number] == everything)
    restarted = follow(url)
    # The last two changes may still be on their way.
    eventually(lambda: held(restarted) == held(live))
    assert "lacks 5" in restarted.status.problem
    assert "has lost 5" in ProtectedText([url], tuple).warnings[0]
    with pytest.raises(InputError, match=r"has lost 5.*Nothing was copied"):
        copy_blocklist(url, f"{url}?name=backup")

    assert restore_blocklist(url) == 5
    eventually(lambda: held(live) == everything and not live.status.problem)
    assert live.status.version == Blocklist.open(url).filter.digest


@pytest.mark.parametrize("n", [3, 2])
def test_a_fresh_build_in_an_emptied_redis_drops_nothing_until_told(
    url, redis_server, numbers, follow, n
):
    live = follow(url)
    redis_server.client.flushall()
    build_blocklist(url, [document(1), document(5)], numbers, n)
    says(live, "lacks 1 of")
    eventually(lambda: held(live) == [0, 1, 5])
    build_blocklist(url, [document(5)], numbers, n, overwrite=True)
    eventually(lambda: held(live) == [5] and not live.status.problem)


def test_eviction_is_reported_and_mended(url, redis_server, numbers, follow, elsewhere):
    live, client = follow(url), redis_server.client
    client.delete(*client.keys("*.filter"))
    says(live, "noeviction")
    (key,) = client.keys("*.text")
    client.hset(key, 0, b"spoilt")
    assert held(live) == [0, 1]
    assert restore_blocklist(url) == 0
    eventually(lambda: not live.status.problem)
    assert elsewhere(Blocklist.open, url).filter.contains([1, 1, 1])


def test_a_damaged_update_is_not_taken(url, redis_server, numbers, elsewhere):
    live, client = LiveBlocklist(url, numbers), redis_server.client
    before = set(client.keys("*.filter"))
    elsewhere(add_documents, url, [document(2)], numbers)
    (key,) = set(client.keys("*.filter")) - before
    whole = client.hget(key, 0)
    client.hset(key, 0, whole[:-64] + b"\1" * 64)
    with pytest.raises(Unavailable, match="damaged"):
        live.refresh()
    assert held(live) == held(LiveBlocklist(url, numbers)) == [0, 1]
    client.hset(key, 0, whole)
    live.refresh()
    assert (held(live), live.status.problem) == ([0, 1, 2], None)


def test_a_deleted_or_older_file_weakens_nothing(path, numbers, follow, tmp_path_factory):
    protect(path, [document(0)], numbers, 3)
    backup = shutil.copy(path, tmp_path_factory.mktemp("backup"))
    live = follow(path)
    live.add([document(1)])
    path.unlink()
    eventually(lambda: not live.status.reachable)
    shutil.copy(backup, path)
    says(live, "lacks 1 of")
    assert held(live) == [0, 1]
    live.add([document(1)])
    assert live.status.problem is None


def test_a_server_with_another_tokenizer_or_none(path, numbers, follow):
    protect(path, [document(0)], None)
    other = follow(path, tokenizer=replace(numbers, fingerprint="other"))
    follow(path, tokenizer=None).add([document(1)])
    eventually(lambda: held(other) == [0, 1])
