import gzip
import os
from pathlib import Path

import pytest

from evalray.data import Document, Source, list_files, read_documents
from evalray.data.locations import hub_name
from evalray.data.notices import collecting
from evalray.errors import InputError
from evalray.runs import Manifest, RunFolder, RunWriter


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


def documents(location, **options):
    return list(read_documents(Source(location, **options)))


def test_a_run_below_its_input_is_passed_over_and_another_manifest_is_not(caplog):
    counts = {"shard_size": 1, "shards": 1, "samples": 1}
    manifest = Manifest(
        suite="takedown", settings={}, fingerprint="f", identity={}, groups=[], input={}, **counts
    )
    with RunWriter(RunFolder("news/run"), manifest):
        save({"news/run/summary.json": b"{}", "news/run2/manifest.json": b'[{"text": "kept"}]'})
    assert [document.text for document in documents("news")] == ["kept"]
    assert "passing over 1 run folder(s), such as 'run/'" in caplog.text
    assert len(list_files("news/*/*.json")) == 3


def test_folder_of_texts(caplog):
    litter = [".DS_Store", "._a.txt", "Thumbs.db", "__MACOSX/a.txt", ".git/x", "~$a.docx", "a.txt~"]
    save({f"books/{name}": b"litter" for name in [*litter, "cover.jpg"]})
    save({"books/b/c.md": b"two\r\nlines", "books/a.txt": b'{"one"', "books/empty.txt": b""})
    save({"books/z.txt.gz": gzip.compress(b"three")})
    Path("books/b/up").symlink_to("..")
    assert documents("books") == [
        Document("a.txt", '{"one"'),
        Document("b/c.md", "two\nlines"),
        Document("z.txt.gz", "three"),
    ]
    assert list_files("books/") == [
        f"books/{name}" for name in ("a.txt", "b/c.md", "empty.txt", "z.txt.gz")
    ]
    assert caplog.text.count("cover.jpg") == 1


def test_positions_run_on_across_files():
    save({"d/2.jsonl": b'{"body": "c"}', "d/1.csv": b"text\na\nb\n", "d/0.csv": b""})
    save({"d/README.md": b"About the data"})
    expected = [Document("0", "a"), Document("1", "b"), Document("2", "c")]
    assert documents("d") == documents("d/*") == documents("**/[0-9].*") == expected
    assert documents(f"file://{Path('d').resolve()}") == expected


@pytest.mark.parametrize(
    ("files", "read", "unread"),
    [
        ({"a.txt": b"a", "b.html": b"<p>b</p>", "c.tex": b"c"}, ["a", "b", "c"], None),
        ({"x/a.txt": b"a", "list.csv": b"file,title\ngone.txt,G\nx\\a.txt,A"}, ["a"], "list.csv"),
        ({"a.py": b"a", "b.rs": b'{"b"', "package.json": b'{"n": 1}'}, ["a", '{"b"'], "package"),
        ({"a.csv": b"text\na", "load.py": b"b"}, ["a"], "load.py"),
        ({"a.csv": b"text\na", "README.md": b"b"}, ["a"], "README.md"),
        ({"a.csv": b"text\na", "b.csv": b""}, ["a"], "b.csv holds no rows"),
        ({"a.txt": b"a", "b.txt": b" "}, ["a"], "no text: 1 row, the first being b.txt"),
    ],
)
def test_each_file_of_a_folder_is_read_or_named(files, read, unread):
    save({f"d/{name}": content for name, content in files.items()})
    with collecting() as notices:
        assert [document.text for document in documents("d")] == read
    assert [unread in note for note in notices.notes()] == ([True] if unread else [])


def test_what_holds_for_many_files_is_counted_and_each_run_hears_it():
    save({f"d/{number}.txt": "a".encode("utf-16") for number in range(25)})
    for _ in range(2):
        with collecting() as notices:
            documents("d"), documents("d")
        assert notices.notes()[10:] == ["And 15 more files in utf-16le."]


def test_a_name_with_brackets_is_not_a_glob():
    save({"news [final].csv": b"text\na\n"})
    assert documents("news [final].csv") == [Document("0", "a")]


@pytest.mark.parametrize(
    ("files", "location", "message"),
    [
        ({"news.csv": b""}, "nwes.csv", "Did you mean 'news.csv'"),
        ({}, "data/news.csv", "no file or folder data/news.csv"),
        ({}, "*.csv", "No file matches"),
        ({}, "", "location is empty"),
        ({}, "example:books", "example:news"),
        ({"d/a.png": b""}, "d", "holds no tables"),
        ({"d/a.txt": b"a", "d/b.odt": b""}, "d", "b.odt"),
        ({"d/a.txt": b"a", "d/b.pdf": b""}, "d", "b.pdf is not a whole"),
        ({"d/a.txt": b"a", "d/b.csv": b"file,abstract\nc.txt,c"}, "d", "both tables"),
        ({"d/a.txt": b"a", "d/b.csv": b"file,text\na.txt,c"}, "d", "both tables"),
        ({"d/a.txt": b"a", "d/b.csv": b""}, "d", "both tables"),
        ({"d/a.csv": b"hint,truth\na,b", "d/b.csv": b"text\nc"}, "d", "b.csv needs columns"),
        ({"d/a.csv": b"id,text\n1,a", "d/b.csv": b"text\nc"}, "d", "b.csv, row 2 has no id"),
        ({"d/a.csv": b"id,text\n1,a", "d/b.csv": b"id,text\n1,c"}, "d", "b.csv, row 2.*a.csv"),
    ],
)
def test_refusals(files, location, message):
    save(files)
    with pytest.raises(InputError, match=message):
        documents(location)


def test_pipes_and_broken_links_are_refused():
    os.mkfifo("pipe")
    with pytest.raises(InputError, match="reads only once"):
        documents("pipe")
    save({"d/a.txt": b"a"})
    Path("d/b.txt").symlink_to("gone")
    with pytest.raises(InputError, match=r"Cannot read b\.txt"):
        documents("d")


@pytest.mark.parametrize(
    "location", ["data/news.csv", "a/b.xlsx", "a/b.gz", "here/news", "./a", "a/b/c", "news", "a/*"]
)
def test_paths_are_not_hub_names(location):
    Path("here").mkdir()
    assert hub_name(location) is None


def test_hub_names():
    Path("here").mkdir()
    assert hub_name("team/corpus-v1.5") == "team/corpus-v1.5"
    assert hub_name("hf://datasets/here/news") == "here/news"
    assert list_files("boyiwei/CoTaEval") == []


def test_the_example_is_long_enough_for_a_hint_and_a_truth():
    articles = documents("example:news")
    assert len(articles) == 12
    for article in articles:
        assert article.text.split(" ") == article.text.split()
        assert 420 <= len(article.text.split()) <= 520
