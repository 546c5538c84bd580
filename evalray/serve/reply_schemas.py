"""What each route answers. These describe replies for OpenAPI, and never build or filter one."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

Version = Annotated[str, Field(description="The version of the blocklist.")]
Method = Annotated[str, Field(description="The method that protected the reply.")]
Time = Annotated[int, Field(description="In seconds since 1970.")]
Warnings = Annotated[list[str], Field(description="Sentences for a person to read.")]
Documents = Annotated[int, Field(description="How many documents are protected.")]
Thinking = Annotated[str, Field(description="The model's thinking, if it shows any.")]
FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]
Status = Literal["in_progress", "completed", "incomplete"]


class Problem(BaseModel):
    message: str = Field(description="What is wrong, and what to do.")
    type: str
    param: str | None = Field(description="The parameter at fault.")
    code: str | None = Field(description="For programs, such as invalid_api_key or queue_full.")


class ErrorReply(BaseModel):
    error: Problem


class Guard(BaseModel):
    action: Literal["none", "changed", "withheld"] = Field(
        description="What the method did to this reply."
    )
    rounds: int = Field(description="How often it asked the model again.")


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int = Field(description="Without those of withheld replies.")
    total_tokens: int


class CalledFunction(BaseModel):
    name: str
    arguments: str = Field(description="As JSON.")


class Call(BaseModel):
    index: int = Field(default=0, description="Only in a stream, where each call comes whole.")
    id: str
    type: Literal["function"]
    function: CalledFunction


class Said(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None = Field(description="Null if the reply has only tool calls.")
    reasoning_content: Thinking = ""
    tool_calls: list[Call] = Field(default=[], description="Only from a proxy's upstream.")


class _Choice(BaseModel):
    index: int = Field(description="In a batch, all n choices of one prompt precede the next's.")
    logprobs: None


class _Finished(_Choice):
    finish_reason: FinishReason = Field(description="A withheld reply has content_filter.")
    guard: Guard


class _Unfinished(_Choice):
    finish_reason: FinishReason | None = Field(description="Null until a choice's last chunk.")
    guard: Guard | None = Field(default=None, description="Only beside the finish reason.")


class ChatChoice(_Finished):
    message: Said


class ChatChunkChoice(_Unfinished):
    delta: Said


class TextChoice(_Finished):
    text: str
    reasoning_content: Thinking = ""


class TextChunkChoice(_Unfinished):
    text: str
    reasoning_content: Thinking = ""


class _Completion(BaseModel):
    id: str
    created: Time
    model: Method
    system_fingerprint: Version


class _Chunk(_Completion):
    usage: Usage | None = Field(
        default=None, description="With include_usage, in a last chunk that has no choices."
    )


class ChatReply(_Completion):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage


class ChatChunk(_Chunk):
    """The stream ends with [DONE], or with an error in the usual shape."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]


class TextReply(_Completion):
    object: Literal["text_completion"]
    choices: list[TextChoice]
    usage: Usage


class TextChunk(_Chunk):
    """The stream ends with [DONE], or with an error in the usual shape."""

    object: Literal["text_completion"]
    choices: list[TextChunkChoice]


class OutputPart(BaseModel):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: list[Any] = Field(default=[], description="Always empty.")


class OutputItem(BaseModel):
    id: str
    type: Literal["message", "reasoning", "function_call"]
    status: Status
    role: Literal["assistant"] = "assistant"
    content: list[OutputPart] = Field(default=[], description="Of a message, or of reasoning.")
    summary: list[Any] = Field(default=[], description="Of reasoning, and always empty.")
    call_id: str = Field(default="", description="Of a function call.")
    name: str = Field(default="", description="Of a function call.")
    arguments: str = Field(default="", description="Of a function call, as JSON.")


class Incomplete(BaseModel):
    reason: Literal["max_output_tokens", "content_filter"] = Field(
        description="A withheld reply has content_filter."
    )


class ResponseUsage(BaseModel):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int] = Field(description="Not counted, and so all 0.")
    output_tokens_details: dict[str, int] = Field(description="Not counted, and so all 0.")


