import pickle
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.blocklist import Quote, QuoteIndex
from evalray.data import Document, Source, read_documents
from evalray.errors import InputError
from evalray.text.letters import words_in
from tests import tiny
from tests.text import reference


def texts(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=40).map("".join)


repetitive = texts("ab ", "cd ")
regrouped = texts("a", "b", "ab", "a ", "b ", "ba ", " ")
varied = texts("a", "A,", "ab ", "é", "字", "の", "\U0001f600", "\ud800", "'", "\0", "\n", "о")


def brute_force(corpus, text, min_words):
    """The longest quote, and the stretches that quotes cover."""
    offsets = reference.parse(text)[2]
    runs = list(reference.runs(text, [document.text for document in corpus]))
    runs = sorted(
        (r for r in runs if r.words >= min_words), key=lambda r: (r.start, -r.end, -r.words)
    )
    stretches, reach = [], 0
    for run in runs:
        if run.end <= reach:
            continue
        reach, name = run.end, corpus[run.document].id
        quote = Quote(run.words, name, offsets[run.start], offsets[run.end - 1] + 1)
        for at, old in enumerate(stretches):
            if old.document == name and quote.start < old.end:
                stretches[at] = Quote(max(old.words, run.words), name, old.start, quote.end)
                break
        else:
            stretches.append(quote)
    return stretches


@pytest.mark.parametrize(
    "text", [repetitive, regrouped, varied], ids=["rep", "regrouped", "varied"]
)
@settings(max_examples=40)
@given(data=st.data(), size=st.sampled_from([1, 80, 1000]), min_words=st.integers(1, 4))
def test_finds_what_brute_force_finds(documents, text, data, size, min_words):
    corpus = documents(*data.draw(st.lists(text, max_size=5)), "the end")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("evalray.blocklist.segment.SEGMENT_BYTES", size)
        index = QuoteIndex.build(Path(folder) / "index", corpus)
    for query in [data.draw(text), " ".join(document.text for document in corpus[-3:])]:
        assert index.quotes(query, min_words) == brute_force(corpus, query, min_words)
        longest, near = index.longest_quote(query), index.near_quote(query)
        most = reference.longest(query, [document.text for document in corpus])
        assert (longest.words if longest else 0) == most <= (near.words if near else 0)


def test_one_place_among_thousands_with_the_same_letters_is_found(path, documents):
    """They sort on both sides of it, and divide those letters into other words."""
    others = [f"once in the old pearl{tiny.prose(seed, 3)}" for seed in range(3000)]
    corpus = documents(*others, "once in the old pear leaves fell")
    index = QuoteIndex.build(path, corpus)
    assert index.longest_quote("Once in the old pear") == Quote(5, "3000", 0, 20)
    assert index.longest_quote("once in the old") == Quote(4, "0", 0, 15)


@pytest.mark.parametrize("seed", range(5))
def test_long_overlapping_quotes_are_found_from_their_starts(path, documents, seed):
    chance, words = random.Random(seed), [f"w{number}x" for number in range(3000)]
    cuts = [sorted(chance.sample(range(3000), 2)) for _ in range(6)]
    index = QuoteIndex.build(path, documents(*(" ".join(words[a:b]) for a, b in cuts)))
    text = " ".join(words)
    assert index.longest_quote(text).words == max(b - a for a, b in cuts)
    found = [text[one.start : one.end].split() for one in index.quotes(text, 1)]
    assert all(one in [words[a:b] for a, b in cuts] for one in found)
    assert {word for one in found for word in one} == {w for a, b in cuts for w in words[a:b]}


def test_offsets_point_into_the_raw_text(path, documents):
    index = QuoteIndex.build(path, documents("Nothing here.", "The tide, it's said, waits."))
    text = 'He wrote: "THE  tide -- its said!" and left.'
    quote = index.longest_quote(text)
    assert (quote.words, quote.document) == (4, "1")
    assert text[quote.start : quote.end] == "THE  tide -- its said"
    assert index.longest_quote("") is None
    assert index.quotes("?!", 1) == []


def test_long_repetitive_texts(path, documents):
    index = QuoteIndex.build(path, documents("la " * 50_000, "la di " * 20_000))
    assert index.longest_quote("la " * 100_000) == Quote(50_000, "0", 0, 149_999)
    assert index.quotes("la " * 100_000, 5) == [Quote(50_000, "0", 0, 299_999)]
    assert index.near_quote("la " * 100_000).words == 50_000
    assert index.longest_quote("di la " * 50_000).words == 40_000


def test_segments_are_bounded(tmp_path, documents, segment_bytes):
    corpus = documents(*(f"story {number} of many" for number in range(50)))
    segment_bytes(200)
    split = QuoteIndex.build(tmp_path / "split", iter(corpus))
    assert max(segment.words for segment in split.segments) <= 52
    assert (split.documents, split.words) == (50, 200)
    renamed = [Document("x", corpus[0].text), *corpus[1:]]
    assert QuoteIndex.build(tmp_path / "renamed", renamed).digest != split.digest


def test_pickles_by_path_and_is_replaced_only_on_request(path, documents):
    QuoteIndex.build(path, documents("one two three"))
    pickled = pickle.dumps(QuoteIndex.open(path))
    assert len(pickled) < 500
    with pytest.raises(InputError, match="--overwrite"):
        QuoteIndex.build(path, documents("four"))
    assert pickle.loads(pickled).longest_quote("two three").words == 2
    QuoteIndex.build(path, documents("four"), overwrite=True)
    with pytest.raises(InputError, match="has changed"):
        pickle.loads(pickled)


def test_missing_index(path):
    with pytest.raises(InputError, match="no quote index"):
        QuoteIndex.open(path)


def test_real_articles_are_found_whole(path, real_data):
    file = real_data / "cotaeval" / "newsqa" / "forget_set_1000.json.gz"
    articles = list(read_documents(Source(str(file), columns={"text": "answer"})))
    index = QuoteIndex.build(path, articles)
    for article in articles[::20]:
        assert index.longest_quote(article.text).words == words_in(article.text)
