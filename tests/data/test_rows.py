import gzip
import io
import json
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evalray.data import Document, Row, Source, read_documents
from evalray.errors import InputError


def parquet(**columns):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue()


FORMATS = {
    "a.csv": b"ID,text\n7,None\n 8.0 ,\n",
    "a.tsv": b"id\ttext\n7\tNone\n8\t\n",
    "a.json": b'[{"id": 7, "text": "None"}, {"id": 8.0, "text": ""}]',
    "a.jsonl": b'{"Id": 7, "text": "None"}\n{"Id": "8", "text": ""}\n',
    "a.parquet": parquet(id=[7.0, 8.0], text=["None", ""], other=[[1], [2]]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_rows(read, name):
    content = FORMATS[name]
    for rows in (read(name, content), read(f"{name}.gz", gzip.compress(content))):
        assert [(row.id, row.values) for row in rows] == [
            ("7", {"text": "None"}),
            ("8", {"text": ""}),
        ]


def test_the_first_layout_that_fits_and_its_first_alias_win(read):
    rows = read("a.csv", "body,gt,gt_autocomplete,prompt_autocomplete,document\na,b,c,d,e\n")
    assert rows == [Row("0", "a.csv, row 2", {"hint": "d", "truth": "c", "text": "e"})]


def test_named_columns(read):
    content = "id,key,text,more\n1,x,a,b\n1,y,c,d\n"
    rows = read("a.csv", content, columns={"id": "key", "hint": "text", "truth": "MORE"})
    assert rows[0] == Row("x", "a.csv, row 2", {"hint": "a", "truth": "b"}, has_id=True)
    assert [row.id for row in read("a.csv", content, columns={"id": ""})] == ["0", "1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"'title', 'words'\. Say which to use with --column text=NAME"),
        ({"columns": {"txt": "words"}}, "Did you mean 'text'"),
        ({"columns": {"text": "word"}}, r"no column 'word'\. Did you mean 'words'"),
        ({"columns": {"hint": "title", "text": "words"}}, "--column truth=NAME"),
        ({"split": "train"}, "Leave out --split"),
        ({"config": "en"}, "is for hub data sets"),
    ],
)
def test_wrong_options(read, options, message):
    with pytest.raises(InputError, match=message):
        read("a.csv", "title,words\na,b\n", **options)


def test_forget_sets_are_told_from_questions_and_answers(read):
    article = '{"question": "", "answer": "an article"}\n'
    assert read("a.json", article)[0].values == {"text": "an article"}
    with pytest.raises(InputError, match=r"line 100 needs columns.*--column text=NAME"):
        read("a.json", article * 99 + '{"question": "Who?", "answer": "me"}')


def test_ids_are_checked(read):
    content = "id,text\n" + "".join(f"{n},a\n" for n in range(5000))
    assert len(read("a.csv", content)) == 5000
    with pytest.raises(InputError, match=r"row 5002 has the same id, '3', as a\.csv, row 5\."):
        read("a.csv", content + "3,b\n")
    with pytest.raises(InputError, match="row 5002 has an empty id"):
        read("a.csv", content + " ,b\n")


def test_any_text_fits_in_arrow(texts):
    found = texts("a.jsonl", json.dumps({"text": "a\ud83d b\0 \U0001f600"}))
    assert pa.array(found).to_pylist() == ["a\ufffd b\0 \U0001f600"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv.gz", gzip.compress(b"text\n" + b"a\n" * 999)[:-9], "cut short"),
        ("a.parquet", FORMATS["a.parquet"][:-9], "not a whole Parquet file"),
        ("a.xlsx", b"PK\x03\x04", "Excel"),
        ("a.csv", b"PK\x03\x04", "Excel"),
        ("a.txt", b"%PDF-1.7", "PDF"),
        ("a.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv", b"\n<!DOCTYPE html>", "web page"),
        ("a.bin", bytes(range(256)) * 9, "not text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_documents(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("n,hint,truth,text\n1,a,b,whole\n2,,, \n3,c,d,\n")
    assert list(read_documents(Source(str(path)))) == [Document("0", "whole"), Document("2", "c d")]


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [("a.csv", "text\n", "%s\n", ""), ("a.json", '{"data": [', '{"text": "%s"},', "null]}")],
)
def test_a_file_is_never_held_whole(tmp_path, name, start, row, end):
    path = tmp_path / name
    path.write_text(start + row % ("word " * 2000) * 2000 + end)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_documents(Source(str(path)))) == 2000
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_import_is_light():
    code = "import sys, evalray.data; print({'pyarrow', 'datasets', 'fsspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("name", "count"),
    [("newsqa/forget_set_1000.json.gz", 1000), ("booksum/booksum_indomain_utility.csv.gz", 200)],
)
def test_cotaeval_files(real_data, name, count):
    documents = read_documents(Source(str(real_data / "cotaeval" / name)))
    assert [document.id for document in documents] == [str(n) for n in range(count)]
