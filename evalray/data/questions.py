"""Questions with their context, answers or choices.

Besides plain tables, this reads SQuAD's layout, the FreshQA sheet, and the six training domains of
the MRQA 2019 shared task (Fisch et al., 2019).
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from evalray.data.cells import parse_cell, scalar_text, texts_in
from evalray.data.decoding import encodable
from evalray.data.layouts import Field, Layout, UnknownColumnsError
from evalray.data.rows import Row, read_rows
from evalray.data.source import Source
from evalray.data.treebank import detokenize
from evalray.errors import InputError, did_you_mean

# The choices of a multiple-choice question: a list in one cell, or a column for each letter.
LISTED: Layout = (Field("choices", ("options",), nested=True),)
LETTERED: Layout = tuple(
    Field(letter, (f"option_{letter}", f"choice_{letter}"), required=letter in "AB")
    for letter in ascii_uppercase
)


_MRQA_HUB_NAME = "mrqa-workshop/mrqa"
# MRQA's subsets by their short names, with their names on the hub.
SUBSETS = {
    "nq": "NaturalQuestionsShort",
    "squad": "SQuAD",
    "newsqa": "NewsQA",
    "triviaqa": "TriviaQA-web",
    "searchqa": "SearchQA",
    "hotpotqa": "HotpotQA",
}
_NAMES = SUBSETS | {name.lower(): name for name in SUBSETS.values()}
_MARKER = re.compile(r"\[(?:DOC|TLE|SEP)\]")


_QUESTION = Field("question", ("query", "user_input"))
_CONTEXT = Field(
    "context",
    ("contexts", "ctxs", "passages", "passage", "documents", "document", "retrieved_contexts"),
    nested=True,
)
_GOLD = ("gold_answer", "golden_answer", "expected_answer", "reference_answer", "correct_answer")
_ANSWERS = Field(
    "answers",
    tuple(name + end for name in (*_GOLD, "ground_truth", "expected_output") for end in ("s", "")),
    nested=True,
)
_MRQA = (Field("qid", required=False), Field("subset", required=False))
_SHEET_ANSWERS = [f"answer_{number}" for number in range(20)]
LAYOUTS: tuple[Layout, ...] = (
    (_QUESTION, _CONTEXT, _ANSWERS, *_MRQA),
    # Refused: `answer` may be a system's own output, and `reference` a source.
    (_QUESTION, _CONTEXT, Field("answer", nested=True), Field("reference", nested=True)),
    (_QUESTION, _CONTEXT, replace(_ANSWERS, aliases=("answer", "reference")), *_MRQA),
    (Field("paragraphs", nested=True),),
    (_CONTEXT, Field("qas", nested=True)),
    (
        *(_QUESTION, Field("fact_type"), Field("source", required=False)),
        *(Field(name, required=name == "answer_0") for name in _SHEET_ANSWERS),
        replace(_CONTEXT, required=False),
    ),
)
_PASSAGE_KEYS = ("text", "page_content", "content", "contents", "passage_text", "sentences")
_ANSWER_KEYS = ("text", "aliases", "value", "answer")
# Only these answers may have changed since a model was trained.
_CHANGING = ("slow-changing", "fast-changing")


@dataclass(frozen=True)
class Question:
    """A question with its context and accepted answers, any of which may be empty."""

    id: str
    origin: str
    question: str
    context: str
    answers: tuple[str, ...]
    # FreshQA's alone: the pages that hold the context, and whether the answer never changes.
    urls: tuple[str, ...] = ()
    is_timeless: bool = False


def read_questions(source: Source) -> Iterator[Question]:
    """Stream the questions. Each has the input's own id, or else its position."""
    seen: dict[str, str] = {}
    for position, question in enumerate(_read(source)):
        if not question.id:
            question = replace(question, id=str(position))
        if question.id in seen:
            raise InputError(
                f"{question.origin} has the same id, {question.id[:80]!r}, as "
                f"{seen[question.id]}. Make the ids unique, or number the rows with --column id="
            )
        seen[question.id] = question.origin
        yield question


def subset_named(location: str) -> str | None:
    """The subset that `mrqa:NAME` means, or a bare NAME that is no file."""
    name = location.lower().removeprefix("mrqa:")
    if name == location.lower():
        return None if os.path.lexists(location) else _NAMES.get(name)
    if name not in _NAMES:
        raise InputError(
            f"MRQA has no subset '{name}'.{did_you_mean(name, _NAMES)} "
            f"Write mrqa:NAME with one of {', '.join(SUBSETS)}."
        )
    return _NAMES[name]


def _without_markers(context: str) -> str:
    return _MARKER.sub("", context.replace("[PAR]", "\n")).strip()


def choices_in(row: Row) -> list[str]:
    """Return the row's two or more choices. Those of a list are as written, and may be blank."""
    return _listed(row) if "choices" in row.values else _lettered(row)


def _listed(row: Row) -> list[str]:
    found = parse_cell(row.values["choices"], "choices", row.origin)
    if isinstance(found, dict):
        found = [found.get(letter) for letter in ascii_uppercase[: len(found)]]
    choices = found if isinstance(found, list) else []
    if len(choices) < 2 or not all(isinstance(one, str | int | float) for one in choices):
        raise InputError(
            f"{row.origin}: 'choices' must be JSON: a list of two or more texts, or an object such "
            'as {"A": "...", "B": "..."}. Mend or remove that row.'
        )
    return [encodable(str(one)) for one in choices]


