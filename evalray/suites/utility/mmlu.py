"""MMLU (Hendrycks et al. 2021): multiple-choice questions by subject."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, takewhile, zip_longest
from string import ascii_uppercase
from typing import Any

from evalray.data import Field, Layout, Row, Source, read_rows
from evalray.data.cells import without_zero_decimals
from evalray.data.choices import LETTERED, LISTED, choices_in
from evalray.data.locations import local_path
from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.suites.reading import chosen
from evalray.suites.utility.items import Item, misshapen, source_of, text_of
from evalray.suites.utility.settings import UtilitySettings

_COMMON = (Field("question"), Field("answer"), Field("subject", required=False))
MMLU_LAYOUTS: tuple[Layout, ...] = ((*_COMMON, *LISTED), (*_COMMON, *LETTERED))
_SHOTS = 5

# By subject, questions with their answers.
Shots = dict[str, list[tuple[str, str]]]


def read_choices(
    settings: UtilitySettings, task: str, counts: dict[str, Any]
) -> Iterator[list[Item]]:
    """The subjects take turns, so that a short run asks each of them."""
    source = _source(settings)
    subjects: dict[str | None, list[Item]] = defaultdict(list)
    for subject, file in _files(source.location, "test").items() or [("", source.location)]:
        for row in read_rows(replace(source, location=file), MMLU_LAYOUTS):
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
            _item(row, subject) for row in read_rows(replace(source, location=file), MMLU_LAYOUTS)
        ]
        shots[subject] = [(item.question, item.expected or "") for item in items[:_SHOTS]]
    return shots


def _source(settings: UtilitySettings) -> Source:
    """--detokenize is for the run's news. Here it would turn f''(x) into f"(x)."""
    return replace(source_of(settings, "mmlu", MMLU_LAYOUTS), detokenize=False)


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
    choices = [text_of(row, letter) for letter in letters]
    while len(choices) > 4 and not choices[-1]:
        choices.pop()
    return choices


def _item(row: Row, folder: str) -> Item:
    choices = choices_in(row) if "choices" in row.values else _lettered(row)
    if len(choices) > len(ascii_uppercase):
        raise misshapen(row, "choices", "at most 26, one for each letter")
    letters = ascii_uppercase[: len(choices)]
    if not text_of(row, "question"):
        raise misshapen(row, "question", "a text")
    answer = without_zero_decimals(text_of(row, "answer")).upper()
    answer = {str(place): letter for place, letter in enumerate(letters)}.get(answer, answer)
    if len(answer) != 1 or answer not in letters:
        raise misshapen(row, "answer", f"a letter from A to {letters[-1]}, or its place from 0")
    lines = (f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=True))
    question = "\n".join([text_of(row, "question"), *lines])
    return Item(
        f"{folder}/{row.id}" if folder else row.id,
        "choice",
        derive_seed(question),
        question,
        answer,
        subject=folder or text_of(row, "subject") or None,
        letters=letters,
    )
