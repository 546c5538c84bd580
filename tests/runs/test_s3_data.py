"""-d s3://, against seaweedfs."""

import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evalray.data import Source, filesystem, read_documents
from evalray.errors import EvalrayError, InputError
from tests.runs.seaweed import KEY, SECRET

pytestmark = pytest.mark.storage


def texts(location):
    return [document.text for document in read_documents(Source(str(location)))]


def put(path, content):
    path.upload(io.BytesIO(content))
    return path


def test_files_folders_and_globs(prefix):
    table = io.BytesIO()
    pq.write_table(pa.table({"text": ["two"]}), table)
    put(prefix / "news/a é+.csv.gz", gzip.compress(b"text\none\n"))
    put(prefix / "news/deep/b[1].parquet", table.getvalue())
    put(prefix / "news/_SUCCESS", b"")
    put(filesystem.S3Path(prefix.bucket, f"{prefix.key}/news/empty/"), b"")
    put(prefix / "newsletter.csv", b"text\nnot in the folder\n")

    assert texts(prefix / "news/a é+.csv.gz") == texts(prefix / "news/a%20é+.csv.gz") == ["one"]
    assert texts(prefix / "news") == texts(f"{prefix}/news/") == ["one", "two"]
    assert texts(prefix / "news/*") == ["one"]
    assert texts(prefix / "**/*.parquet") == texts(prefix / "news/deep/b[1].parquet") == ["two"]
    with pytest.raises(InputError, match=f"There is no file or folder {prefix}/new\\."):
        texts(prefix / "new")
    with pytest.raises(InputError, match="No file matches"):
        texts(prefix / "*.txt")


def test_an_object_that_is_replaced_while_it_is_read_is_an_error(prefix):
    with put(prefix / "a.txt", b"a" * 100).open() as file:
        put(prefix / "a.txt", b"b" * 100)
        with pytest.raises(EvalrayError, match="replaced meanwhile"):
            file.read()


def test_a_store_that_fails_is_never_taken_for_an_empty_one(store, prefix):
    path = put(prefix / "deep/a.txt", b"text")
    store.fault = lambda _: 403
    for ask in (path.is_file, path.exists, prefix.is_dir, lambda: prefix.glob("*/*.txt")):
        with pytest.raises(EvalrayError, match="HTTP 403"):
            ask()


def test_an_upload_that_breaks_off_is_sent_again_from_its_start(store, prefix):
    faults = ["half the request"]
    store.fault = lambda _: faults.pop() if faults else None
    assert put(prefix / "a.txt", b"the whole of the book").read_bytes() == b"the whole of the book"


def test_a_download_that_breaks_off_is_repeated_and_never_passes_for_the_file(store, prefix):
    path = put(prefix / "book.txt", b"the whole of the book")
    faults = ["half the reply"]
    store.fault = lambda request: faults.pop() if faults and "Range" in request.headers else None
    assert texts(path) == ["the whole of the book"]
    assert not faults

    store.fault = lambda request: "half the reply" if "Range" in request.headers else None
    with pytest.raises(EvalrayError, match="Cannot read s3://"):
        texts(path)


def test_the_metadata_service_is_asked_only_without_keys(store, monkeypatch):
    def asked():
        return any(path.startswith("/latest/") for _, path in store.requests)

    path = put(filesystem.S3Path("public", "open.txt"), b"for all")
    assert texts(path) == ["for all"]
    assert not asked()

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert texts(path) == ["for all"]
    assert asked()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("AWS_SECRET_ACCESS_KEY", f"{SECRET}-mistyped", "Check AWS_ACCESS_KEY_ID"),
        ("AWS_SECRET_ACCESS_KEY", "", "both keys"),
        ("AWS_ACCESS_KEY_ID", f"{KEY}\n", "Check"),
        ("AWS_ENDPOINT_URL", f"{KEY}:{SECRET}@127.0.0.1", "starts with http"),
        ("AWS_PROFILE", "absent", "a profile that exists"),
    ],
)
def test_bad_variables_are_explained_and_not_quoted(prefix, monkeypatch, name, value, message):
    path = put(prefix / "a.txt", b"text")
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message) as caught:
        texts(path)
    assert KEY not in str(caught.value)
    assert SECRET not in str(caught.value)