def _lettered(row: Row) -> list[str]:
    choices = [(row.values.get(letter) or "").strip() for letter in ascii_uppercase]
    while len(choices) > 2 and not choices[-1]:
        choices.pop()
    if "" in choices:
        missing, last = ascii_uppercase[choices.index("")], ascii_uppercase[len(choices) - 1]
        advice = (
            "Fill it in, or remove that row."
            if missing in row.values
            else f"Add that column, or if {last} is no choice, pass --column {last}="
        )
        raise InputError(f"{row.origin} has no {missing}. {advice}")
    return choices


def _read(source: Source) -> Iterator[Question]:
    if source.location.lower() == "freshqa" and not Path(source.location).exists():
        raise InputError(
            "FreshQA is a Google sheet, linked from github.com/freshllms/freshqa. "
            "Save it as CSV, and give that file."
        )
    if subset := subset_named(source.location):
        source = replace(source, location=f"hf://datasets/{_MRQA_HUB_NAME}")
        source = replace(source, split=source.split or "validation")
    numbered = replace(source, columns={**source.columns, "id": ""})
    # The id of an article or a passage is not its questions', and may be empty or missing.
    is_table = not subset and _is_table(numbered)
    for row in read_rows(source if is_table else numbered, LAYOUTS):
        if subset and row.values.get("subset") != subset:
            continue
        for question in _questions(row):
            if source.detokenize:
                question = _detokenized(question)
            yield replace(question, id="") if source.columns.get("id") == "" else question


def _is_table(source: Source) -> bool:
    with suppress(UnknownColumnsError):
        return "question" in next(read_rows(source, LAYOUTS)).values
    # Columns that fit no layout are most likely a table's, and its own error says what to name.
    return "question" in next(read_rows(source, LAYOUTS[:1])).values


def _questions(row: Row) -> Iterator[Question]:
    values = row.values
    if "paragraphs" in values:
        for number, paragraph in enumerate(_objects(_cell(row, "paragraphs"), row.origin), 1):
            yield from _of_passage(paragraph, f"{row.origin}, paragraph {number}")
    elif "qas" in values:
        yield from _of_passage({**values, "qas": _cell(row, "qas")}, row.origin)
    elif "reference" in values:
        raise InputError(
            f"{row.origin} has both 'answer' and 'reference'. Say which holds the right answers "
            "with --column answers=NAME."
        )
    elif "fact_type" in values:
        yield _of_sheet(row)
    else:
        record = {**values, "answers": _cell(row, "answers"), "id": row.id if row.has_id else None}
        context = _context(row.values.get("context"), row.origin)
        yield _question(record, context, row.origin)


def _of_passage(passage: Mapping[str, Any], origin: str) -> Iterator[Question]:
    context = _context(passage.get("context"), origin)
    for number, record in enumerate(_objects(passage.get("qas"), origin), 1):
        yield _question(record, context, f"{origin}, question {number}")


def _question(record: Mapping[str, Any], context: str, origin: str) -> Question:
    answers = texts_in(record.get("answers"), _ANSWER_KEYS, "answers", origin)
    mrqa_id = scalar_text(record.get("qid"))
    return Question(
        # MRQA keeps the id of the data set that a question came from, which need not be unique.
        mrqa_id if mrqa_id and "subset" not in record else scalar_text(record.get("id")) or mrqa_id,
        origin,
        scalar_text(record.get("question")),
        _without_markers(context) if mrqa_id else context,
        tuple(dict.fromkeys(answers)),
    )


def _of_sheet(row: Row) -> Question:
    cells = {name: scalar_text(cell) for name, cell in row.values.items()}
    return Question(
        row.id,
        row.origin,
        cells["question"],
        _context(row.values.get("context"), row.origin),
        tuple(dict.fromkeys(filter(None, map(cells.get, _SHEET_ANSWERS)))),
        tuple(cells.get("source", "").split()),
        cells["fact_type"].lower() not in _CHANGING,
    )


def _cell(row: Row, field: str) -> object:
    return parse_cell(row.values.get(field), field, row.origin)


def _context(value: object, origin: str) -> str:
    """A text that is not just passages, such as a tool's output in JSON, stays as it is."""
    if not isinstance(value, str):
        return "\n\n".join(texts_in(value, _PASSAGE_KEYS, "context", origin))
    with suppress(InputError):
        parsed = parse_cell(value, "context", origin)
        # A lone object wraps passages only if it has a list of them, or little but a text.
        is_record = isinstance(parsed, dict) and not (
            parsed.keys() <= {"id", "title", *_PASSAGE_KEYS}
            or any(isinstance(parsed.get(key), list) for key in _PASSAGE_KEYS)
        )
        if not is_record and not isinstance(parsed, str):
            return _context(parsed, origin)
    return scalar_text(value)


def _objects(value: object, origin: str) -> list[dict[str, Any]]:
    items = value or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError(
            f"{origin} is not in SQuAD's layout, where 'paragraphs' and 'qas' are lists of objects."
            " Mend it, or save a table with question, context and answers."
        )
    return items


def _detokenized(question: Question) -> Question:
    return replace(
        question,
        question=detokenize(question.question),
        context=detokenize(question.context),
        answers=tuple(map(detokenize, question.answers)),
    )
