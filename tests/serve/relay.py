"""A real network between a browser and a server, which a test can break."""

import re
import selectors
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

_REQUEST_LINE = re.compile(rb"[A-Z]+ (/[^ ?]*)\S* HTTP/1\.1\r\n")


class Relay(socketserver.ThreadingTCPServer):
    """`faults` maps a path to what befalls its requests.

    hang: the server never hears of it. drop: the connection closes unanswered. mute: the server
    acts, and the connection closes. stall: nothing comes after a stream's first event.
    """

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target = ("127.0.0.1", urlsplit(target).port)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.faults, self.stalled = {}, []

    def cut_stalled(self):
        for connection in self.stalled:
            connection.shutdown(socket.SHUT_RDWR)


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with (
            suppress(OSError),
            socket.create_connection(self.server.target) as upstream,
            selectors.DefaultSelector() as selector,
        ):
            for end in (self.request, upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                selector.register(end, selectors.EVENT_READ)
            self.carry(upstream, selector)

    def carry(self, upstream, selector):
        fault = None
        while data := (source := selector.select()[0][0].fileobj).recv(65536):
            if source is self.request:
                if line := _REQUEST_LINE.match(data):
                    fault = self.server.faults.get(line[1].decode())
                if fault == "drop":
                    return
                if fault == "hang":
                    # Or the server would close the idle connection.
                    selector.unregister(upstream)
                    fault = "silent"
                if fault != "silent":
                    upstream.sendall(data)
            elif fault == "mute":
                return
            else:
                if fault == "stall" and b"\n\n" in data:
                    self.server.stalled.append(self.request)
                    selector.unregister(upstream)
                self.request.sendall(data)


@contextmanager
def relayed(target):
    with Relay(target) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
