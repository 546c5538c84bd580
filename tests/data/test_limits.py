import gzip
import io
import json
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evalray.data import Field, Source, read_rows, source
from evalray.data.cells import parse_cell
from evalray.data.layouts import ColumnMatcher
from evalray.data.questions import read_questions
from evalray.errors import InputError
from tests.data.making import PACKERS, archive
from tests.fuzzing import accepted, mutants

# Above the size of a chunk, as the real limits are.
MOST = 300_000


@pytest.fixture
def small_limits(monkeypatch):
    for name in ("ROW_CHARACTERS", "TEXT_FILE_CHARACTERS"):
        monkeypatch.setattr(source, name, MOST)


@pytest.fixture
def little_unpacking(monkeypatch):
    monkeypatch.setattr(source, "UNPACKED_BYTES", MOST)


def parquet(texts, **options):
    pq.write_table(pa.table({"text": texts}), content := io.BytesIO(), **options)
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "start", "filling", "told"),
    [
        ("a.csv", "text\nb\n", "a", "line 3 is longer"),
        ("a.csv", 'id,text\n1,"', "a" * 999 + "\n", "row 2 is longer.*quote"),
        ("a.jsonl", '{"text": "b"}\n{"text": "', "a", "line 2 starts a value that is longer"),
        ("a.json", '[{"text": [', '"' + "a" * 997 + '",', "line 1 starts a value"),
        ("a.txt", "", "a", "is longer.*one document"),
    ],
    ids=lambda value: value[:12],
)
def test_an_endless_row_is_refused_without_being_held(
    small_limits, tmp_path, name, start, filling, told
):
    (tmp_path / name).write_text(start + filling * (40 * MOST // len(filling)))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=told):
            list(read_rows(Source(str(tmp_path / name)), [(Field("text"),)]))
        assert tracemalloc.get_traced_memory()[1] < 15 * MOST
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "save", "frame"),
    [
        ("a.csv", lambda texts: "\n".join(["text", *texts]), 0),
        ("a.json", json.dumps, 2),
        ("a.parquet", parquet, 0),
    ],
)
def test_the_limit_is_exact_and_for_each_row(small_limits, texts, name, save, frame):
    rows = ["a" * (MOST - frame)] * 3
    assert texts(name, save(rows)) == rows
    with pytest.raises(InputError, match="limit of 300,000 characters"):
        texts(name, save([*rows, rows[0] + "a"]))


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("start", [b"", random.Random(0).randbytes(9000).hex().encode()], ids=len)
def test_a_file_that_unpacks_too_far_is_refused(little_unpacking, texts, suffix, start):
    pack = PACKERS[suffix]
    with pytest.raises(InputError, match=rf"a\.txt\{suffix} unpacks to over"):
        texts(f"a.txt{suffix}", pack(start) + pack(b"a" * 5 * MOST) * 20)


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_large_packed_file_is_read_and_a_cut_one_is_called_so(little_unpacking, texts, suffix):
    text = " ".join(map(str, range(MOST // 4)))
    packed = PACKERS[suffix](text.encode())
    assert texts(f"a.txt{suffix}", packed + packed) == [text + text]
    with pytest.raises(InputError, match="cut short"):
        texts(f"a.txt{suffix}", packed[:-20])


@pytest.mark.parametrize("name", ["a.epub", "a.docx", "a.xlsx"])
def test_an_archive_that_unpacks_too_far_is_refused(little_unpacking, texts, name):
    with pytest.raises(InputError, match=f"{name} unpacks to over"):
        texts(name, archive({"part.xml": "a" * 10 * MOST}))


def test_parquet_that_unpacks_too_far_is_refused(little_unpacking, texts):
    with pytest.raises(InputError, match=r"'text' of a\.parquet unpacks"):
        texts("a.parquet", parquet(["a" * 10 * MOST], compression="zstd"))


def test_a_parquet_list_of_endless_equal_items_is_refused(little_unpacking, texts):
    with pytest.raises(InputError, match="unpacks to over"):
        texts("a.parquet", parquet([[0] * MOST]))


def test_a_long_parquet_cell_is_not_held_once_for_each_row_that_repeats_it(small_limits, texts):
    content = parquet(["a" * 2 * MOST] * 64, compression="none", write_statistics=False)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="row 1: 'text' is longer"):
            texts("a.parquet", content)
        assert tracemalloc.get_traced_memory()[1] < 40 * MOST
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("wrap", [str, json.dumps], ids=["as JSON", "in a cell"])
def test_nesting_has_a_limit(tmp_path, wrap):
    def answers(depth):
        nested = wrap("[" * depth + '"x"' + "]" * depth)
        path = tmp_path / "a.jsonl"
        path.write_text(f'{{"question": "q", "context": "c", "answers": {nested}}}')
        return next(read_questions(Source(str(path)))).answers

    assert answers(100) == ("x",)
    for depth in (101, 600):
        with pytest.raises(InputError, match="line 1: 'answers' is nested more than 100"):
            answers(depth)


def test_keys_that_no_field_takes_do_not_restart_the_choice_of_columns(texts, monkeypatch):
    calls, choose = [], ColumnMatcher.choose
    monkeypatch.setattr(ColumnMatcher, "choose", lambda *args: calls.append(1) or choose(*args))
    lines = (json.dumps({"text": "a", f"key {number}": 1}) for number in range(200))
    assert texts("a.jsonl", "\n".join(lines)) == ["a"] * 200
    assert len(calls) == 1


TABLES = [
    b'id,text\n1,"a, b"\n2,"c\n""d"""\n',
    b"sep=;\nTitle\n\nid;hint;truth\r\n1;caf\xe9;b\r\n",
    "id\ttext\n1\té\n".encode("utf-16"),
    b'{"id": 1, "text": "a"}\n{"id": 2.0, "text": "\\u00e9", "more": [1]}\n',
    b'{"data": [{"hint": "a", "truth": "b"}, {"hint": "c", "truth": null}], "n": 2}',
    gzip.compress(b"text\nplain\n", mtime=0),
]
PIECES = [
    *(bytes([byte]) for byte in b"\",;|\t\r\n\0 []{}:\\'\xff\x81"),
    *(b"\xef\xbb\xbf", b"\xed\xa0\x80", b"\\ud800", b"sep=", b"text", b"NaN", b"1e999", b"```"),
]


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.jsonl", "a.txt"])
@pytest.mark.parametrize("header", [(), ("id", "text")])
def test_any_file_gives_sound_rows_or_a_message(read, name, header):
    files = mutants(TABLES, PIECES, 100)
    for content, rows in accepted(lambda content: read(name, content, header=header), files):
        assert len({row.id for row in rows}) == len(rows) > 0, content
        texts = [text or "" for row in rows for text in (row.id, *row.values.values())]
        assert not any("\ud800" <= letter <= "\udfff" for text in texts for letter in text), content


def test_any_cell_gives_itself_a_list_an_object_or_a_message():
    seeds = ['["a", "b"]', "['a' 'b\\'c']", "{'text': array(['a'], dtype=object), 'at': [1 2]}"]
    cells = mutants(seeds, [*"[]{}(),:'\"\\ \n\0", "...", "-", "1j", "\ud800"], 1000)
    for cell, value in accepted(lambda cell: parse_cell(cell, "answers", "row 1"), cells):
        assert value == cell or isinstance(value, list | dict)
