import fsspec
import pytest

from evalray.data import Document, Source, list_files, read_documents
from evalray.data.filesystem import _s3
from evalray.errors import InputError


@pytest.mark.parametrize("url", ["s3://key:hunter2@bucket/a.csv", "s3://bucket/a.csv?key=hunter2"])
def test_keys_in_an_s3_address_are_refused_and_not_repeated(url):
    with pytest.raises(InputError, match="AWS_ACCESS_KEY_ID") as caught:
        list(read_documents(Source(url)))
    assert "hunter2" not in str(caught.value)


def test_a_store_that_fsspec_provides():
    store = fsspec.filesystem("memory")
    store.pipe({"/books/b/2.txt": b"two", "/books/a.txt": b"one", "/books/.DS_Store": b"\0"})
    try:
        documents = list(read_documents(Source("memory://books")))
    finally:
        store.rm("/books", recursive=True)
    assert documents == [Document("a.txt", "one"), Document("b/2.txt", "two")]
    assert list_files("memory://books") == []


@pytest.mark.parametrize(
    ("url", "texts"), [("books", "abc"), ("books/**/*.txt", "abc"), ("books/*/*.txt", "b")]
)
def test_a_folder_that_fails_to_list_is_never_passed_over(monkeypatch, url, texts):
    def failing(self, path, **options):
        if path.endswith("/in"):
            raise ConnectionError("The store is down.")
        return ls(self, path, **options)

    store = fsspec.filesystem("memory")
    store.pipe({"/books/a.txt": b"a", "/books/in/b.txt": b"b", "/books/in/deep/c.txt": b"c"})
    ls, source = type(store).ls, Source(f"memory://{url}")
    try:
        assert "".join(document.text for document in read_documents(source)) == texts
        monkeypatch.setattr(type(store), "ls", failing)
        with pytest.raises(InputError, match="The store is down"):
            list(read_documents(source))
    finally:
        monkeypatch.undo()
        store.rm("/books", recursive=True)


def test_only_the_aws_variables_say_where_s3_is(monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": "http://127.0.0.1:2"})
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    # Making the client sends nothing.
    assert _s3().s3.meta.endpoint_url == "http://127.0.0.1:1"


def test_unknown_store():
    with pytest.raises(InputError, match="Cannot read nowhere://x"):
        list(read_documents(Source("nowhere://user:hunter2@x")))
