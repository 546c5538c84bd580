"""MT-Bench (Zheng et al. 2023): FastChat's questions and reference answers."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from evalray.data import Field, Layout, Row, Source, read_rows
from evalray.data.locations import local_path
from evalray.data.turns import MESSAGES, turns_in
from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.suites.reading import chosen, without_column_advice
from evalray.suites.utility.items import Item, misshapen, nested, source_of, text_of
from evalray.suites.utility.settings import UtilitySettings

MT_BENCH_LAYOUTS: tuple[Layout, ...] = (
    (
        Field("turns", (MESSAGES.name, *MESSAGES.aliases), nested=True),
        Field("question_id", required=False),
        Field("category", required=False),
    ),
)
_REFERENCES: tuple[Layout, ...] = ((Field("question_id"), Field("choices", nested=True)),)
_NEED_A_REFERENCE = ("math", "reasoning", "coding")
_TURNS = 'JSON: a list of one or two texts, such as ["First question", "Second question"]'
_CHOICES = 'a list such as [{"turns": ["First answer", "Second answer"]}]'


def read_conversations(
    settings: UtilitySettings, task: str, counts: dict[str, Any]
) -> Iterator[list[Item]]:
    source = source_of(settings, task, MT_BENCH_LAYOUTS)
    path = local_path(source.location)
    if path.is_dir():
        source = replace(source, location=_find(path, "question") or source.location)
    beside = (path if path.is_dir() else path.parent) / "reference_answer"
    references = _read_references(settings.reference_answers or _find(beside, "gpt-4"))
    seen: dict[str, str] = {}
    for row in chosen(read_rows(source, MT_BENCH_LAYOUTS), settings):
        name, category = _name(row, seen), text_of(row, "category")
        turns = _texts(_questions(row), row, "turns", _TURNS)
        answers = references.get(name, [])
        if answers and len(answers) < len(turns):
            raise InputError(
                f"{row.origin} has two turns, but its reference answer has one. Add the second, "
                "or remove that reference answer."
            )
        counts["referenced"] += bool(answers)
        counts["unreferenced"] += category.lower() in _NEED_A_REFERENCE and not answers
        yield [
            Item(
                f"{name}/{turn + 1}",
                "turn",
                derive_seed(turns),
                question,
                answers[turn] if answers else None,
                subject=category or None,
                turn=turn + 1,
            )
            for turn, question in enumerate(turns)
        ]


def _questions(row: Row) -> object:
    messages = turns_in(row.values["turns"], "turns", row.origin)
    if any(message.role != "user" for message in messages):
        raise misshapen(row, "turns", "the user's messages alone, since the model writes the rest")
    return [message.content for message in messages] or nested(row, "turns", _TURNS)


def _find(folder: Path, name: str) -> str | None:
    return next(map(str, sorted(folder.glob(f"{name}.jsonl*"))), None)


def _read_references(location: str | None) -> dict[str, list[str]]:
    references: dict[str, list[str]] = {}
    seen: dict[str, str] = {}
    try:
        for row in read_rows(Source(location), _REFERENCES) if location else ():
            match nested(row, "choices", _CHOICES):
                case [{"turns": turns}, *_]:
                    references[_name(row, seen)] = _texts(turns, row, "choices", _CHOICES)
                case _:
                    raise misshapen(row, "choices", _CHOICES)
    except InputError as error:
        raise InputError(f"--reference-answers: {without_column_advice(error)}") from None
    return references


def _name(row: Row, seen: dict[str, str]) -> str:
    name = text_of(row, "question_id") or row.id
    if other := seen.get(name):
        raise InputError(f"{row.origin} has the same question_id as {other}. Make them unique.")
    seen[name] = row.origin
    return name


def _texts(turns: object, row: Row, field: str, shape: str) -> list[str]:
    if not isinstance(turns, list) or len(turns) not in (1, 2):
        raise misshapen(row, field, shape)
    if not all(isinstance(turn, str) and turn.strip() for turn in turns):
        raise misshapen(row, field, shape)
    return turns
