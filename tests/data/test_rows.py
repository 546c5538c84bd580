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
from evalray.data.notices import collecting
from evalray.errors import InputError
from tests.data.making import PACKERS, workbook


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
    "a.xlsx": workbook(Sheet=[["ID", "text"], [7, "None"], [8.0]]),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_rows(read, name):
    content = FORMATS[name]
    for suffix, pack in {"": bytes, **PACKERS}.items():
        rows = read(name + suffix, pack(content))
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
        ("a.xlsx", b"PK\x03\x04", "not a whole .xlsx file"),
        ("a.docx", b"\xd0\xcf\x11\xe0", "a.docx is .* encrypted"),
        ("a.csv", b"PK\x03\x04", "Excel"),
        ("a.txt", b"%PDF-1.7", "not a whole .pdf file"),
        ("a.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.csv", b"\n<!DOCTYPE html>", "web page"),
        ("a.bin", bytes(range(256)) * 9, "not text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


MIXED = "has nothing under 'text', but has 'content'. Its keys are: .*'content'"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"content": "b"}', f"line 2 {MIXED}"),
        ("a.jsonl", '{"text": "a"}\n' * 99 + '{"text": " ", "content": "b"}', f"100 {MIXED}"),
        ("a.csv", "text,content\na,\n,b\n", f"row 3 {MIXED}"),
        ("a.xlsx", workbook(S=[["text", "content"], ["a"], [None, "b"]]), f"row 3 {MIXED}"),
        ("a.parquet", parquet(text=["a", None], content=[None, "b"]), f"row 2 {MIXED}"),
        ("a.parquet", parquet(text=["a", None], txt=[None, "b"]), "row 2 has null.*'text', 'txt'"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}', "line 2 has no 'text'. Its keys are: 'txt'"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}', "line 2 has null under 'text'"),
        ("a.jsonl", '{"hint": "a", "truth": "b"}\n{"txt": "c"}', "line 2 has no 'hint'"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_a_row_whose_text_would_be_lost_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(InputError, match=message):
        list(read_documents(Source(str(tmp_path / name))))


def test_a_named_column_is_taken_at_its_word(texts):
    content = parquet(text=["a", None], content=["b", "c"])
    assert texts("a.parquet", content, columns={"text": "text"}) == ["a", None]


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("a.csv", "Our titles,\n\nid,text\n1,a\n", "1 line above it"),
        ("a.jsonl", '{"text": "a"}\n{}', "line 2 is an empty record"),
        ("a.json", '{"x": [{"text": "a"}], "y": [{"txt": "b"}]}', "not those under 'y'"),
        ("a.xlsx", workbook(Notes=[["By", "me"]], Data=[["text"], ["a"]]), "and not 'Notes'"),
    ],
    ids=lambda value: value[-12:] if isinstance(value, str) else "",
)
def test_what_is_passed_over_in_a_file_is_told(texts, name, content, told):
    with collecting() as notices:
        assert texts(name, content) == ["a"]
    assert [told in note for note in notices.notes()] == [True]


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
