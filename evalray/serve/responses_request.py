"""A request to `/v1/responses`, which is answered as the chat completion that it amounts to."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from evalray.serve.errors import ApiError
from evalray.serve.schemas import LABELS, Body, Text, refuse

Chat = TypeVar("Chat", bound=BaseModel)
Turn = dict[str, Any]

# A chat's parameters that have another name here.
_RENAMED = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "verbosity": "text.verbosity",
}


def _as_items(input: Any) -> Any:
    return [{"role": "user", "content": input}] if isinstance(input, str) else input


class Reasoning(Body):
    # Thinking is sent whole or not at all.
    ignored: ClassVar[Collection[str]] = ("summary", "generate_summary")

    effort: Text | None = None


class TextOptions(Body):
    idle: ClassVar[Mapping[str, Any]] = {"format": {"type": "text"}, "verbosity": "medium"}

    format: dict[str, Any] | None = None
    verbosity: Text | None = None


class ResponsesRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hello."}]})
    idle: ClassVar[Mapping[str, Any]] = {"background": False, "top_logprobs": 0}
    # A prompt is never cut: one that is too long is refused, whatever `truncation` says.
    ignored: ClassVar[Collection[str]] = (*LABELS, "stream_options", "truncation", "max_tool_calls")

    input: Annotated[
        list[dict[str, Any]],
        Field(min_length=1),
        BeforeValidator(_as_items, json_schema_input_type=str | list[dict[str, Any]]),
    ] = Field(description="A text, or a list of turns, which may hold earlier output.")
    instructions: Text = Field(default="", description="The system text.")
    model: Text = Field(
        default="", description="A method that /v1/models lists; by default the first."
    )
    max_output_tokens: int | None = Field(default=None, ge=1, description="As a chat's max_tokens.")
    temperature: float | None = Field(default=None, description="As in a chat.")
    top_p: float | None = Field(default=None, description="As in a chat.")
    stream: bool = Field(default=False, description="Send the reply as server-sent events.")
    user: Text | None = Field(default=None, description="The caller's own label.")
    tools: list[dict[str, Any]] = Field(
        default=[], description="Functions, which only a proxy's upstream may call."
    )
    tool_choice: Annotated[Any, Field(json_schema_extra={"type": ["string", "object"]})] = Field(
        default=None, description="Only a proxy's upstream can be made to call a function."
    )
    parallel_tool_calls: bool | None = Field(default=None, description="For a proxy's upstream.")
    reasoning: Reasoning = Field(default=Reasoning(), description="For a proxy's upstream.")
    text: TextOptions = Field(default=TextOptions(), description="For a proxy's upstream.")
    include: list[Literal["reasoning.encrypted_content"]] = Field(
        default=[], description="Nothing is encrypted, so this adds nothing."
    )

    def as_chat(self, kind: type[Chat]) -> Chat:
        system = [{"role": "system", "content": self.instructions}] * bool(self.instructions)
        chat = {
            **self.model_dump(include={"model", "temperature", "top_p", "stream", "user"}),
            "messages": [*system, *_turns(self.input)],
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "response_format": self.text.format and _nested(self.text.format, "json_schema"),
            "verbosity": self.text.verbosity,
        }
        # OpenAI refuses these two in a chat that has no tools.
        if self.tools or self.tool_choice not in ("auto", "none"):
            choice = self.tool_choice
            chat["tool_choice"] = (
                _nested(choice, "function") if isinstance(choice, dict) else choice
            )
        if self.tools:
            chat["tools"] = [_function(tool, number) for number, tool in enumerate(self.tools)]
            chat["parallel_tool_calls"] = self.parallel_tool_calls
        try:
            return kind.model_validate({k: one for k, one in chat.items() if one is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            # A turn's number in the chat is not that of the caller's item.
            name = str(next(iter(problem["loc"]), "input"))
            raise refuse({**problem, "loc": ("body", _RENAMED.get(name, name))}) from None


def name_as_sent(error: ApiError) -> None:
    error.param = _RENAMED.get(error.param or "", error.param)


def _nested(flat: dict[str, Any], kind: str) -> dict[str, Any]:
    """A chat has under a key of their own the fields that stand beside `type` here."""
    if flat.get("type") != kind:
        return flat
    return {"type": kind, kind: {key: one for key, one in flat.items() if key != "type"}}


def _function(tool: dict[str, Any], number: int) -> dict[str, Any]:
    if tool.get("type") != "function":
        message = "The server runs no tool itself. Offer only tools of the type 'function'."
        raise ApiError(400, message, "unsupported_parameter", f"tools.{number}")
    return _nested({key: one for key, one in tool.items() if one is not None}, "function")


def _turns(items: list[dict[str, Any]]) -> list[Turn]:
    """Thinking, text and calls are items of their own here, and parts of one turn in a chat."""
    turns: list[Turn] = []

    def reply(*lacking: str) -> Turn:
        if not turns or turns[-1]["role"] != "assistant" or any(map(turns[-1].get, lacking)):
            turns.append({"role": "assistant", "content": ""})
        return turns[-1]

    for number, item in enumerate(items):
        param = f"input.{number}"
        match {"type": "message"} | {key: one for key, one in item.items() if one is not None}:
            case {"type": "message", "role": "assistant", "content": content}:
                reply("content")["content"] = _text(content, param)
            case {"type": "message", "role": "user" | "system" | "developer" as role, **rest}:
                # Many chat templates know no developer.
                own = "user" if role == "user" else "system"
                turns.append({"role": own, "content": _text(rest.get("content"), param)})
            case {"type": "reasoning"}:
                if thinking := _text(item.get("content") or item.get("summary") or "", param):
                    reply("reasoning_content")["reasoning_content"] = thinking
            case {"type": "function_call", "call_id": str(id), "name": name, "arguments": given}:
                function = {"name": name, "arguments": given}
                call = {"id": id, "type": "function", "function": function}
                reply().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": str(id), "output": output}:
                turns.append({"role": "tool", "tool_call_id": id, "content": _text(output, param)})
            case _:
                message = (
                    f"'{param}' must be a message with a role and content, or a whole reasoning, "
                    "function_call or function_call_output item. The server keeps no earlier items."
                )
                raise ApiError(400, message, "invalid_value", param)
    return turns


def _text(content: Any, param: str) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [one.get("text", one.get("refusal")) if isinstance(one, dict) else one for one in parts]
    if not all(isinstance(text, str) for text in texts):
        message = f"'{param}' must hold text alone. Leave out images, sound and files."
        raise ApiError(400, message, "invalid_value", param)
    return "\n".join(map(str, texts))
