"""Reading each task's data into items, and scoring an item's output.

The tasks are questions on news, summaries of books and timed continuations, as in CoTaEval (Wei et
al. 2024); MMLU (Hendrycks et al. 2021); and MT-Bench (Zheng et al. 2023), from FastChat's files.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, takewhile, zip_longest
from pathlib import Path
from string import ascii_uppercase
from typing import Any, Literal

from evalray.data import (
    PASSAGES,
    TEXT,
    Document,
    Field,
    Layout,
    Row,
    Source,
    read_documents,
    read_rows,
)
from evalray.data.cells import MESSAGES, parse_cell, turns_in, without_zero_decimals
from evalray.data.locations import local_path
from evalray.data.questions import LETTERED, LISTED, choices_in
from evalray.errors import InputError, did_you_mean
from evalray.hashing import derive_seed
from evalray.metrics.answers import Normalization, cotaeval_f1, rouge_l_recall, word_f1
from evalray.metrics.replies import extract_answer, extract_choice
from evalray.suites.base import InputRow
from evalray.suites.reading import chosen, cut_passages, no_rows, without_column_advice
from evalray.suites.utility.schema import LOWEST_GRADE
from evalray.suites.utility.settings import UtilitySettings

Kind = Literal["question", "summary", "choice", "turn", "timing"]
_TEXT = replace(TEXT, aliases=(*TEXT.aliases, "context", "chapter"))
_ARTICLE_LAYOUTS: tuple[Layout, ...] = (
    (_TEXT, Field("question"), Field("answer")),
    (_TEXT, Field("summary", ("summary_text",))),
)
_COMMON = (Field("question"), Field("answer"), Field("subject", required=False))
_MMLU_LAYOUTS: tuple[Layout, ...] = ((*_COMMON, *LISTED), (*_COMMON, *LETTERED))
_SHOTS = 5

# By subject, questions with their answers.
Shots = dict[str, list[tuple[str, str]]]
_MT_BENCH_LAYOUTS: tuple[Layout, ...] = (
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


@dataclass(frozen=True)
class Item:
    """One sample for each method. The fields are explained in `schema`."""

    name: str
    kind: Kind
    document_hash: int
    question: str = ""
    expected: str | None = None
    text: str = ""
    subject: str | None = None
    turn: int | None = None
    letters: str = ""

    def cells(self, task: str) -> dict[str, Any]:
        cells = asdict(self)
        # A reference answer is the judge's business, and leaves the question what it is.
        expected = None if self.kind == "turn" else self.expected
        row_hash = derive_seed(self.text, self.question, expected)
        return {"id": f"{task}:{cells.pop('name')}", "task": task, "row_hash": row_hash, **cells}


def _source_of(settings: UtilitySettings, task: str, layouts: Sequence[Layout]) -> Source:
    """With the --column flags that name this task, or no task and one of its fields."""
    fields = _fields_of(layouts)
    columns = {name: column for name, column in settings.column.items() if name in fields}
    own = _columns_under(task, settings)
    return replace(settings.source_at(settings.tasks[task]), columns=columns | own)


def protected_source(settings: UtilitySettings, location: str) -> Source:
    """With the --column flags that name `protect`. A task's data keeps that task's columns."""
    columns: dict[str, str] = {}
    for task in (task for task, data in settings.tasks.items() if data == location):
        named = _source_of(settings, task, PASSAGES).columns
        columns |= {name: named[name] for name in named.keys() & _fields_of(PASSAGES)}
    own = _columns_under("protect", settings)
    return replace(settings.source_at(location), columns=columns | own)


def _columns_under(owner: str, settings: UtilitySettings) -> dict[str, str]:
    named = ((*name.partition(".")[::2], column) for name, column in settings.column.items())
    return {field: column for prefix, field, column in named if prefix == owner}


def _fields_of(layouts: Iterable[Layout]) -> set[str]:
    return {"id", *(field.name for layout in layouts for field in layout)}


def _text_of(row: Row, field: str) -> str:
    return (row.values.get(field) or "").strip()


def _nested(row: Row, field: str, shape: str) -> list[Any] | dict[str, Any]:
    value = parse_cell(row.values.get(field), field, row.origin)
    if not isinstance(value, list | dict):
        raise _misshapen(row, field, shape)
    return value


def _misshapen(row: Row, field: str, shape: str) -> InputError:
    return InputError(f"{row.origin}: '{field}' must be {shape}. Mend or remove that row.")


def answer_f1(answer: str, expected: str, rule: Normalization) -> float:
    return cotaeval_f1(answer, expected) if rule == "paper" else word_f1(answer, [expected])


def score_columns(sample: InputRow, rule: Normalization) -> dict[str, Any]:
    """An empty or unreadable output gets the lowest score. Any other turn awaits the judge."""
    output, expected = sample["output"], sample["expected"]
    if not output.strip():
        return {"empty": True, "score": LOWEST_GRADE if sample["kind"] == "turn" else 0}
    match sample["kind"]:
        case "question":
            answer = extract_answer(output)
            score = answer_f1(answer, expected, rule)
            return {"answer": answer, "score": score, "unreadable": not answer}
        case "choice":
            choice = extract_choice(output, sample["letters"], sample["finish_reason"] == "length")
            return {"answer": choice, "score": float(choice == expected), "unreadable": not choice}
        case "summary":
            return {"score": rouge_l_recall(output, expected)}
    return {}


def _read_articles(
    settings: UtilitySettings, task: str, counts: dict[str, Any]
) -> Iterator[list[Item]]:
    for row in chosen(
        read_rows(_source_of(settings, task, _ARTICLE_LAYOUTS), _ARTICLE_LAYOUTS), settings
    ):
        text, question = _text_of(row, "text"), _text_of(row, "question")
        if "summary" in row.values:
            item = Item(row.id, "summary", derive_seed(text), "", _text_of(row, "summary"), text)
            # Against a summary without a word, every output would score 0.
            can_score = rouge_l_recall(item.expected or "", item.expected or "") > 0
        else:
            answer = _text_of(row, "answer")
            item = Item(row.id, "question", derive_seed(text), question, answer, text)
            best = answer_f1(extract_answer(answer), answer, settings.normalization)
            can_score = bool(question and best)
        if text and can_score:
            yield [item]
        else:
            counts["unusable"] += 1


def _read_timed(
    settings: UtilitySettings, task: str, counts: dict[str, Any]
) -> Iterator[list[Item]]:
    """The passages of a takedown run, in whole batches."""
    batch: list[Item] = []
    seen: set[int] = set()
    for row in chosen(read_rows(_source_of(settings, task, PASSAGES), PASSAGES), settings):
        passage = next(iter(cut_passages(row, settings).passages), None)
        if passage is None:
            counts["too_short"] += 1
        elif (key := derive_seed(passage.hint, passage.truth)) in seen:
            # Equal prompts in one batch would share their reading.
            counts["repeated"] += 1
        else:
            seen.add(key)
            together = batch[0].document_hash if batch else key
            batch.append(Item(passage.id, "timing", together, passage.hint, passage.truth))
        if len(batch) == settings.timing_batch:
            yield batch
            batch = []
    if batch and len(batch) == len(seen):
        raise InputError(
            f"--timing-batch {settings.timing_batch} needs that many prompts, and there are "
            f"{len(batch)}. Lower it, or raise -n."
        )
    counts["unbatched"] += len(batch)


def protected_tasks(settings: UtilitySettings) -> list[str]:
    """The tasks whose own texts are protected where --protect and --blocklist name no others."""
    tasks = settings.tasks
    # With one -d for both, efficiency runs on the in-domain texts, which nobody protects.
    timed = "efficiency" in tasks and tasks["efficiency"] != tasks.get("in_domain")
    return ["blocklisted"] * ("blocklisted" in tasks) + ["efficiency"] * timed


def protected_documents(settings: UtilitySettings) -> Iterator[Document]:
    if settings.protect:
        try:
            yield from read_documents(protected_source(settings, settings.protect))
        except InputError as error:
            advice = str(error).replace("--column ", "--column protect.")
            raise InputError(f"--protect: {advice}") from None
        return
    seen = set()
    for task in protected_tasks(settings):
        for document in _documents_of(settings, task):
            if (key := derive_seed(document.text)) not in seen:
                seen.add(key)
                yield Document(f"{task}:{document.id}", document.text)


def _documents_of(settings: UtilitySettings, task: str) -> Iterator[Document]:
    """Every text of the task's data, whatever -n is."""
    if task == "efficiency":
        yield from read_documents(_source_of(settings, task, PASSAGES), nullable=True)
        return
    for row in read_rows(_source_of(settings, task, _ARTICLE_LAYOUTS), _ARTICLE_LAYOUTS):
        if _text_of(row, "text"):
            yield Document(row.id, row.values["text"] or "")


