import json
import os
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evalray.data import Source, UnknownColumnError, Work, as_documents, read_documents, read_works
from evalray.data.notices import collecting
from evalray.errors import InputError
from tests.data.making import archive, pdf, workbook

SHELF = {"poems/a.txt": "Tide", "poems/b.txt": "Reed", "books/a.txt": "Ferry"}
GUTENBERG = (
    "The Project Gutenberg eBook of The Ferry\n\nTitle: The Ferry\n       and Other Tales\n"
    "Author: Ada Reed\n        Translator: Tom Mole\n\n"
    "*** START OF THE PROJECT GUTENBERG EBOOK THE FERRY ***\nTitle: not this\nIt sailed."
)


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Save files far enough down that no other test's tables lie beside them."""
    home = tmp_path / "disk" / "home"
    home.mkdir(parents=True)
    monkeypatch.chdir(home)

    def save(files, folder="cat"):
        for name, content in files.items():
            path = home / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)

    return save


def works(location, slots=(), titles=None, **columns):
    """Also checks that a blocklist would be built from the same texts."""
    source = Source(location, columns)
    found = list(read_works(source, slots, titles))
    documents = read_documents(as_documents(source, titles), nullable=True)
    assert [(w.id, w.text) for w in found if not w.problem] == [(d.id, d.text) for d in documents]
    assert len({work.id for work in found}) == len(found)
    return found


def titles_of(*args, **options):
    return {w.id: (w.title, w.problem) if w.problem else w.title for w in works(*args, **options)}


def notes_of(*args, **options):
    with collecting() as notices:
        list(read_works(Source(*args), **options))
    return notices.notes()


def table(*lines):
    return "file,title\n" + "".join(f"{path},{title}\n" for path, title in lines)


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_rows_have_titles_under_their_usual_names(save):
    save({"w.csv": 'ID,Book Title,Authors,Category,Text\n7," The\nFerry ",Ada,sea,Hi\n8, ,,, \n'})
    assert works("cat/w.csv") == [
        Work("7", "Hi", "The Ferry", "Ada", "sea"),
        Work("8", "", problem="its text is empty"),
    ]


def test_naming_a_title_does_not_change_which_column_is_the_text(save):
    save({"w.csv": "content,body\nFirst,Second\n"})
    assert works("cat/w.csv", ["text", "body"], title="content") == [
        Work("0", "First", "First", columns={"text": "First", "body": "Second"})
    ]


@pytest.mark.parametrize("name", ["w.jsonl", "w.csv", "w.parquet"])
def test_lists_become_readable_text(save, name):
    record = {"text": "Hi", "cast": ["Ada", "Tom"], "events": ["It sails.", "It sinks."], "n": 3}
    save({"w.jsonl": jsonl(record)})
    save({"w.csv": "text,cast,events,n\nHi,\"['Ada', 'Tom']\",['It sails.' 'It sinks.'],3\n"})
    pq.write_table(pa.Table.from_pylist([record]), "cat/w.parquet")
    (work,) = works(f"cat/{name}", ["Cast", "events", "n"])
    assert work.columns == {"Cast": "Ada, Tom", "events": "It sails. It sinks.", "n": "3"}


def test_a_key_may_first_appear_far_down(save):
    last = {"text": "Hi", "authors": [{"name": "Reed, A."}, {"name": "Mole"}], "question": "Why?"}
    save({"w.jsonl": jsonl(*[{"text": "Hi"}] * 50, {"text": None}, last)})
    *_, null, work = works("cat/w.jsonl", ["question"])
    assert null.problem == "its text is empty"
    assert (work.author, work.columns) == ("Reed, A.; Mole", {"question": "Why?"})


def test_an_unknown_column_is_refused_before_the_first_work(save):
    save({"w.csv": "text,events\nHi,\n"} | SHELF)
    with pytest.raises(UnknownColumnError, match=r"mean 'events'.*'events', 'text'") as caught:
        next(read_works(Source("cat/w.csv"), ["evnts"]))
    assert caught.value.column == "evnts"
    with pytest.raises(UnknownColumnError, match="--titles"):
        works("cat/poems", ["events"])
    with pytest.raises(InputError, match="no column 'Name'"):
        works("cat/w.csv", title="Name")
    with pytest.raises(InputError, match="Did you mean 'title'"):
        works("cat/w.csv", titel="events")
    assert works("cat/w.csv", ["events"]) == [Work("0", "Hi")]


