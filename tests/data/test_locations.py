import gzip
import os
from pathlib import Path

import pytest

from evalray.data import Document, Source, list_files, read_documents
from evalray.data.locations import hub_name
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
        ({"d/a.png": b""}, "d", "holds no CSV"),
        ({"d/a.txt": b"a", "d/b.pdf": b""}, "d", "b.pdf"),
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