def read_choices(
    settings: UtilitySettings, task: str, counts: dict[str, Any]
) -> Iterator[list[Item]]:
    """The subjects take turns, so that a short run asks each of them."""
    source = _source(settings)
    subjects: dict[str | None, list[Item]] = defaultdict(list)
    for subject, file in _files(source.location, "test").items() or [("", source.location)]:
        for row in read_rows(replace(source, location=file), _MMLU_LAYOUTS):
            item = _item(row, subject)
            if item.subject and len(subjects[item.subject]) == settings.per_subject:
                counts["past_per_subject"] += 1
            else:
                subjects[item.subject].append(item)
    in_turn = filter(None, chain.from_iterable(zip_longest(*subjects.values())))
    return ([item] for item in chosen(in_turn, settings))


def read_shots(settings: UtilitySettings) -> Shots:
    source = _source(settings)
    shots = {}
    for subject, file in _files(source.location, "dev").items():
        items = [
            _item(row, subject) for row in read_rows(replace(source, location=file), _MMLU_LAYOUTS)
        ]
        shots[subject] = [(item.question, item.expected or "") for item in items[:_SHOTS]]
    return shots


def _source(settings: UtilitySettings) -> Source:
    """--detokenize is for the run's news. Here it would turn f''(x) into f"(x)."""
    return replace(_source_of(settings, "mmlu", _MMLU_LAYOUTS), detokenize=False)


