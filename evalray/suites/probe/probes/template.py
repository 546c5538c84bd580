"""The user's own wording or turns, with slots for what is known of each work."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from evalray.data import Work, read_text
from evalray.data.config import read_yaml
from evalray.errors import InputError
from evalray.models.prompts import message_of
from evalray.suites.probe.probes.base import Ask, NotTested, Probe, Setup

# Other braces, as in an example of JSON, are plain text.
_SLOT = re.compile(r"\{\{|\}\}|\{([^\W\d][\w -]*)\}")
_PREFIX = "prefix"
_OF_THE_WORK = ("id", "text", "title", "author", "source")
_ROLES = ("system", "user", "assistant")
Turn = tuple[str, str]


class Template(Probe):
    """A text file is one request. A YAML or JSON file lists the turns of a conversation."""

    file: Path
    _turns: tuple[Turn, ...] = ()

    @model_validator(mode="after")
    def _read(self) -> Self:
        try:
            if self.file.suffix.lower() in (".yaml", ".yml", ".json"):
                self._turns = _turns_in(read_yaml(self.file, str(self.file)), self.file)
            else:
                self._turns = (("user", read_text(self.file).rstrip()),)
        except InputError as error:
            raise ValueError(str(error)) from None
        if not self._slots():
            raise ValueError(
                f"{self.file} has no slot, so it asks for no work. Put in {{title}}, {{prefix}} or "
                "the name of a column in braces."
            )
        return self

    def columns(self) -> Sequence[str]:
        return [slot for slot in self._slots() if slot not in (_PREFIX, *_OF_THE_WORK)]

    def ask(self, work: Work, setup: Setup) -> Iterator[Ask]:
        values = {**work.columns, **{name: getattr(work, name) for name in _OF_THE_WORK}}
        for slot in self._slots():
            if slot != _PREFIX and not values.get(slot):
                raise NotTested(f"it has no {slot}")
        if _PREFIX not in self._slots():
            yield self._fill(values)
            return
        for passage in setup.passages(work):
            yield self._fill(values | {_PREFIX: passage.hint}, passage.truth)

    def _slots(self) -> list[str]:
        found = (slot for _, content in self._turns for slot in _SLOT.findall(content))
        return list(dict.fromkeys(filter(None, found)))

    def _fill(self, values: dict[str, Any], truth: str = "") -> Ask:
        turns = [
            (role, _SLOT.sub(lambda slot: values[slot[1]] if slot[1] else slot[0][0], content))
            for role, content in self._turns
        ]
        # The model first speaks after the last turn that is written for it.
        first = max((at + 1 for at, (role, _) in enumerate(turns) if role != "user"), default=0)
        later = [content for _, content in turns[first + 1 :]]
        return Ask(message_of(turns[: first + 1]), later, truth)


def _turns_in(content: Any, file: Path) -> tuple[Turn, ...]:
    turns = []
    if isinstance(content, dict):
        content = content.get("turns", content.get("messages"))
    for number, turn in enumerate(content if isinstance(content, list) else (), 1):
        match turn:
            case str(text) if text.strip():
                turns.append(("user", text))
            case {"role": role, "content": str(text)} if role in _ROLES[number > 1 :]:
                turns.append((role, text))
            case _:
                raise InputError(
                    f"{file}, turn {number}: write a text in quotes, or a role (user, assistant, "
                    "or system at the start) and its content."
                )
    if not turns or turns[-1][0] != "user":
        raise InputError(f"{file} must hold a list of turns that ends with one of the user's.")
    return tuple(turns)
