import pickle
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalray.blocklist import Quote, QuoteIndex, index_writer
from evalray.data import Document, Source, read_documents
from evalray.errors import InputError
from evalray.metrics.words import word_spans, words


def texts(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=30).map(" ".join)


repetitive = texts("a", "b")
varied = texts("a", "A,", "ab", "b", "--", "é", "字", "\U0001f600", "\ud800", "İ", "\0", "\n")


def brute_force(corpus, text):
    found, spans = words(text), word_spans(text)
    padded = [(document.id, f" {' '.join(words(document.text))} ") for document in corpus]
    shared = {}
    for start in range(len(found)):
        for end in range(start + 1, len(found) + 1):
            run = f" {' '.join(found[start:end])} "
            if sources := [name for name, body in padded if run in body]:
                shared[start, end] = sources[0]
    return [
        Quote(end - start, name, spans[start][0], spans[end - 1][1])
        for (start, end), name in shared.items()
        if (start - 1, end) not in shared and (start, end + 1) not in shared
    ]


@pytest.mark.parametrize("text", [repetitive, varied], ids=["repetitive", "varied"])
@settings(max_examples=120)
@given(data=st.data(), segment_words=st.sampled_from([1, 40, 1000]), min_words=st.integers(1, 4))
def test_finds_what_brute_force_finds(documents, text, data, segment_words, min_words):
    corpus = documents(*data.draw(st.lists(text, max_size=6)), "the end")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(index_writer, "SEGMENT_WORDS", segment_words)
        index = QuoteIndex.build(Path(folder) / "index", corpus)
    for query in [data.draw(text), " ".join(document.text for document in corpus[-3:])]:
        expected = brute_force(corpus, query)
        assert index.quotes(query, min_words) == [q for q in expected if q.words >= min_words]
        assert index.longest_quote(query) == max(expected, key=lambda q: q.words, default=None)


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
    assert index.longest_quote("di la " * 50_000) == Quote(40_000, "1", 3, 120_002)


def test_segments_are_bounded_and_do_not_change_the_digest(tmp_path, documents, monkeypatch):
    corpus = documents(*(f"story {number} of many" for number in range(50)))
    whole = QuoteIndex.build(tmp_path / "whole", corpus)
    monkeypatch.setattr(index_writer, "SEGMENT_WORDS", 40)
    split = QuoteIndex.build(tmp_path / "split", iter(corpus))
    assert max(segment.words for segment in split.segments) <= 40
    assert (split.digest, split.documents, split.words) == (whole.digest, 50, 200)
    renamed = [Document("x", corpus[0].text), *corpus[1:]]
    assert QuoteIndex.build(tmp_path / "renamed", renamed).digest != whole.digest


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
    by_id = {article.id: " ".join(words(article.text)) for article in articles}
    for article in articles[::20]:
        quote = index.longest_quote(article.text)
        assert quote.words == len(words(article.text))
        assert by_id[article.id] in by_id[quote.document]