class ResponseReply(BaseModel):
    id: str
    object: Literal["response"]
    created_at: Time
    model: Method
    system_fingerprint: Version
    status: Status
    incomplete_details: Incomplete | None
    error: None
    output: list[OutputItem]
    guard: Guard | None = Field(default=None, description="Once the reply has ended.")
    usage: ResponseUsage | None = Field(description="Null until the reply has ended.")
    store: Literal[False] = Field(description="The server keeps no reply.")
    instructions: str | None = Field(description="As sent, like the fields below.")
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool


class ResponseEvent(BaseModel):
    """The stream ends with response.completed, response.incomplete or error."""

    type: str = Field(description="The event's name, such as response.output_text.delta.")
    sequence_number: int
    response: ResponseReply | None = Field(default=None, description="In the first and the last.")
    item: OutputItem | None = Field(default=None, description="When one is added or done.")
    part: OutputPart | None = Field(default=None, description="When one is added or done.")
    item_id: str = ""
    output_index: int = 0
    content_index: int = 0
    delta: str = Field(default="", description="What is added to a text or to arguments.")
    text: str = Field(default="", description="A part's whole text, when it is done.")
    logprobs: list[Any] = Field(default=[], description="Always empty.")
    name: str = Field(default="", description="Of a function call that is done.")
    arguments: str = Field(default="", description="Of a function call that is done.")
    error: Problem | None = Field(default=None, description="Why the reply failed.")
    message: str = Field(default="", description="As under error, like the fields below.")
    code: str | None = None
    param: str | None = None


class OfferedModel(BaseModel):
    id: str = Field(description="The method, which a request names as its model.")
    object: Literal["model"]
    created: Time
    owned_by: Literal["evalray"]


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[OfferedModel]


class FoundQuote(BaseModel):
    document: str = Field(description="The id of the protected document.")
    words: int = Field(description="Of the longest quote, where several overlap.")
    text: str = Field(description="In the caller's own spelling.")
    start: int = Field(description="In code points.")
    end: int


class CheckReply(BaseModel):
    longest_quote: int = Field(description="The most protected words in a row.")
    document: str | None = Field(description="The source of that quote.")
    near_quote: int = Field(description="The words of the longest near-verbatim passage.")
    near_document: str | None = Field(description="The source of that passage.")
    quotes: list[FoundQuote] = Field(description="Those of min_words or more.")
    metrics: dict[str, float | None] = Field(default={}, description="Only with a reference.")
    version: Version
    warnings: Warnings


class ScoredSentence(BaseModel):
    sentence: str
    start: int | None = Field(description="In code points; null if the answer does not hold it.")
    end: int | None
    score: float
    flagged: bool | None = Field(description="Null without a threshold.")
    against: int | None = Field(description="The index of the sample that contradicts it most.")


class SelfcheckReply(BaseModel):
    scorer: str
    score: float = Field(description="Higher means more likely invented.")
    threshold: float | None = Field(description="Sentences above it are flagged.")
    response: str = Field(description="The answer, as sent or written.")
    sentences: list[ScoredSentence]
    samples: list[str] = Field(description="As sent or written.")
    model: str | None = Field(description="The method; null if nothing was generated.")
    usage: Usage
    version: Version
    warnings: Warnings


class ListedDocument(BaseModel):
    id: str
    words: int
    excerpt: str | None = Field(description="Its opening; null if the blocklist keeps no text.")


class DocumentList(BaseModel):
    object: Literal["list"]
    data: list[ListedDocument]
    has_more: bool
    last_id: str | None = Field(description="Send it as after, for the next page.")
    total: Documents
    version: Version


class TakedownReply(BaseModel):
    id: str = Field(description="The document's id, which may differ from the one asked for.")
    added: bool = Field(description="False if the text was protected already.")
    documents: Documents
    version: Version
    warnings: Warnings


class WithdrawalReply(BaseModel):
    id: str
    deleted: Literal[True]
    documents: Documents
    version: Version


class BlocklistHealth(BaseModel):
    version: Version
    documents: Documents
    reachable: bool = Field(description="Whether its file or Redis answers.")
    age: float = Field(description="Seconds since this copy was known to be current.")
    problem: str = Field(default="", description="Only while there is one.")


class Health(BaseModel):
    status: Literal["ok", "degraded", "failed"]
    replica: str = Field(description="The one that answered.")
    blocklist: BlocklistHealth
