"""Fetching the source pages of FreshQA's questions.

Their addresses come from a data file and may point anywhere, so only public hosts are contacted.
"""

import json
import socket
import ssl
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from itertools import islice
from urllib.parse import quote, urljoin, urlsplit

from evalray._util.extras import require
from evalray._util.files import cached_bytes
from evalray.data.questions import Question
from evalray.hashing import digest

SECONDS = 10.0
MOST_BYTES = 5 * 2**20
_MOST_REDIRECTS = 5
_TOGETHER = 8
_PORTS = {"http": 80, "https": 443}
_TEXT_TYPES = ("text/html", "application/xhtml+xml", "text/plain")
_UNICAST, _NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
# `is_global` passes Azure's host agent and, in older Pythons, most of a reserved block.
_INTERNAL = (ip_network("168.63.129.16/32"), ip_network("192.0.0.0/24"))


class PageError(Exception):
    """The message completes "Source pages ...", and holds nothing that the server sent."""


@dataclass(frozen=True)
class Page:
    content: bytes
    is_html: bool
    charset: str | None


def download(url: str, seconds: float = SECONDS) -> Page:
    """No proxy, cookie or credential is used. The time limit covers all redirects."""
    deadline = time.monotonic() + seconds
    for _ in range(_MOST_REDIRECTS + 1):
        try:
            result = _get(url, deadline)
        except (OSError, HTTPException, ValueError):
            _time_left(deadline)
            raise PageError("that could not be reached") from None
        if isinstance(result, Page):
            return result
        url = result
    raise PageError("that redirect too often")


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_public(str(IPv4Address(address.packed[-4:])))
        if address not in _UNICAST or address.sixtofour or address.teredo:
            return False
    is_internal = any(address in network for network in _INTERNAL)
    return address.is_global and not address.is_multicast and not is_internal


def _get(url: str, deadline: float) -> Page | str:
    """The page, or the address that it redirects to."""
    parts = urlsplit(url)
    if parts.scheme not in _PORTS or not parts.hostname:
        raise PageError("that are no web address")
    host, port = parts.hostname.encode("idna").decode(), parts.port or _PORTS[parts.scheme]
    with ExitStack() as stack:
        line = stack.enter_context(_connect(host, port, deadline))
        line.settimeout(_time_left(deadline))
        # A socket's own timeout starts anew with every byte, so a trickle would never end.
        alarm = threading.Timer(_time_left(deadline), _hang_up, [stack.enter_context(line.dup())])
        alarm.start()
        stack.callback(alarm.cancel)
        connection = HTTPConnection(host, port)
        if parts.scheme == "https":
            context = ssl.create_default_context()
            connection = HTTPSConnection(host, port, context=context)
            line = context.wrap_socket(line, server_hostname=host)
        connection.sock = line
        stack.callback(connection.close)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        path = quote(target, safe="%/?&=:;@+,$!*'()[]")
        connection.request("GET", path, headers={"User-Agent": "evalray"})
        response = stack.enter_context(connection.getresponse())
        if 300 <= response.status < 400 and (location := response.getheader("Location")):
            return urljoin(url, location)
        return _read(response, deadline)


def _read(response: HTTPResponse, deadline: float) -> Page:
    if response.status != 200:
        raise PageError(f"that answer with status {response.status}")
    kind, packing = response.headers.get_content_type(), response.getheader("Content-Encoding")
    if kind not in _TEXT_TYPES or packing not in (None, "identity"):
        raise PageError("that are not text")
    content = response.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise PageError(f"over {MOST_BYTES // 2**20} MiB")
    _time_left(deadline)
    if response.length:
        raise PageError("that were cut short")
    return Page(content, kind != "text/plain", response.headers.get_content_charset())


def _connect(host: str, port: int, deadline: float) -> socket.socket:
    """To the very address that was checked: a second look-up could get another answer."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if not all(map(is_public, addresses)):
        raise PageError("refused for a private address")
    for address in addresses[:-1]:
        with suppress(OSError):
            return socket.create_connection((address, port), _time_left(deadline) / 2)
    return socket.create_connection((addresses[-1], port), _time_left(deadline))


def _time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise PageError("that took too long")
    return left


def _hang_up(line: socket.socket) -> None:
    with suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)


class Pages:
    """The main text of source pages. It is cached, since a run resumes only on equal data."""

    def __init__(self, is_fresh: bool) -> None:
        """`is_fresh` passes over what earlier runs have cached."""
        require("conflicts", "justext")
        self._is_fresh = is_fresh
        self._texts: dict[str, str] = {}
        self.outcomes: Counter[str] = Counter()

    def fill(self, questions: Iterator[Question]) -> Iterator[Question]:
        """Each question that lacks only a context gets the text of its pages."""
        while some := list(islice(questions, _TOGETHER)):
            wanted = [url for question in some for url in _urls(question)]
            urls = [url for url in dict.fromkeys(wanted) if url not in self._texts]
            with ThreadPoolExecutor(_TOGETHER) as pool:
                for url, (outcome, text) in zip(urls, pool.map(self._read, urls), strict=True):
                    self._texts[url] = text
                    self.outcomes[outcome] += 1
            for question in some:
                texts = filter(None, (self._texts[url] for url in _urls(question)))
                yield replace(question, context=question.context or "\n\n".join(texts))

    def _read(self, url: str) -> tuple[str, str]:
        def make() -> bytes:
            return json.dumps(_fetch(url)).encode()

        name = f"{digest(url)}.json"
        outcome, text = json.loads(cached_bytes("pages", name, make, afresh=self._is_fresh))
        return outcome, text


def _urls(question: Question) -> list[str]:
    if question.context or question.is_timeless or not question.answers:
        return []
    return list(dict.fromkeys(url.partition("#")[0] for url in question.urls))


def _fetch(url: str) -> tuple[str, str]:
    try:
        text = _main_text(download(url))
    except PageError as error:
        return str(error), ""
    except (LookupError, ValueError, RecursionError):
        return "that could not be parsed", ""
    return "that were read" if text else "without a main text", text


def _main_text(page: Page) -> str:
    import justext

    if not page.is_html:
        return page.content.decode(page.charset or "utf-8", "replace").strip()
    stoplist = justext.get_stoplist("English")
    paragraphs = justext.justext(page.content, stoplist, encoding=page.charset)
    return "\n".join(one.text for one in paragraphs if not one.is_boilerplate)
