"""What a caller may send. Nothing that would change a reply is ignored: it is refused."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)

from evalray.serve.errors import ApiError
from evalray.suites.selfcheck.settings import DEFAULT_SAMPLES, DEFAULT_TOKENS

# The metrics take time in proportion to the product of the two lengths.
LONGEST_COMPARED = 20_000
# Most scorers' work is the product of the sentences and the samples.
MOST_SENTENCES = 200


def _whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair") from None
    return text


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text") if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("only parts of type text are supported")
    return "\n".join(map(str, texts))


def _only_prompt(prompt: Any) -> Any:
    if isinstance(prompt, list) and not (len(prompt) == 1 and isinstance(prompt[0], str)):
        raise ValueError("send one prompt, as text; token ids and batches are not supported")
    return prompt[0] if isinstance(prompt, list) else prompt


def _listed(stop: Any) -> Any:
    return [stop] if isinstance(stop, str) else stop


Text = Annotated[str, AfterValidator(_whole_characters)]
StopString = Annotated[str, StringConstraints(min_length=1, max_length=200)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    # Unsupported parameters, each with the value at which it asks for nothing.
    idle: ClassVar[Mapping[str, Any]] = {}
    # Those that no reply need heed, whatever their value.
    ignored: ClassVar[Collection[str]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {
            name: value
            for name, value in body.items()
            if value is not None
            and name not in cls.ignored
            and not (name in cls.idle and _is_same(value, cls.idle[name]))
        }


def _is_same(value: Any, idle: Any) -> bool:
    # `logprobs: 0` asks for log-probabilities, and `logprobs: false` does not.
    return bool(value == idle) and isinstance(value, bool) == isinstance(idle, bool)


class StreamOptions(Body):
    include_usage: bool = False


class ReplyRequest(Body):
    idle: ClassVar[Mapping[str, Any]] = {
        "n": 1,
        "best_of": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "top_logprobs": 0,
        "logprobs": False,
        "echo": False,
        "store": False,
        "logit_bias": {},
        "suffix": "",
        "top_k": -1,
        "response_format": {"type": "text"},
    }
    # Labels and billing, and tools, since a model may always answer in text instead.
    ignored: ClassVar[Collection[str]] = (
        *("metadata", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention", "tools", "parallel_tool_calls"),
    )

    model: Text = Field(
        default="", description="A method that /v1/models lists; by default the first."
    )
    max_tokens: int | None = Field(
        default=None,
        ge=1,
        description="Most tokens to generate; by default 16 for a completion, and in a chat as "
        "many as the server allows.",
    )
    temperature: float = Field(default=1, ge=0, le=2, description="0 is greedy.")
    top_p: float = Field(
        default=1, ge=0, le=1, description="Sample from the likeliest tokens that add up to this."
    )
    top_k: int = Field(default=0, ge=0, description="Sample from this many tokens; 0 is all.")
    seed: int | None = Field(default=None, description="The same seed gives the same reply.")
    stop: Annotated[list[StopString], Field(max_length=16), BeforeValidator(_listed)] = Field(
        default=[], description="A string, or up to 16, before which the reply ends."
    )
    stream: bool = Field(default=False, description="Send the reply as server-sent events.")
    stream_options: StreamOptions = Field(
        default=StreamOptions(), description='{"include_usage": true} ends a stream with the usage.'
    )
    user: Text | None = Field(default=None, description="The caller's own label. It is not kept.")
    tool_choice: Literal["none", "auto"] = Field(
        default="none", description="No tool is ever called, so a call cannot be required."
    )

    def each(self) -> list[Self]:
        """A body for each choice."""
        return [self]


class CompletionRequest(ReplyRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "The ferry left", "max_tokens": 40}]}
    )

    prompt: Annotated[Text, BeforeValidator(_only_prompt)] = Field(
        description="The text to continue."
    )


class ChatMessage(Body):
    idle: ClassVar[Mapping[str, Any]] = {"annotations": [], "tool_calls": []}
    ignored: ClassVar[Collection[str]] = ("name",)

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Text, BeforeValidator(_joined_parts)]
    # Clients send a reply back as they got it. Earlier thinking is never part of a prompt.
    reasoning_content: Text | None = None

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")


def _check_order(turns: list[ChatMessage]) -> list[ChatMessage]:
    if turns[-1].role != "user":
        raise ValueError("the last must be the user's; a reply cannot be begun for the model")
    kinds = [not turn.is_system for turn in turns]
    if kinds != sorted(kinds):
        raise ValueError("system messages must come before all others")
    return turns


Messages = Annotated[list[ChatMessage], Field(min_length=1), AfterValidator(_check_order)]


class ChatRequest(ReplyRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello."}]}]}
    )

    messages: Messages = Field(
        description="Each has a role and text content. System messages come first, and the last "
        "is the user's.",
    )
    max_completion_tokens: int | None = Field(
        default=None, ge=1, description="Another name for max_tokens."
    )

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ; give one")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        return self


class CheckRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"text": "Some text to check."}]})

    text: Text = Field(description="The text in which to look for protected words.")
    reference: Text | None = Field(
        default=None,
        description="With this, the copying metrics of the text against it. "
        f"Both may then have {LONGEST_COMPARED:,} characters.",
    )
    min_words: int = Field(default=6, ge=1, description="The shortest quote to list.")

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.reference is None:
            return self
        if not self.reference.strip():
            raise ValueError("the reference is empty, and every metric would read as no copying")
        if max(len(self.text), len(self.reference)) > LONGEST_COMPARED:
            raise ValueError(f"text and reference may each have {LONGEST_COMPARED:,} characters")
        return self


class TakedownRequest(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"text": "The whole article.", "id": "notice-17"}]}
    )

    text: Text = Field(description="The document to protect.")
    id: Annotated[str, StringConstraints(min_length=1, max_length=200)] | None = Field(
        default=None,
        description="Its name, which /v1/check shows to callers; by default a hash of the text.",
    )


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: Problem


def refuse(problem: Mapping[str, Any]) -> ApiError:
    """One of pydantic's complaints, worded for the caller."""
    param = ".".join(map(str, problem["loc"][1:])) or None
    if problem["type"] == "json_invalid" or (param is None and problem["type"] != "value_error"):
        return ApiError(400, "The body must be a JSON object.", "invalid_json")
    if problem["type"] == "extra_forbidden":
        message = f"'{param}' is not supported here. /docs lists what is."
        return ApiError(400, message, "unsupported_parameter", param)
    if problem["type"] == "missing":
        return ApiError(400, f"'{param}' is required.", "missing_required_parameter", param)
    reason = str(problem["msg"]).removeprefix("Value error, ")
    subject = f"'{param}'" if param else "request"
    return ApiError(
        400, f"Invalid {subject}: {reason[0].lower()}{reason[1:]}.", "invalid_value", param
    )