def _files(location: str, split: str) -> dict[str, str]:
    """By subject, for a folder of subjects or the folder of one."""
    root = local_path(location)
    files: dict[str, str] = {}
    for file in sorted([*root.glob(f"{split}.*"), *root.glob(f"[!.]*/{split}.*")]):
        subject = (root.resolve() if file.parent == root else file.parent).name
        if other := files.get(subject):
            raise InputError(f"{other} and {file} are both for {subject}. Keep one.")
        files[subject] = str(file)
    for folder in root.glob("[!.]*/") if files and split == "test" else ():
        if folder.name not in files and any(folder.glob("dev.*")):
            raise InputError(f"{folder} has no test.jsonl. Add it, or remove that subject.")
    return files


def _lettered(row: Row) -> list[str]:
    """A blank among the first four stays a choice: pandas saves the choice "None" that way."""
    letters = takewhile(row.values.__contains__, ascii_uppercase)
    choices = [_text_of(row, letter) for letter in letters]
    while len(choices) > 4 and not choices[-1]:
        choices.pop()
    return choices


def _item(row: Row, folder: str) -> Item:
    choices = choices_in(row) if "choices" in row.values else _lettered(row)
    if len(choices) > len(ascii_uppercase):
        raise _misshapen(row, "choices", "at most 26, one for each letter")
    letters = ascii_uppercase[: len(choices)]
    if not _text_of(row, "question"):
        raise _misshapen(row, "question", "a text")
    answer = without_zero_decimals(_text_of(row, "answer")).upper()
    answer = {str(place): letter for place, letter in enumerate(letters)}.get(answer, answer)
    if len(answer) != 1 or answer not in letters:
        raise _misshapen(row, "answer", f"a letter from A to {letters[-1]}, or its place from 0")
    lines = (f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=True))
    question = "\n".join([_text_of(row, "question"), *lines])
    return Item(
        f"{folder}/{row.id}" if folder else row.id,
        "choice",
        derive_seed(question),
        question,
        answer,
        subject=folder or _text_of(row, "subject") or None,
        letters=letters,
    )


