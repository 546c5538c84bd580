"""What a caller may send through the proxy: whatever the upstream takes, with a few exceptions.

These refusals spare callers a silent loss. What protects is that replies are built anew, from the
few fields that `upstream_wire` reads.
"""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from evalray.serve.errors import ApiError
from evalray.serve.schemas import MOST_PROMPTS, StreamOptions, Text

_UNCHECKED = "The guard cannot check what it would add to a reply."
_ELSEWHERE = "The operator chooses the model and its server."
_REFUSED = {
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs", "n_probs"), _UNCHECKED),
    **dict.fromkeys(("echo", "audio", "return_tokens", "return_token_ids"), _UNCHECKED),
    **dict.fromkeys(("functions", "function_call"), "Use 'tools' and 'tool_choice'."),
    # Gateways take these from the body, and would send the operator's key or money elsewhere.
    **dict.fromkeys(("api_base", "base_url", "api_key", "extra_headers", "headers"), _ELSEWHERE),
    **dict.fromkeys(("models", "fallbacks", "model_list", "user_config"), _ELSEWHERE),
}
_NOT_UPSTREAM = {"model", "n", "stream_options"}


def _asks_for_something(name: str, value: Any) -> bool:
    # `logprobs: 0` asks for the chosen tokens' own.
    return bool(value) or (name in ("logprobs", "prompt_logprobs") and type(value) is int)


class ProxyRequest(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    model: Text = Field(
        default="",
        description="A method that /v1/models lists. By default, and under the upstream's own "
        "name, it is the first.",
    )
    n: int = Field(default=1, ge=1, le=128, description="Choices, each a request to the upstream.")
    seed: int | None = Field(default=None, description="Each further choice takes the next seed.")
    stream: bool = Field(default=False, description="Send the reply as server-sent events.")
    stream_options: StreamOptions = Field(
        default=StreamOptions(), description='{"include_usage": true} ends a stream with the usage.'
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name in body.keys() & _REFUSED.keys():
            if _asks_for_something(name, body[name]):
                message = f"'{name}' is not supported here. {_REFUSED[name]}"
                raise ApiError(400, message, "unsupported_parameter", name)
        if body.get("modalities") not in (None, ["text"]):
            message = f"The only modality here is text. {_UNCHECKED}"
            raise ApiError(400, message, "unsupported_parameter", "modalities")
        return {key: one for key, one in body.items() if one is not None and key not in _REFUSED}

    def each(self) -> list[Self]:
        """A body for each choice."""
        if self.seed is None:
            return [self] * self.n
        return [self.model_copy(update={"seed": self.seed + number}) for number in range(self.n)]

    @property
    def parameters(self) -> dict[str, Any]:
        """What the caller sent for the upstream."""
        return {
            name: value for name, value in self if value is not None and name not in _NOT_UPSTREAM
        }


class ProxyCompletion(ProxyRequest):
    """Any other parameter goes to the upstream as it is."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "The ferry left", "max_tokens": 40}]}
    )

    prompt: str | list[str] = Field(description="The text to continue, or several.")

    @field_validator("prompt", mode="before")
    @classmethod
    def _require_text(cls, prompt: Any) -> Any:
        prompts = prompt if isinstance(prompt, list) else [prompt]
        if not prompts or not all(isinstance(one, str) for one in prompts):
            raise ValueError("send a text or a list of texts; the guard cannot read token ids")
        return prompt

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if "messages" in (self.model_extra or {}):
            raise ValueError("a completion has no messages; send those to /v1/chat/completions")
        if isinstance(self.prompt, list) and len(self.prompt) * self.n > MOST_PROMPTS:
            raise ValueError(f"the prompts times n may be {MOST_PROMPTS:,} at most")
        return self

    def each(self) -> list[Self]:
        prompts = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        choices = super().each()
        return [one.model_copy(update={"prompt": text}) for text in prompts for one in choices]


class ProxyChat(ProxyRequest):
    """Any other parameter, such as tools or response_format, goes to the upstream as it is."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello."}]}]}
    )

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)] = Field(
        description="The conversation, with any tool calls and their results."
    )

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if "prompt" in (self.model_extra or {}):
            raise ValueError("a chat has no prompt; send that to /v1/completions")
        return self
