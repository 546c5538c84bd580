import multiprocessing
import os
import shutil
import signal
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from evalray.blocklist import (
    Blocklist,
    QuoteIndex,
    add_documents,
    build_blocklist,
)
from evalray.blocklist.segment_files import compile_segments
from evalray.data import Document
from evalray.errors import InputError

# Forked children inherit the compiled kernels, which keeps these tests quick.
Process = multiprocessing.get_context("fork").Process


def snapshot(folder):
    files = (p for p in folder.rglob("*") if p.suffix != ".lock")
    return {p: p.is_file() and p.read_bytes() for p in files}


def holds(blocklist, text):
    """Whether the text is protected, which the filter and the index must agree on."""
    ids = [int(word) for word in text.split()]
    blocked = blocklist.filter.contains(ids)
    assert blocked == any(
        quote.end - quote.start == len(text) for quote in blocklist.index.quotes(text, 1)
    )
    return blocked


def test_adding_gives_what_one_build_gives(tmp_path, numbers, documents):
    corpus = documents(*(f"{k} {k + 1} {k + 2} 7 7" for k in range(26)))
    whole = build_blocklist(tmp_path / "whole", corpus, numbers, 3)
    build_blocklist(tmp_path / "parts", corpus[:10], numbers, 3)
    for document in corpus[10:]:
        parts = add_documents(tmp_path / "parts", [document], numbers)
    for document in corpus:
        assert parts.index.quotes(document.text, 1) == whole.index.quotes(document.text, 1)
        assert parts.filter.count_blocked(numbers.encode_texts([document.text])[0]) == 3
    assert len(parts.index.segments) <= 5
    assert len(list(parts.index.path.iterdir())) == 4 * len(parts.index.segments) + 1
    assert QuoteIndex.open(tmp_path / "parts.index").digest == parts.index.digest


def test_a_text_counts_once(small, path, numbers):
    before = snapshot(path.parent)
    again = add_documents(path, [Document("other", "6 7 8 9")], numbers)
    assert (again.ingestion.added, again.ingestion.repeated) == (0, 1)
    assert snapshot(path.parent) == before


def test_a_taken_id_gets_the_documents_number(small, path, numbers):
    later = [Document("0", "10 11"), Document("0#3", "12 13"), Document("new", "14 15")]
    index = add_documents(path, later, numbers).index
    sources = [index.longest_quote(text).document for text in ["1 2", "10 11", "12 13", "14 15"]]
    assert sources == ["0", "0#3", "0#3#4", "new"]


def test_an_open_blocklist_is_not_disturbed(small, path, numbers, documents):
    add_documents(path, documents("20 21 22 23 24 25 26"), numbers)
    build_blocklist(path, documents("30 31 32"), numbers, 3, overwrite=True)
    texts = ["1 2 3", "20 21 22", "30 31 32"]
    assert [holds(small, text) for text in texts] == [True, False, False]
    assert [holds(Blocklist.open(path), text) for text in texts] == [False, False, True]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, InputError])
def test_failing_halfway_changes_nothing(small, path, numbers, documents, segment_bytes, failure):
    def rows():
        yield from documents("10 11 12", "13 14 15", "16 17 18")
        raise failure

    segment_bytes(4)
    before = snapshot(path.parent)
    with pytest.raises(failure):
        add_documents(path, rows(), numbers)
    with pytest.raises(failure):
        build_blocklist(path, rows(), numbers, 3, overwrite=True)
    with pytest.raises(failure):
        build_blocklist(path.with_name("new"), rows(), numbers, 3)
    assert snapshot(path.parent) == before


@pytest.mark.parametrize("rebuild", [False, True])
@pytest.mark.slow
def test_a_kill_at_any_step_leaves_the_old_or_the_new(tmp_path, numbers, documents, rebuild):
    def change(path):
        later = documents("10 11 12")
        if rebuild:
            return build_blocklist(path, later, numbers, 3, overwrite=True)
        return add_documents(path, later, numbers)

    def change_until(step, path):
        steps = count()

        def fatal(operation):
            def run(file, *args, **kwargs):
                # Within the draft folder, one step is like another.
                is_seen = ".draft-" not in str(file) and file.exists()
                if is_seen and next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)
                return operation(file, *args, **kwargs)

            return run

        Path.replace, Path.unlink = fatal(Path.replace), fatal(Path.unlink)
        change(path)

    outcomes = set()
    for step in count():
        path = tmp_path / str(step) / "list"
        build_blocklist(path, documents("1 2 3"), numbers, 3)
        child = Process(target=change_until, args=(step, path))
        child.start()
        child.join()
        if child.exitcode == 0:
            break
        assert child.exitcode == -signal.SIGKILL
        left = Blocklist.open(path)
        outcomes.add((holds(left, "1 2 3"), holds(left, "10 11 12")))

        repaired = change(path)
        assert holds(repaired, "10 11 12")
        assert QuoteIndex.open(repaired.index.path).digest == repaired.index.digest
        assert not [*path.parent.rglob("*.tmp"), *path.parent.glob(".*.draft-*")]
        assert not (path.parent / ".list.build").exists()
    assert outcomes == {(True, False), (not rebuild, True)}


