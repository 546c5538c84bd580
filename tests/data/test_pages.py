"""Nothing leaves loopback: names resolve from a table, and each connection goes to our server."""

import socket
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

import pytest

from evalray._util.files import cache_folder
from evalray.data import web
from evalray.data.web import PageError, download, is_public
from evalray.errors import InputError
from evalray.suites.conflicts.settings import ConflictsSettings
from evalray.suites.conflicts.suite import Selection

PUBLIC, PRIVATE = "93.184.216.34", "10.0.0.7"
ARTICLE = (
    "It was in the spring of that year that Inês took over the lamp, and she has kept it ever "
    "since, as all of those who live in the town will be glad to tell you if you should ask them "
    "about it when you are there for a day or two."
)
PAGE = f"<html><body><div><a href='/'>Home</a></div><p>{ARTICLE}</p></body></html>"


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        kind, _, rest = self.path[1:].partition("/")
        html = {"Content-Type": "text/html; charset=latin-1"}
        code, headers, body = {
            "article": (200, html, PAGE.encode("latin-1")),
            "to": (302, {"Location": unquote(rest)}, b""),
            "loop": (302, {"Location": "/loop"}, b""),
            "pdf": (200, {"Content-Type": "application/pdf"}, b"%PDF-"),
            "packed": (200, {**html, "Content-Encoding": "gzip"}, b""),
            "huge": (200, html, b" " * (web.MOST_BYTES + 1)),
            "short": (200, {**html, "Content-Length": "99"}, b"<p>"),
            "trickle": (200, html, b""),
        }.get(kind, (404, html, b""))
        self.send_response(code)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body)
            while kind == "trickle":
                self.wfile.write(b" ")
                time.sleep(0.01)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def port(serve):
    return int(serve(Site).rpartition(":")[2])


@pytest.fixture
def dialled(port, monkeypatch):
    """The addresses that were asked for. None is ever connected to."""
    answers = {"site.test": [PUBLIC], "inner.test": [PRIVATE], "mixed.test": [PUBLIC, PRIVATE]}
    fickle, addresses, resolve = iter([PUBLIC]), [], socket.getaddrinfo

    def look_up(host, service, **_):
        names = [next(fickle, PRIVATE)] if host == "fickle.test" else answers.get(host, [host])
        return [resolve(name, service, flags=socket.AI_NUMERICHOST)[0] for name in names]

    def connect(address, timeout):
        addresses.append(address[0])
        line = socket.socket()
        line.settimeout(timeout)
        line.connect(("127.0.0.1", port))
        return line

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(socket, "create_connection", connect)
    return addresses


def test_which_addresses_are_public():
    refused = """127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1
    192.0.0.100 :: ::1 fe80::1 fd00::1 ff02::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::1"""
    assert not any(map(is_public, refused.split()))
    assert all(map(is_public, [PUBLIC, "2606:2800:220:1::1", f"64:ff9b::{PUBLIC}"]))


@pytest.mark.parametrize("host", ["inner.test", "mixed.test", "127.0.0.1", "2130706433", "[::1]"])
def test_a_private_address_is_never_dialled_directly_or_by_redirect(host, dialled):
    for url in (f"http://{host}/article", f"http://site.test/to/http://{host}/article"):
        with pytest.raises(PageError, match="private address"):
            download(url)
    assert dialled == [PUBLIC]


def test_a_name_that_turns_private_is_dialled_only_as_it_was_checked(dialled):
    with pytest.raises(PageError, match="private address"):
        download("http://fickle.test/to//article")
    assert dialled == [PUBLIC]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://site.test/missing", "status 404"),
        ("http://site.test/loop", "redirect too often"),
        ("http://site.test/to/file:///nothing", "no web address"),
        ("http://site.test/pdf", "not text"),
        ("http://site.test/packed", "not text"),
        ("http://site.test/huge", "over 5 MiB"),
        ("http://site.test/short", "cut short"),
        ("https://site.test/article", "could not be reached"),
        ("http://[broken", "could not be reached"),
    ],
)
def test_what_is_not_a_page_says_why(url, message, dialled):
    with pytest.raises(PageError, match=message):
        download(url)


def test_a_page_that_never_ends_is_given_up(dialled):
    with pytest.raises(PageError, match="took too long"):
        download("http://site.test/trickle", seconds=0.1)


def test_the_sheets_pages_are_fetched_only_when_asked_and_only_once(dialled, tmp_path):
    (sheet := tmp_path / "sheet.csv").write_text(
        "Warning,,,,\n,,,,\nid,question,fact_type,source,answer_0\n"
        '5,Who?,fast-changing,"http://site.test/to//article#top\nhttp://site.test/pdf",Inês\n'
        "6,Where?,slow-changing,http://inner.test/article,Oster\n"
        "7,When?,never-changing,http://site.test/unwanted,1874\n",
        encoding="utf-8",
    )

    def select(**values):
        selection = Selection(ConflictsSettings(model="x", data=str(sheet), shots=0, **values))
        return [(one.id, one.context) for one in selection.tests()], selection

    with pytest.raises(InputError, match="pass --fetch-pages"):
        select()
    assert not dialled
    for overwrite, connections in [(False, 3), (False, 3), (True, 6)]:
        tested, selection = select(fetch_pages=True, overwrite=overwrite)
        assert (tested, dialled) == ([("5", ARTICLE)], [PUBLIC] * connections)
    for page in cache_folder().glob("pages/*.json"):
        page.write_bytes(page.read_bytes()[:-5])
    assert select(fetch_pages=True)[0] == [("5", ARTICLE)]
    assert selection.skipped == {"no_context": 1, "timeless": 1}
    assert selection.pages.outcomes["refused for a private address"] == 1