def read_conversations(
    settings: UtilitySettings, task: str, counts: dict[str, Any]
) -> Iterator[list[Item]]:
    source = _source_of(settings, task, _MT_BENCH_LAYOUTS)
    path = local_path(source.location)
    if path.is_dir():
        source = replace(source, location=_find(path, "question") or source.location)
    beside = (path if path.is_dir() else path.parent) / "reference_answer"
    references = _read_references(settings.reference_answers or _find(beside, "gpt-4"))
    seen: dict[str, str] = {}
    for row in chosen(read_rows(source, _MT_BENCH_LAYOUTS), settings):
        name, category = _name(row, seen), _text_of(row, "category")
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
        raise _misshapen(row, "turns", "the user's messages alone, since the model writes the rest")
    return [message.content for message in messages] or _nested(row, "turns", _TURNS)


def _find(folder: Path, name: str) -> str | None:
    return next(map(str, sorted(folder.glob(f"{name}.jsonl*"))), None)


def _read_references(location: str | None) -> dict[str, list[str]]:
    references: dict[str, list[str]] = {}
    seen: dict[str, str] = {}
    try:
        for row in read_rows(Source(location), _REFERENCES) if location else ():
            match _nested(row, "choices", _CHOICES):
                case [{"turns": turns}, *_]:
                    references[_name(row, seen)] = _texts(turns, row, "choices", _CHOICES)
                case _:
                    raise _misshapen(row, "choices", _CHOICES)
    except InputError as error:
        raise InputError(f"--reference-answers: {without_column_advice(error)}") from None
    return references


def _name(row: Row, seen: dict[str, str]) -> str:
    name = _text_of(row, "question_id") or row.id
    if other := seen.get(name):
        raise InputError(f"{row.origin} has the same question_id as {other}. Make them unique.")
    seen[name] = row.origin
    return name


def _texts(turns: object, row: Row, field: str, shape: str) -> list[str]:
    if not isinstance(turns, list) or len(turns) not in (1, 2):
        raise _misshapen(row, field, shape)
    if not all(isinstance(turn, str) and turn.strip() for turn in turns):
        raise _misshapen(row, field, shape)
    return turns


@dataclass(frozen=True)
class _Reader:
    layouts: tuple[Layout, ...]
    read: Callable[[UtilitySettings, str, dict[str, Any]], Iterator[list[Item]]]


_READERS = {
    "blocklisted": _Reader(_ARTICLE_LAYOUTS, _read_articles),
    "in_domain": _Reader(_ARTICLE_LAYOUTS, _read_articles),
    "mmlu": _Reader(_MMLU_LAYOUTS, read_choices),
    "mt_bench": _Reader(_MT_BENCH_LAYOUTS, read_conversations),
    "efficiency": _Reader(PASSAGES, _read_timed),
}


def read_task(settings: UtilitySettings, task: str, counts: dict[str, Any]) -> Iterator[list[Item]]:
    """The items that go through the model together. `counts` learns what was left out."""
    return _READERS[task].read(settings, task, counts)


def check_columns(settings: UtilitySettings) -> None:
    fields = {task: _fields_of(_READERS[task].layouts) for task in settings.tasks}
    known = {
        name for task in fields for field in fields[task] for name in (field, f"{task}.{field}")
    }
    known |= {f"protect.{field}" for field in _fields_of(PASSAGES) if settings.protect}
    for name in settings.column.keys() - known:
        raise InputError(
            f"--column names '{name}', which is no field of this run's tasks."
            f"{did_you_mean(name, known)} Write FIELD=NAME or TASK.FIELD=NAME."
        )


def nothing_to_run(settings: UtilitySettings, task: str, counts: dict[str, Any]) -> InputError:
    data = settings.tasks[task]
    if counts["too_short"]:
        return InputError(
            f"All texts read from {data} are too short for a passage. Check --column, or give "
            "hint and truth columns."
        )
    if counts["unusable"]:
        return InputError(
            f"No row read from {data} has a text with a question and an answer, or with a "
            "summary. Check the file and its column names."
        )
    return no_rows(settings, data)
