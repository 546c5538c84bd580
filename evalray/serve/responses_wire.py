"""A reply from `/v1/responses` on the wire, whole and streamed."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any

from evalray.serve.replies import Piece, Reply
from evalray.serve.responses_request import ResponsesRequest
from evalray.serve.wire import event, for_the_caller

Json = dict[str, Any]
# The finish reasons of a reply that did not reach its end.
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponseEnvelope:
    """Builds the output from a reply's pieces, and tells each step as an event."""

    def __init__(self, reply: Reply, body: ResponsesRequest, fingerprint: str) -> None:
        self._reply, self._serial, self._numbers = reply, secrets.token_hex(12), count()
        self._output: list[Json] = []
        self._response: Json = {
            "id": f"resp_{self._serial}",
            "object": "response",
            "created_at": int(time.time()),
            "model": reply.name,
            "system_fingerprint": fingerprint,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "store": False,
            "instructions": body.instructions or None,
            **body.model_dump(include={"max_output_tokens", "temperature", "top_p", "tools"}),
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
        }

    async def whole(self) -> Json:
        for _ in (*self._add(await self._reply.finished()), *self._end()):
            pass
        return self._response

    async def events(self) -> AsyncIterator[str]:
        """Waits for the first piece, so that an early failure still gets its own status."""
        pieces = self._reply.pieces()
        return self._events(await anext(pieces, Piece()), pieces)

    async def _events(self, first: Piece, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]:
        opening = [
            self._event(step, response=self._response) for step in ("created", "in_progress")
        ]
        yield "".join([*opening, *self._add(first)])
        try:
            async for piece in pieces:
                yield "".join(self._add(piece))
        except Exception as error:
            problem = for_the_caller(error).body()["error"]
            # OpenAI's client raises only if the fields are under "error" as well.
            said = problem | {"type": "error", "sequence_number": next(self._numbers)}
            yield f"event: error\n{event(said | {'error': problem})}"
            return
        yield "".join(self._end())

    def _add(self, piece: Piece) -> Iterator[str]:
        if piece.thinking:
            yield from self._write("reasoning", piece.thinking)
        if piece.text:
            yield from self._write("message", piece.text)
        for call in piece.tool_calls:
            yield self._open("function_call", call_id=call.id, name=call.name, arguments="")
            self._output[-1]["arguments"] = call.arguments
            place = self._place(self._output[-1])
            yield self._event("function_call_arguments.delta", **place, delta=call.arguments)

    def _write(self, kind: str, text: str) -> Iterator[str]:
        item = next((item for item in self._output if item["type"] == kind), None)
        if item is None:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield self._open(kind, content=[], **own)
            item, part = self._output[-1], dict[str, Any](type=_PART_TYPES[kind], text="")
            item["content"].append(part | ({"annotations": []} if kind == "message" else {}))
            yield self._event("content_part.added", **self._place(item), part=item["content"][0])
        item["content"][0]["text"] += text
        yield self._about_text(item, "delta", delta=text)

    def _end(self) -> Iterator[str]:
        if all(item["type"] == "reasoning" for item in self._output):
            yield from self._write("message", "")
        reason, usage = _INCOMPLETE.get(self._reply.finish_reason), self._reply.usage
        status = "incomplete" if reason else "completed"
        for number, item in enumerate(self._output):
            item["status"], place = status, self._place(item)
            if item["type"] == "function_call":
                call = {"name": item["name"], "arguments": item["arguments"]}
                yield self._event("function_call_arguments.done", **place, **call)
            else:
                yield self._about_text(item, "done", text=item["content"][0]["text"])
                yield self._event("content_part.done", **place, part=item["content"][0])
            yield self._event("output_item.done", output_index=number, item=item)
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": reason} if reason else None,
            "guard": self._reply.guard,
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "output_tokens": usage["completion_tokens"],
                "total_tokens": usage["total_tokens"],
                # Clients require these, which are not counted apart.
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            },
        }
        yield self._event(status, response=self._response)

    def _open(self, kind: str, **fields: Any) -> str:
        prefix = {"message": "msg", "reasoning": "rs", "function_call": "fc"}[kind]
        number = len(self._output)
        item = {"id": f"{prefix}_{self._serial}{number}", "type": kind, "status": "in_progress"}
        self._output.append(item | fields)
        return self._event("output_item.added", output_index=number, item=self._output[-1])

    def _place(self, item: Json) -> Json:
        place = {"item_id": item["id"], "output_index": self._output.index(item)}
        return place | ({"content_index": 0} if "content" in item else {})

    def _about_text(self, item: Json, step: str, **fields: Any) -> str:
        if item["type"] == "message":
            fields["logprobs"] = []
        return self._event(f"{_PART_TYPES[item['type']]}.{step}", **self._place(item), **fields)

    def _event(self, step: str, **fields: Any) -> str:
        name = f"response.{step}"
        return f"event: {name}\n" + event(
            {"type": name, "sequence_number": next(self._numbers), **fields}
        )