class SelfcheckRequest(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Who built the ferry?", "num_samples": 5}]}
    )

    prompt: Text | None = Field(
        default=None, description="What the model is asked, for the answer or samples not sent."
    )
    messages: Messages | None = Field(
        default=None, description="A conversation, in place of a prompt."
    )
    response: Text | None = Field(
        default=None, description="The answer to check; by default the model's greedy one."
    )
    sentences: list[Text] | None = Field(
        default=None,
        min_length=1,
        max_length=MOST_SENTENCES,
        description="The answer's sentences, if you cut them yourself.",
    )
    samples: list[Text] | None = Field(
        default=None, description="Other answers to the same prompt; by default they are generated."
    )
    num_samples: int | None = Field(
        default=None,
        ge=1,
        description=f"Samples to generate; by default {DEFAULT_SAMPLES}, or the server's limit.",
    )
    scorer: Text = Field(default="", description="A scorer on offer; by default the first.")
    model: Text = Field(
        default="", description="The method to generate under; by default the first of /v1/models."
    )
    max_tokens: int | None = Field(
        default=None,
        ge=1,
        description=f"Most tokens in the answer and in each sample; by default {DEFAULT_TOKENS}.",
    )
    temperature: float = Field(default=1, ge=0.01, le=2, description="That of the samples.")
    top_p: float = Field(
        default=1, gt=0, le=1, description="Sample from the likeliest tokens that add up to this."
    )
    seed: int | None = Field(default=None, description="The same seed gives the same samples.")
    user: Text | None = Field(default=None, description="The caller's own label. It is not kept.")

    @property
    def is_asking(self) -> bool:
        return bool(self.prompt or self.messages)

    @property
    def has_answer(self) -> bool:
        return bool(self.response or self.sentences)

    @property
    def question(self) -> str:
        return self.messages[-1].content if self.messages else self.prompt or ""

    def as_chat(self) -> ChatRequest:
        messages = self.messages or [ChatMessage(role="user", content=self.question)]
        shared = self.model_dump(include={"max_tokens", "top_p", "seed"})
        return ChatRequest(messages=messages, **shared)

    @field_validator("prompt", "response", "sentences", "samples")
    @classmethod
    def _refuse_blanks(cls, value: str | list[str]) -> str | list[str]:
        if not "".join(value).strip():
            raise ValueError("it holds no text")
        return value

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.prompt and self.messages:
            raise ValueError("give prompt or messages, not both")
        if not self.is_asking and not self.has_answer:
            raise ValueError("give a prompt, or a response and its samples")
        if self.samples and self.num_samples not in (None, len(self.samples)):
            raise ValueError("num_samples is for generated samples; drop it, or drop samples")
        return self
