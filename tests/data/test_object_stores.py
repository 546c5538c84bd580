import fsspec
import pytest

from evalray.data import Document, Source, list_files, read_documents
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


def test_unknown_store():
    with pytest.raises(InputError, match="Cannot read nowhere://x"):
        list(read_documents(Source("nowhere://user:hunter2@x")))