@pytest.mark.parametrize("stop", [KeyboardInterrupt, InputError])
def test_a_stopped_build_resumes(location, numbers, documents, tmp_path, cache, stop):
    corpus, compiled = documents(*(f"{k}1 {k}2 {k}3" for k in range(1, 6))), []

    def build(where, last=None):
        def compiler(folder, manifest, parts, tokenizer):
            compiled.append(len(parts))
            compile_segments(folder, manifest, parts[:last], tokenizer)
            if last:
                raise stop

        return build_blocklist(where, corpus, numbers, 3, compiler=compiler, segment_bytes=10)

    with pytest.raises(stop):
        build(location, last=2)
    with pytest.raises(InputError, match="no blocklist at"):
        Blocklist.open(location)
    resumed, plain = build(location), build(tmp_path / "plain")

    assert compiled == [5, 3, 5]
    assert resumed.filter.digest == plain.filter.digest
    assert all(holds(resumed, document.text) for document in corpus)
    assert not [one for top in (tmp_path, cache) for one in top.rglob("*build*") if one.is_dir()]


def test_large_adds_leave_few_segments_and_small_ones_merge_little(path, documents, monkeypatch):
    monkeypatch.setattr("evalray.blocklist.changes.MERGED_BYTES", 100)
    texts = [f"{number} " * 500 for number in range(100, 120)]
    build_blocklist(path, documents(texts[0]), None, 3)
    for text in texts[1:]:
        large = add_documents(path, documents(text)).index
    for number in range(10, 22):
        small = add_documents(path, documents(str(number))).index

    assert len(large.segments) <= 5
    assert {one.path for one in large.segments} < {one.path for one in small.segments}
    assert len(small.segments) <= len(large.segments) + 4


def test_never_overwrites_unasked(small, path, numbers, documents):
    (path.parent / "notes").write_text("mine")
    (path.parent / "book.index").mkdir()
    (path.parent / "book.index" / "manifest").write_text("mine")
    before = snapshot(path.parent)
    with pytest.raises(InputError, match="--overwrite"):
        build_blocklist(path, documents("1"), numbers, 3)
    for name in ["notes", "book", "book.index"]:
        with pytest.raises(InputError, match="never overwritten"):
            build_blocklist(path.with_name(name), documents("1"), numbers, 3, overwrite=True)
    with pytest.raises(InputError, match="not a blocklist"):
        add_documents(path.with_name("notes"), documents("1"), numbers)
    with pytest.raises(InputError, match="tokenises differently"):
        add_documents(path, documents("1"), replace(numbers, fingerprint="2"))
    with pytest.raises(InputError, match="Cannot write"):
        build_blocklist(path.parent / "notes" / "list", documents("1"), numbers, 3)
    assert snapshot(path.parent) == before


@pytest.mark.parametrize(
    ("texts", "settings", "message"),
    [
        ([], {}, "no text"),
        (["", " \n"], {}, "no text"),
        (["1"], {"n": 0}, "--n"),
        (["1"], {"error_rate": 0}, "--error-rate"),
        (["1"], {"error_rate": float("nan")}, "--error-rate"),
    ],
)
def test_bad_builds_leave_nothing(path, numbers, documents, texts, settings, message):
    with pytest.raises(InputError, match=message):
        build_blocklist(path, documents(*texts), numbers, **{"n": 3, **settings})
    assert snapshot(path.parent) == {}


def flip(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize("part", ["manifest", "filter", "segment", "text", "ids"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-8], "cut short"),
        (lambda data: data[:20], "cut short"),
        (lambda data: data[:60], "cut short"),
        (lambda data: flip(data, 40), "damaged"),
        (lambda data: flip(data, len(data) - 100), "damaged"),
        (lambda data: data[:16] + b"\4" + data[17:], "format 4.*Upgrade"),
        (lambda data: b"id,text\n", "is not a"),
        (lambda data: b"", "is not a"),
    ],
)
def test_damage_is_refused(small, path, part, damage, message):
    file = path if part == "manifest" else next(small.index.path.glob(f"*.{part}"))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        Blocklist.open(path)


def test_a_missing_or_mismatched_index_is_refused(small, path, numbers, documents):
    other = build_blocklist(path.with_name("other"), documents("5 5 5"), numbers, 3)
    shutil.rmtree(small.index.path)
    with pytest.raises(InputError, match=r"list\.bloom\.index is missing"):
        Blocklist.open(path)
    other.index.path.rename(small.index.path)
    with pytest.raises(InputError, match="other documents"):
        add_documents(path, documents("1"), numbers)
    assert holds(build_blocklist(path, documents("1 1 1"), numbers, 3, overwrite=True), "1 1 1")
    with pytest.raises(InputError, match="no blocklist at"):
        Blocklist.open(path.with_name("absent"))
