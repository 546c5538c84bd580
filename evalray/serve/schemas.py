"""What a caller may send. Nothing that would change a reply is ignored: it is refused."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, cast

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
# A batch is taken apart before it is counted against --max-requests.
MOST_PROMPTS = 1024

_NO_PROBABILITIES = "It would reveal what a method banned. Score text on the model itself."
_NO_STEERING = "Leave it out, or use temperature, top_p and top_k."
_NO_MEMORY = "The server keeps no conversation. Send all its turns as 'input'."
_NO_EFFORT = "Leave it out. The operator decides with --thinking whether the model thinks."
# What to do in place of a parameter that is refused.
_INSTEAD = {
    **dict.fromkeys(("logprobs", "top_logprobs", "prompt_logprobs"), _NO_PROBABILITIES),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), _NO_STEERING),
    **dict.fromkeys(("logit_bias", "min_p"), _NO_STEERING),
    **dict.fromkeys(("previous_response_id", "conversation"), _NO_MEMORY),
    **dict.fromkeys(("reasoning_effort", "reasoning.effort"), _NO_EFFORT),
    **dict.fromkeys(("response_format", "text.format"), "Ask for the format in the prompt."),
    "echo": "Join the prompt to the reply yourself.",
    "best_of": "Ask for several choices with 'n', and pick one yourself.",
    "background": "Wait for the reply, or stream it.",
}


def _whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair") from None
    return text


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = [
        part.get("text", part.get("refusal")) if isinstance(part, dict) else part
        for part in content
    ]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("the model reads only text; leave out images, sound and files")
    return "\n".join(map(str, texts))


def _are_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and {*map(type, prompt)} == {int}


def _check_prompts(prompt: Any) -> Any:
    prompts = prompt if isinstance(prompt, list) and not _are_ids(prompt) else [prompt]
    if not 0 < len(prompts) <= MOST_PROMPTS:
        raise ValueError(f"a batch has from 1 to {MOST_PROMPTS:,} prompts")
    if all(isinstance(one, str) for one in prompts):
        _whole_characters("".join(prompts))
    elif not all(map(_are_ids, prompts)):
        raise ValueError("send a text, a list of token ids, or a list of either kind")
    return prompt


def _optional_call(choice: Any) -> Any:
    if choice not in ("none", "auto"):
        raise ValueError('this model answers only in text, so use "auto" or "none"')
    return choice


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
    ignored: ClassVar[Collection[str]] = ("include_obfuscation",)

    include_usage: bool = False


# For billing, caching and the caller's own records.
LABELS = (
    *("metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)


class ReplyRequest(Body):
    idle: ClassVar[Mapping[str, Any]] = {
        "best_of": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "repetition_penalty": 1,
        "min_p": 0,
        "top_logprobs": 0,
        "logprobs": False,
        "echo": False,
        "logit_bias": {},
        "suffix": "",
        "top_k": -1,
        "modalities": ["text"],
        "response_format": {"type": "text"},
    }
    # A model may always answer in text instead of calling a tool. A prediction only saves time.
    ignored: ClassVar[Collection[str]] = (*LABELS, "tools", "parallel_tool_calls", "prediction")

    model: Text = Field(
        default="", description="A method that /v1/models lists; by default the first."
    )
    max_tokens: int | None = Field(
        default=None,
        ge=1,
        description="Most tokens to generate; by default 16 for a completion, and in a chat as "
        "many as the server allows. The server's limit and the context may end a reply sooner.",
    )
    n: int = Field(default=1, ge=1, le=128, description="Choices. Each takes the next seed.")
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
    tool_choice: Annotated[Literal["none", "auto"], BeforeValidator(_optional_call)] = Field(
        default="none", description="No tool is ever called, so a call cannot be required."
    )

    def each(self) -> list[Self]:
        """A body for each choice."""
        if self.seed is None:
            return [self] * self.n
        return [self.model_copy(update={"seed": self.seed + number}) for number in range(self.n)]


class CompletionRequest(ReplyRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "The ferry left", "max_tokens": 40}]}
    )

    prompt: Annotated[
        str | list[int] | list[str] | list[list[int]], BeforeValidator(_check_prompts)
    ] = Field(description="The text to continue, or its token ids. A list of either is a batch.")

    @property
    def prompts(self) -> list[str | list[int]]:
        is_batch = isinstance(self.prompt, list) and not _are_ids(self.prompt)
        return cast(list[str | list[int]], self.prompt if is_batch else [self.prompt])

    def each(self) -> list[Self]:
        if len(prompts := self.prompts) * self.n > MOST_PROMPTS:
            message = f"The prompts times n may be {MOST_PROMPTS:,} at most."
            raise ApiError(400, message, "invalid_value", "n")
        choices = super().each()
        return [one.model_copy(update={"prompt": own}) for own in prompts for one in choices]


class Function(Body):
    ignored: ClassVar[Collection[str]] = ("parsed_arguments",)

    name: Text
    arguments: Text = Field(default="{}", description="As JSON.")


class EarlierCall(Body):
    ignored: ClassVar[Collection[str]] = ("index", "provider_specific_fields")

    id: Text = ""
    type: Literal["function"] = "function"
    function: Function


class ChatMessage(Body):
    # Clients send a reply back as they got it, with their own additions.
    idle: ClassVar[Mapping[str, Any]] = {"type": "text", "images": [], "thinking_blocks": []}
    ignored: ClassVar[Collection[str]] = (
        *("name", "id", "annotations", "parsed", "cache_control", "provider_specific_fields"),
    )

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Text, BeforeValidator(_joined_parts)] = Field(
        description="A text, or a list of text parts. The assistant's may be left out."
    )
    reasoning_content: Text = Field(
        default="", description="Earlier thinking. The model does not see it, but scrub does."
    )
    tool_calls: list[EarlierCall] = Field(
        default=[], description="Earlier calls, which the model reads as text."
    )
    tool_call_id: Text = Field(default="", description="The call whose result this turn is.")

    @model_validator(mode="before")
    @classmethod
    def _fill_in_reply(cls, turn: Any) -> Any:
        if not isinstance(turn, dict) or turn.get("role") != "assistant":
            return turn
        own = dict(turn)
        refusal, thinking = own.pop("refusal", None), own.pop("reasoning", None)
        own["content"] = own.get("content") or refusal or ""
        return own | {"reasoning_content": own.get("reasoning_content") or thinking or ""}

    @property
    def is_system(self) -> bool:
        return self.role in ("system", "developer")


def _check_order(turns: list[ChatMessage]) -> list[ChatMessage]:
    if turns[-1].role not in ("user", "tool"):
        raise ValueError(
            "the last must be the user's or a tool's; to continue a text, use /v1/completions"
        )
    kinds = [not turn.is_system for turn in turns]
    if kinds != sorted(kinds):
        raise ValueError("system messages must come first; send a later one as the user's")
    return turns


Messages = Annotated[list[ChatMessage], Field(min_length=1), AfterValidator(_check_order)]


class ChatRequest(ReplyRequest):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello."}]}]}
    )

    messages: Messages = Field(
        description="Each has a role and text content. System messages come first, and the last "
        "is the user's or a tool's.",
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

    @field_validator("id")
    @classmethod
    def _fit_an_address(cls, name: str) -> str:
        if name in (".", ".."):
            raise ValueError("clients drop . and .. from an address, so it could not be withdrawn")
        return name


def refuse(problem: Mapping[str, Any]) -> ApiError:
    """One of pydantic's complaints, worded for the caller."""
    param = ".".join(map(str, problem["loc"][1:])) or None
    if problem["type"] == "json_invalid" or (param is None and problem["type"] != "value_error"):
        return ApiError(400, "The body must be a JSON object.", "invalid_json")
    if problem["type"] == "extra_forbidden":
        instead = _INSTEAD.get(param or "", "Leave it out; /docs lists what is.")
        message = f"'{param}' is not supported here. {instead}"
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