def test_rows_join_a_table_by_id(save):
    save(
        {"w.csv": "isbn,text,author\n7,Hi,Ada\n8,Ho,Bo\n", "t.csv": "id,title\n7.0,Tide\n9,Reed\n"}
    )
    assert works("cat", titles="cat/t.csv", id="isbn") == [
        Work("7", "Hi", "Tide", "Ada"),
        Work("8", "Ho", author="Bo"),
    ]
    with pytest.raises(InputError, match="has no id by which"):
        works("cat/w.csv", titles="cat/t.csv")
    with pytest.raises(InputError, match="lists no id of the data: it has '7'"):
        works("cat/w.csv", titles="cat/t.csv", id="author")


SPELLINGS = {
    "plain": lambda path: path,
    "dotted": lambda path: f"./{path}",
    "backslashes": lambda path: path.replace("/", "\\"),
    "capitals": str.upper,
    "from above": lambda path: f"cat/{path}",
    "another machine": lambda path: "C:\\Users\\Ada\\Export\\" + path.replace("/", "\\"),
    "this machine": lambda path: Path("cat", path).absolute(),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize("place", ["cat", "downloads"])
def test_a_table_gives_each_file_its_own_title_however_paths_are_spelt(save, spell, place):
    chance = random.Random(0)
    paths = [f"{folder}/{name}.txt" for folder in ("poems", "books", "plays") for name in "abcd"]
    for _ in range(5):
        present = {"poems/a.txt", "poems/b.txt", *chance.sample(paths[:8], 3)}
        listed = {"poems/a.txt", "poems/b.txt", *chance.sample(paths, 7)}
        for old in Path("cat").glob("*/*.txt"):
            old.unlink()
        save(dict.fromkeys(present, "Hi"))
        save({"titles.csv": table(*((spell(path), path) for path in sorted(listed)))}, place)
        asked = None if place == "cat" else f"{place}/titles.csv"
        for location, start in [
            ("cat", ""),
            ("cat/poems", "poems/"),
            ("cat/poems/*.txt", "poems/"),
        ]:
            expected = dict.fromkeys(present) | {
                path: path if path in present else (path, "its file is absent") for path in listed
            }
            found = titles_of(location, titles=asked)
            assert {start + name.lower(): title for name, title in found.items()} == {
                path: title for path, title in expected.items() if path.startswith(start)
            }


def test_bare_names_are_used_where_they_fit_one_file(save):
    lines = [("a.txt", "Either"), ("B", "Reed"), ("c.txt", "Book"), ("gone.txt", "Gone")]
    save(SHELF | {"books/c.txt": "Hi", "titles.csv": table(*lines)})
    gone = ("Gone", "its file is absent")
    assert titles_of("cat/poems") == {"a.txt": None, "b.txt": "Reed", "gone.txt": gone}
    assert titles_of("cat/poems/b.txt") == {"b.txt": "Reed"}
    assert titles_of("cat/poems", titles="cat/titles.csv")["a.txt"] == "Either"
    unclear, used = notes_of("cat")
    assert unclear.startswith("titles.csv, row 2 is not used")
    assert used == "Titles come from titles.csv, which lists 2 of 4 files."


def test_a_line_about_another_folder_gives_no_title(save):
    save(SHELF | {"titles.csv": table(("books/a.txt", "Ferry"), ("plays/b.txt", "Play"))})
    assert titles_of("cat/poems") == {"a.txt": None, "b.txt": None}
    assert notes_of("cat/poems") == []


def test_repeated_lines_must_agree(save):
    lines = [("poems/a.txt", "Tide"), ("poems\\A.txt", "tide"), ("b.txt", "One"), ("b.txt", "Two")]
    save(SHELF | {"titles.csv": table(*lines, ("poems/x.txt", "X"), ("poems/X.txt", "X"))})
    gone = ("X", "its file is absent")
    assert titles_of("cat/poems") == {"a.txt": "Tide", "b.txt": None, "x.txt": gone}
    assert "row 4 and another in ../titles.csv, row 5" in notes_of("cat/poems")[-1]


def test_listed_files_that_give_no_text_say_why(save):
    listing = table(("a.txt", "A"), ("b.txt", "B"), ("c.png", "C"), ("e\u0301.txt", "E"))
    save({"a.txt": "Hi", "b.txt": "\n", "c.png": "?", "é.txt": "Hi", "titles.csv": listing})
    assert titles_of("cat") == {
        "a.txt": "A",
        "b.txt": ("B", "its text is empty"),
        "é.txt": "E",
        "c.png": ("C", "its file is not read"),
    }
    assert "c.png" not in titles_of("cat/*.txt")
    assert titles_of("cat/[aé].txt", id="") == {"0": "A", "1": "E"}


def test_every_sheet_that_lists_files_is_read(save):
    head = ["File Name", "Title", "Author", "Collection", "Year"]
    book = workbook(
        Notes=[["Ask Ada"]],
        Poems=[["Our poems"], head, ["poems/a.txt", 1984, "#N/A", "verse", 1901]],
        Books=[head, ["books/a.txt", "Ferry", "Ada"]],
    )
    save(SHELF | {"list.xlsx": book})
    assert works("cat", ["year"])[:2] == [
        Work("books/a.txt", "Ferry", "Ferry", "Ada"),
        Work("poems/a.txt", "Tide", "1984", None, "verse", {"year": "1901"}),
    ]


def test_the_columns_of_a_table_may_be_named(save):
    save({"a.txt": "Hi", "t.csv": "Datei;Titel\na.txt;Flut\n"})
    assert titles_of("cat", titles="cat/t.csv", file="Datei", title="Titel") == {"a.txt": "Flut"}
    with pytest.raises(InputError, match="--column file=NAME"):
        works("cat", titles="cat/t.csv")
    with pytest.raises(InputError, match="--column title=NAME"):
        works("cat", titles="cat/t.csv", file="Datei")


@pytest.mark.parametrize(
    ("titles", "message"),
    [
        ("cat/titels.csv", "Did you mean 'titles.csv'"),
        ("nobody/nothing", "There is no file"),
        ("cat/books", "is not one file"),
        ("cat/titles.csv", "lists no file of the data: it has 'z.txt'"),
    ],
)
def test_a_table_that_was_asked_for_must_fit(save, titles, message):
    save(SHELF | {"titles.csv": table(("z.txt", "Z"))})
    with pytest.raises(InputError, match=message):
        works("cat/poems", titles=titles)


@pytest.mark.parametrize(
    "content",
    [
        {"x.xlsx": b"PK\x03\x04 cut short"},
        {"x.json": "{broken"},
        {"x.csv": "Umsätze\n\nmonth;sum\nMärz;1\n".encode("cp1252")},
        {"x.csv": "file,bytes\npoems/a.txt,4\npoems/gone.txt,1\n"},
    ],
)
def test_other_tables_are_passed_over(save, content):
    save(SHELF | content)
    assert notes_of("cat/poems") == []
    assert titles_of("cat") == dict.fromkeys(SHELF)
    assert notes_of("cat")[-1].startswith("Not read: 1 file beside the texts")
    save({"more.csv": "text\nHi\n"})
    with pytest.raises(InputError, match="both tables"):
        works("cat")


def test_a_table_without_titles_says_so(save):
    save(SHELF | {"list.csv": "file,name,author\npoems/a.txt,Tide,Ada\n"})
    assert works("cat/poems")[0] == Work("a.txt", "Tide", None, "Ada")
    assert notes_of("cat/poems")[0].startswith("../list.csv lists 1 of 2 files, but no titles.")


def test_a_broken_table_of_titles_is_named(save):
    save(SHELF | {"list.csv": 'file,title\npoems/a.txt,"Tide\n'})
    assert titles_of("cat/poems") == {"a.txt": None, "b.txt": None}
    assert notes_of("cat/poems")[0].startswith("No titles are taken from ../list.csv.")


def test_a_large_table_is_read_only_when_asked_for(save):
    save(SHELF | {"titles.json": json.dumps([{"file": "b.txt", "title": "Reed"}]) + " " * 2**20})
    assert notes_of("cat/poems")[0].startswith("titles.json is too large")
    assert titles_of("cat/poems", titles="cat/titles.json")["b.txt"] == "Reed"


def test_a_table_far_above_must_give_folders(save):
    save(SHELF)
    save({"titles.csv": table(("b.txt", "Far"), ("cat/poems/a.txt", "Tide"))}, ".")
    assert titles_of("cat/poems") == {"a.txt": "Tide", "b.txt": None}


def test_a_table_in_an_object_store(save):
    import fsspec

    store = fsspec.filesystem("memory")
    listing = table(("poems/a.txt", "Tide"), ("poems/c.txt", "Gone"), ("books/a.txt", "Ferry"))
    store.pipe({f"/works/{k}": v.encode() for k, v in (SHELF | {"t.csv": listing}).items()})
    try:
        assert titles_of("memory://works")["poems/a.txt"] == "Tide"
        assert titles_of("memory://works/poems/*.txt", titles="memory://works/t.csv") == {
            "a.txt": "Tide",
            "b.txt": None,
            "c.txt": ("Gone", "its file is absent"),
        }
    finally:
        store.rm("/works", recursive=True)


def pdf_with(title, author, lines=("It sailed.",)):
    page = [(800 - 14 * number, line) for number, line in enumerate(lines)]
    content = pdf([page], "/Info 99 0 R")
    info = f"99 0 obj\n<</Title ({title}) /Author ({author})>>\nendobj\ntrailer"
    return content.replace(b"trailer", info.encode())


def docx_with(core):
    body = "<w:body><w:p><w:r><w:t>It sailed.</w:t></w:r></w:p></w:body>"
    word = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    text = f'<w:document xmlns:w="{word}">{body}</w:document>'
    return archive({"word/document.xml": text, "docProps/core.xml": core})


EPUB = {
    "META-INF/container.xml": '<container><rootfile full-path="p.opf"/></container>',
    "p.opf": '<package xmlns:dc="dc" xmlns:opf="http://www.idpf.org/2007/opf"><metadata>'
    '<dc:title>The Ferry</dc:title><dc:creator>Ada</dc:creator><dc:creator id="t">Tom</dc:creator>'
    '<meta refines="#t" property="role">trl</meta><dc:creator opf:role="ill">Ivy</dc:creator>'
    '<dc:creator opf:role="aut">Bo</dc:creator></metadata><manifest>'
    '<item id="c" href="c.html" media-type="text/html"/></manifest>'
    '<spine><itemref idref="c"/></spine></package>',
    "c.html": "<p>It sailed.</p>",
}
PAGE = '<title>Tide &amp; Reed</title><meta name="Author" content="Ada"><p>It sailed.'
OWN = {
    "a.pdf": (pdf_with("The Ferry", "Ada Reed"), "The Ferry", "Ada Reed"),
    "junk.pdf": (pdf_with("Microsoft Word - x.doc", "unknown"), None, None),
    "final_v2.pdf": (pdf_with("final_v2", "Windows User"), None, None),
    "Emma.pdf": (pdf_with("Emma", ""), "Emma", None),
    "typed.pdf": (
        pdf_with("Scan", "Chuck", GUTENBERG.replace("\n       and", " and").split("\n")),
        "The Ferry and Other Tales",
        "Ada Reed",
    ),
    "a.epub": (archive(EPUB), "The Ferry", "Ada, Bo"),
    "a.docx": (docx_with("<p><title>Tide</title><creator>Ada</creator></p>"), "Tide", "Ada"),
    "junk.docx": (
        docx_with("<p><title>Word Document</title><creator>python-docx</creator></p>"),
        None,
        None,
    ),
    "broken.docx": (docx_with("<p"), None, None),
    "a.html": (PAGE, "Tide & Reed", "Ada"),
    "site.html": (f'<meta property="og:title" content="Tide">{PAGE}', "Tide", "Ada"),
    "junk.html": ("<title>Untitled Document</title>It sailed.", None, None),
    "a.txt": (GUTENBERG, "The Ferry and Other Tales", "Ada Reed"),
    "The Ferry.txt": ("Title: a line of the story", None, None),
}


@pytest.mark.parametrize("name", OWN)
def test_a_document_states_its_own_title(save, name):
    content, title, author = OWN[name]
    save({name: content})
    (work,) = works("cat")
    assert (work.title, work.author) == (title, author)


def test_the_table_comes_before_a_documents_own_title(save):
    save({"a.html": PAGE, "titles.csv": table(("a.html", "Listed"))})
    assert works("cat") == [Work("a.html", "It sailed.", "Listed", "Ada")]


def test_a_publishers_catalogue():
    folder = Path(os.environ.get("EVALRAY_TEST_DATA", ""), "works", "catalogue")
    if not folder.is_dir():
        pytest.skip("EVALRAY_TEST_DATA holds no works/")
    found = list(read_works(Source(str(folder / "books"))))
    assert [(work.id, work.title, work.author, work.problem) for work in found] == [
        ("alice.txt", "Alice's Adventures in Wonderland", "Lewis Carroll", None),
        ("pride-extract.docx", None, None, None),
        ("pride-vol2.epub", "Pride and Prejudice, vol 2", "Jane Austen", None),
        ("pride.pdf", "Pride and Prejudice", "Jane Austen", None),
        ("two-cities.txt", "A Tale of Two Cities", "Charles Dickens", "its file is absent"),
    ]
