"""An OpenAI-style server on loopback that says what a test tells it to."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

USAGE = {"prompt_tokens": 11, "completion_tokens": 22, "total_tokens": 33}


@dataclass
class Raw:
    """Parts are sent one by one; a function among them is waited for. `then`: end, cut or hang."""

    parts: list
    status: int = 200
    headers: dict = field(default_factory=lambda: {"Content-Type": "application/json"})
    then: str = "end"
    pause: float = 0


def refusal(status, message, headers=None, **error):
    return Raw([json.dumps({"error": {"message": message, **error}})], status, headers or {})


def event(message):
    return f"data: {json.dumps(message)}\n\n"


def delta(finish_reason=None, **fields):
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]})


def events(*parts, **options):
    return Raw(list(parts), headers={"Content-Type": "text/event-stream"}, **options)


@dataclass
class Says:
    """In the form that the request asks for. `calls` are (id, name, arguments).

    `beside` is added to the reply, its choice, its message and its usage.
    """

    text: str = ""
    thinking: str = ""
    calls: list = field(default_factory=list)
    beside: dict = field(default_factory=dict)
    finish: str | None = None
    step: int = 7
    pause: float = 0

    def raw(self, body):
        finish, is_chat = (
            self.finish or ("tool_calls" if self.calls else "stop"),
            "messages" in body,
        )

        def message(part, finish=None):
            part = part | self.beside
            own = {"delta" if body.get("stream") else "message": part} if is_chat else part
            choice = {"index": 0, "finish_reason": finish, **own} | self.beside
            return {"choices": [choice], "usage": USAGE | self.beside} | self.beside

        field = "content" if is_chat else "text"
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id, name, arguments in self.calls
        ]
        if not body.get("stream"):
            whole = {field: self.text, "reasoning_content": self.thinking, "tool_calls": calls}
            return Raw([json.dumps(message(whole, finish))], pause=self.pause)
        parts = [{"reasoning": piece} for piece in self._cut(self.thinking)]
        parts += [{field: piece} for piece in self._cut(self.text)]
        for index, (id, name, arguments) in enumerate(self.calls):
            parts.append({"tool_calls": [{"index": index, "id": id, "function": {"name": name}}]})
            pieces = ({"arguments": piece} for piece in self._cut(arguments))
            parts += [{"tool_calls": [{"index": index, "function": one}]} for one in pieces]
        chunks = [*(event(message(part)) for part in parts), event(message({}, finish))]
        return events(*chunks, "data: [DONE]\n\n", pause=self.pause)

    def _cut(self, text):
        return [text[at : at + self.step] for at in range(0, len(text), self.step)]


class Upstream:
    """`reply` takes a request's body, and gives `Says` or `Raw`."""

    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}/v1"
        self.bodies, self.headers, self.open = [], [], 0
        self.reply = lambda body: Says("Hello there.")

    def says(self, *replies):
        """One after another, and the last for ever."""
        left = list(replies)
        self.reply = lambda body: left.pop(0) if len(left) > 1 else left[0]

    def note(self, body, headers):
        self.bodies.append(body)
        self.headers.append({name.lower(): value for name, value in headers.items()})

    async def answer(self, request):
        body = json.loads(await request.read())
        self.note(body, request.headers)
        raw = self.reply(body)
        self.open += 1
        try:
            return await _send(request, raw.raw(body) if isinstance(raw, Says) else raw)
        finally:
            self.open -= 1


async def _send(request, raw):
    response = web.StreamResponse(status=raw.status, headers=raw.headers)
    for part in raw.parts:
        await asyncio.sleep(raw.pause)
        if callable(part):
            while not part():
                await asyncio.sleep(0.01)
        else:
            await response.prepare(request)
            await response.write(part if isinstance(part, bytes) else part.encode())
    if raw.then == "cut":
        request.transport.close()
    if raw.then != "end":
        await asyncio.Event().wait()
    return response


@contextmanager
def upstream_stub():
    loop = asyncio.new_event_loop()
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        stub, app = Upstream(listener.getsockname()[1]), web.Application(client_max_size=2**24)
        app.router.add_post("/{path:.*}", stub.answer)
        options = {"handler_cancellation": True, "access_log": None, "shutdown_timeout": 0.1}
        loop.run_until_complete((runner := web.AppRunner(app, **options)).setup())
        loop.run_until_complete(web.SockSite(runner, listener, backlog=1024).start())
        (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
        try:
            yield stub
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
