import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evalray.errors import InputError


@pytest.mark.parametrize(
    "content",
    [
        'text,n\n"a, b",1\nNA,2\n',
        'text,n\r\n"a, b",1\r\nNA,2',
        'text,n\r"a, b",1\rNA,2\r',
        "text;n\na, b;1\nNA;2\n",
        "text\tn\na, b\t1\nNA\t2\n",
        "sep=;\ntext;n\na, b;1\nNA;2\n",
        'Our articles\nExported:,today,\n\nn,text,m\n1,"a, b",1\n2,NA,2\n',
        'Content,\nText,n\n"a, b",1\nNA,2\n',
        '\n,\n TEXT , N \n\n"a, b",1\n,\n  \nNA,2\n,\n',
        'n, "Story Text"\n1, "a, b"\n2, NA\n',
        'text,n,,\n"a, b",1\nNA,2,,,\n',
        ',text\n5,"a, b"\n6,NA\n',
        'text,n\n"a, b",1\ntext,n\nNA,2\n',
        "text\na, b\nNA\n",
        "```csv\ntext\na, b\nNA\n```\n",
        'Our articles\ntext\n"a, b"\nNA\n',
    ],
)
def test_messy_files_read_like_the_clean_one(read, content):
    rows = read("news.csv", content)
    assert [(row.id, row.values["text"]) for row in rows] == [("0", "a, b"), ("1", "NA")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\n1,a\n2,b, c\n", "row 3 has 3 cell"),
        ('id,text\n1,"a\nb"\n2\n', r"row 3 \(line 4\) has 1 cell"),
        ('id,text\n1,a\n2,"b\n3,c\n', "row 3 has a quote"),
        ('id,text\n1,"a\n2,"b"\n', "row 2 has a quote"),
        ('id\ttext\n1\t"a\n2\tb\n3\tc"\n', "row 2 has a quote"),
        ('id\ttext\n1\t"a\n', "row 2 has a quote"),
        ("kind,words\narticle,a\nbook,b\n", "'kind', 'words'"),
        (",kind\n0,article\n1,book\n", "'kind'"),
        ("Content\nkind,words\nbook,b\n", "'kind', 'words'"),
        ("text,Text\na,b\n", "2 columns for 'text'"),
        ("id,text\n", "holds no rows"),
    ],
)
def test_refusals(read, content, message):
    with pytest.raises(InputError, match=message):
        read("news.csv", content)


def test_tsv_that_never_quotes(texts):
    content = 'id\ttext\n1\t"Go," she said\n2\ta 12" record\n'
    assert texts("a.tsv", content) == ['"Go," she said', 'a 12" record']


def test_a_table_saved_as_txt(texts):
    assert texts("a.txt", "id\ttext\r\n1\ta\r\n".encode("utf-16")) == ["a"]
    assert texts("a.txt", "Content, he slept.\n") == ["Content, he slept.\n"]


@pytest.mark.parametrize(
    ("cell", "told"), [("#NAME?", "is #NAME?"), ("a" * 32_767, "has 32,767")], ids=["error", "cut"]
)
def test_a_cell_that_a_spreadsheet_spoilt_is_pointed_out_once(texts, caplog, cell, told):
    assert texts("a.csv", f"text,n\n#1,#REF!\n{cell},1\n{cell},2") == ["#1", cell, cell]
    (warning,) = caplog.messages
    assert warning.startswith(f"a.csv, row 3: 'text' {told}")


def test_book_length_cell(texts):
    book = 'A line, with "speech".\n' * 50_000
    assert texts("a.csv", 'text,n\n"' + book.replace('"', '""') + '",1\n') == [book]


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    cells=st.lists(st.just("a\0b") | st.text('ab ,;|\t\n"é\u2028'), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_reads_what_the_csv_module_writes(texts, cells, delimiter, quoting, encoding):
    sink = io.StringIO()
    rows = [("id", "text", "n"), *((n, cell, n) for n, cell in enumerate(cells))]
    csv.writer(sink, delimiter=delimiter, quoting=quoting).writerows(rows)
    assert texts("a.csv", sink.getvalue().encode(encoding)) == cells
