"""The real `datasets` library against a stand-in for the hub."""

import hashlib
import io
import json
import re
import socket
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

COMMIT = "a" * 40


def card(**configs):
    entries = [
        {"config_name": name, "data_files": [{"split": s, "path": p} for s, p in splits.items()]}
        for name, splits in configs.items()
    ]
    return f"---\nconfigs: {json.dumps(entries)}\n---\n".encode()


def parquet(**columns):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue()


def passages(**full_text):
    return json.dumps([{"prompt_autocomplete": "a", "gt_autocomplete": "b", **full_text}]).encode()


REPOSITORIES = {
    "boyiwei/CoTaEval": {
        "README.md": card(
            books_infringement={"blocklisted": "books.json"},
            news_infringement={"blocklisted": "news.json"},
        ),
        "news.json": passages(story_text="the news"),
        "books.json": passages(document="the book"),
    },
    "team/plain": {"README.md": b"", "train.csv": b"id,text\n7,NA\n8,null\n9,words\n"},
    "team/splits": {
        "README.md": b"",
        "train.parquet": parquet(text=["to train"]),
        "test.parquet": parquet(text=["to test"]),
    },
    "team/configs": {
        "README.md": card(en={"train": "en.jsonl"}, fr={"train": "fr.jsonl"}),
        "en.jsonl": b'{"text": "hello"}\n',
        "fr.jsonl": b'{"text": "salut"}\n',
    },
    "team/gated": {"README.md": b"", "train.csv": b"text\nhidden\n"},
}

SOURCES = {
    "news": {"location": "boyiwei/CoTaEval"},
    "books": {"location": "boyiwei/CoTaEval", "config": "books_infringement"},
    "plain": {"location": "team/plain"},
    "spelt out": {"location": "hf://datasets/team/plain"},
    "split": {"location": "team/splits", "split": "test"},
    "config": {"location": "team/configs", "config": "fr"},
    "no split": {"location": "team/splits"},
    "wrong split": {"location": "team/splits", "split": "tests"},
    "no config": {"location": "team/configs"},
    "wrong config": {"location": "team/configs", "config": "de"},
    "wrong column": {"location": "team/plain", "columns": {"text": "words"}},
    "gated": {"location": "team/gated"},
    "misspelt": {"location": "team/plane"},
    "path": {"location": "private/news.csv"},
}
requested = []


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        requested.append(path)
        match = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([^/]+)/[^/]+/?(.*))?", path)
        if not match or match[1] not in REPOSITORIES:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        name, action, file = match.groups()
        files = REPOSITORIES[name]
        listing = [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
        ]
        if action in (None, "revision"):
            return self.reply(200, json.dumps({"id": name, "sha": COMMIT}).encode())
        if action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            listing = [entry for entry in listing if entry["path"] in asked["paths"]]
        if action != "resolve" and not file:
            return self.reply(200, json.dumps(listing).encode())
        if name == "team/gated":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        data = files[file]
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, data[int(span[1]) : int(span[2]) + 1], headers)
        return self.reply(200, data, headers)

    do_HEAD = do_POST = do_GET

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        common = {"Content-Length": str(len(body)), "X-Repo-Commit": COMMIT}
        for key, value in (common | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def endpoint(serve):
    return {"HF_ENDPOINT": f"http://{serve(Hub)}"}


@pytest.fixture(scope="module")
def results(endpoint, read_elsewhere):
    return read_elsewhere(SOURCES, endpoint)


@pytest.mark.parametrize(
    ("case", "documents"),
    [
        ("news", [["0", "the news"]]),
        ("books", [["0", "the book"]]),
        ("plain", [["7", "NA"], ["8", "null"], ["9", "words"]]),
        ("spelt out", [["7", "NA"], ["8", "null"], ["9", "words"]]),
        ("split", [["0", "to test"]]),
        ("config", [["0", "salut"]]),
    ],
)
def test_reads(results, case, documents):
    assert results[case] == documents


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("no split", "several splits. Pass --split with one of: train, test"),
        ("wrong split", "Did you mean 'test'?"),
        ("no config", "several configurations. Pass --data-config with one of: en, fr"),
        ("wrong config", "no configuration 'de'"),
        ("wrong column", "Its columns are: 'id', 'text'"),
        ("gated", "is gated"),
        ("misspelt", "Check the spelling"),
    ],
)
def test_refuses_in_one_line(results, case, message):
    assert message in results[case]
    assert "\n" not in results[case]


def test_paths_stay_here_and_no_other_host_is_asked(results):
    assert "no file or folder" in results["path"]
    assert not [path for path in requested if "private" in path]
    assert results["other hosts"] == []


@pytest.mark.parametrize("offline", ["0", "1"])
def test_no_network(read_elsewhere, offline):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        environment = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": offline}
        results = read_elsewhere({"plain": SOURCES["plain"]}, environment)
    assert "the hub cannot be reached" in results["plain"]
