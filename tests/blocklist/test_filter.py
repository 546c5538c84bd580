import pickle
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.blocklist import Blocklist, add_documents, build_blocklist
from evalray.blocklist.manifest import BlocklistManifest, SegmentInfo
from evalray.errors import InputError

IDS = [0, 1, 2, 63, 64, 65, 199]
sequences = st.lists(st.sampled_from(IDS), min_size=1, max_size=20)


def spell(ids):
    return " ".join(map(str, ids))


def windows(ids, n):
    return [tuple(ids[start : start + n]) for start in range(len(ids) - n + 1)]


@settings(max_examples=20)
@given(st.lists(sequences, min_size=1, max_size=5), sequences, sequences, st.integers(1, 4))
def test_answers_as_a_set_does(numbers, documents, corpus, later, query, n):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "list"
        build_blocklist(path, documents(*map(spell, corpus)), numbers, n)
        ngrams = add_documents(path, documents(spell(later)), numbers).filter
    stored = {window for ids in [*corpus, later] for window in windows(ids, n)}

    # Joining the documents also asks about the windows that cross from one to the next.
    joined = [token for ids in [*corpus, later, query] for token in ids]
    assert ngrams.count_blocked(joined) == sum(w in stored for w in windows(joined, n))
    for end in range(len(joined) + 1):
        seen = joined[:end]
        prefix = tuple(seen[max(end - n + 1, 0) :])
        following = [token for token in IDS if (*prefix, token) in stored]
        assert ngrams.contains(seen) == (tuple(seen[-n:]) in stored)
        assert ngrams.may_continue(seen) == bool(following)
        assert ngrams.blocked_after(seen, 200).tolist() == following
        assert ngrams.blocked_after(seen, 65).tolist() == [t for t in following if t < 65]


@pytest.mark.parametrize(("error_rate", "prefixes"), [(1e-2, 50), (1e-4, 400), (1e-5, 4000)])
def test_measured_error_rate_is_the_stated_one(path, numbers, documents, error_rate, prefixes):
    size = 49_152
    ids = np.random.default_rng(0).integers(size, size=50_005).tolist()
    ngrams = build_blocklist(path, documents(spell(ids)), numbers, 6, error_rate).filter
    wrong = sum(len(ngrams.blocked_after(w, size)) - 1 for w in windows(ids, 5)[:prefixes])
    assert wrong / (prefixes * size) == pytest.approx(ngrams.header.current_error_rate, rel=0.25)
    assert error_rate / 12 < ngrams.header.current_error_rate < error_rate
    assert ngrams.count_blocked(ids) == 50_000
    assert ngrams.warning is None


def test_error_rate_holds_when_one_prefix_has_every_continuation(path, numbers, documents):
    ngrams = build_blocklist(path, documents(spell(range(20_000))), numbers, 1, 1e-2).filter
    blocked = ngrams.blocked_after([], 2_020_000)
    assert blocked[:20_000].tolist() == list(range(20_000))
    assert (len(blocked) - 20_000) / 2e6 <= 1.2 * ngrams.header.current_error_rate < 1e-2


def test_the_error_rate_holds_and_segments_stay_few_however_many_adds(
    path, numbers, documents, monkeypatch
):
    monkeypatch.setattr("evalray.blocklist.changes.SEGMENT_BYTES", 3000)
    random = np.random.default_rng(0)
    corpus = [random.integers(1000, size=random.integers(5, 200)).tolist() for _ in range(36)]
    build_blocklist(path, documents(spell(corpus[0])), numbers, 2, 0.05)
    for ids in corpus[1:]:
        blocklist = add_documents(path, documents(spell(ids)), numbers)
        assert blocklist.filter.header.current_error_rate < 0.05
    ngrams, stored = blocklist.filter, {window for ids in corpus for window in windows(ids, 2)}
    assert all(ngrams.count_blocked(ids) == len(ids) - 1 for ids in corpus)
    assert 3 < len(blocklist.index.segments) < 25
    assert ngrams.warning is None
    # Every prefix is in most segments, which is the worst case.
    blocked = sum(len(ngrams.blocked_after([first], 1000)) for first in range(1000))
    assert 0 < (blocked - len(stored)) / 1e6 <= ngrams.header.current_error_rate


def test_the_shares_of_the_error_rate_never_add_up_to_it():
    manifest = BlocklistManifest(n=6, error_rate=1e-6)
    for _ in range(2000):
        last = SegmentInfo(name="0" * 32, rate=manifest.next_rate)
        manifest = manifest.with_segments([*manifest.segments, last])
    assert sum(part.rate for part in manifest.segments) < 1e-6
    assert last.rate > 1e-11


def test_a_filter_that_blocks_nothing_says_so(path, numbers, documents):
    blocklist = build_blocklist(path, documents("1 2 3"), numbers, n=4)
    assert "blocks nothing" in blocklist.filter.warning
    assert blocklist.ingestion.too_short == 1


def test_takes_arrays_and_tuples(small):
    assert small.filter.contains(np.array([1, 2, 3], np.int32)) is True
    assert small.filter.may_continue((9, 6, 7)) is True


def test_refuses_another_tokenizer_or_n(small, numbers):
    small.filter.require(replace(numbers, name="moved"), 3)
    with pytest.raises(InputError, match="tokenizer of numbers, and other"):
        small.filter.require(replace(numbers, name="other", fingerprint="2"), 3)
    with pytest.raises(InputError, match="n=3, not n=6"):
        small.filter.require(numbers, 6)


def test_digest_follows_documents_and_settings_only(tmp_path, numbers, documents):
    def digest(name, text="1 2 3 4", tokenizer=numbers, n=3, **settings):
        built = build_blocklist(tmp_path / name, documents(text), tokenizer, n, **settings)
        return built.filter.digest

    same = {digest("a"), digest("b"), digest("c", tokenizer=replace(numbers, name="moved"))}
    others = {
        digest("d", text="1 2 3 5"),
        digest("e", n=2),
        digest("f", error_rate=1e-3),
        digest("g", tokenizer=replace(numbers, fingerprint="2")),
    }
    assert (len(same), len(same | others)) == (1, 5)


def test_pickles_by_path(small, path, numbers, documents, monkeypatch):
    monkeypatch.chdir(path.parent)
    pickled = pickle.dumps(Blocklist.open(path.name).filter)
    monkeypatch.chdir(path.parent.parent)
    assert len(pickled) < 1000
    assert pickle.loads(pickled).contains([1, 2, 3])
    add_documents(path, documents("5 5 5"), numbers)
    assert not pickle.loads(pickled).contains([5, 5, 5])
    build_blocklist(path, documents("5 5 5"), numbers, 3, overwrite=True)
    with pytest.raises(InputError, match="is missing or has changed"):
        pickle.loads(pickled)
