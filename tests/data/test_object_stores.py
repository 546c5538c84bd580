import gzip
import io
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from evalray.data import Document, Source, list_files, read_documents
from evalray.errors import InputError

PARQUET = io.BytesIO()
pq.write_table(pa.table({"text": ["two"]}), PARQUET)
OBJECTS = {"news/a.csv.gz": gzip.compress(b"text\none\n"), "news/b.parquet": PARQUET.getvalue()}


class Bucket(BaseHTTPRequestHandler):
    """Enough of S3 to list and read."""

    def do_GET(self):
        url = urlsplit(self.path)
        key = unquote(url.path).removeprefix("/bucket").lstrip("/")
        status, body, headers = 404, b"", {}
        if not key:
            prefix = parse_qs(url.query).get("prefix", [""])[0]
            entries = "".join(
                f"<Contents><Key>{name}</Key><Size>{len(data)}</Size></Contents>"
                for name, data in OBJECTS.items()
                if name.startswith(prefix)
            )
            entries += f"<KeyCount>{entries.count('<Key>')}</KeyCount>"
            status, body = 200, f"<ListBucketResult>{entries}</ListBucketResult>".encode()
        elif key in OBJECTS:
            status, body = 200, OBJECTS[key]
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                headers = {"Content-Range": f"bytes {span[1]}-{span[2]}/{len(body)}"}
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


def test_s3(serve, read_elsewhere):
    query = f"?endpoint_override={serve(Bucket)}&scheme=http&region=us-east-1"
    paths = {"file": "news/a.csv.gz", "folder": "news", "glob": "news/*.parquet", "none": "x.csv"}
    sources = {
        case: {"location": f"s3://key:hunter2@bucket/{path}{query}"} for case, path in paths.items()
    }
    results = read_elsewhere(sources, {"AWS_EC2_METADATA_DISABLED": "true"})
    assert results["file"] == [["0", "one"]]
    assert results["folder"] == [["0", "one"], ["1", "two"]]
    assert results["glob"] == [["0", "two"]]
    assert results["none"] == "There is no file or folder s3://bucket/x.csv."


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
