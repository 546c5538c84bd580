"""What a caller may send to `/v1/selfcheck`."""

from typing import Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from evalray.serve.schemas import Body, ChatMessage, ChatRequest, Text, check_order
from evalray.suites.selfcheck.settings import DEFAULT_SAMPLES, DEFAULT_TOKENS

# Most scorers' work is the product of the sentences and the samples.
MOST_SENTENCES = 200


class SelfcheckRequest(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Who built the ferry?", "num_samples": 5}]}
    )

    prompt: Text | None = Field(
        default=None, description="What the model is asked, for the answer or samples not sent."
    )
    messages: list[ChatMessage] | None = Field(
        default=None, min_length=1, description="A conversation, in place of a prompt."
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

    @field_validator("messages")
    @classmethod
    def _check_order(cls, turns: list[ChatMessage]) -> list[ChatMessage]:
        return check_order(turns)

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
