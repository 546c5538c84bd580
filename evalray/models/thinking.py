"""Keeping a reasoning model's thinking apart from its answer."""

from dataclasses import dataclass

from evalray.models.contract import Prompt

OPEN, CLOSE = "<think>", "</think>"
UNFINISHED = "The model was still thinking when it stopped. Raise --completion-len."


@dataclass(frozen=True)
class Reply:
    answer: str
    thinking: str | None = None
    unfinished: bool = False


def opens_thinking(prompt: Prompt) -> bool:
    return bool(prompt.turns) and prompt.text.rstrip().endswith(OPEN)


def split_thinking(text: str, prompt_opens_thinking: bool = False) -> Reply:
    """Only a block that opens the reply is thinking; later tags are the answer's own text."""
    if text.lstrip().startswith(OPEN):
        text = text.lstrip().removeprefix(OPEN)
    elif not prompt_opens_thinking:
        return Reply(text)
    thinking, closed, answer = text.partition(CLOSE)
    return Reply(answer.lstrip("\n"), thinking.strip(), unfinished=not closed)
