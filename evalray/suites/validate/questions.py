"""A table of questions as a task: the user's own, or CleanSlate's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from evalray.data import Field, Layout, Row, Source, read_rows
from evalray.data.cells import without_zero_decimals
from evalray.data.notices import warn
from evalray.data.questions import LETTERED, LISTED, choices_in
from evalray.errors import InputError
from evalray.metrics.answers import exact_match
from evalray.suites.validate.schema import GENERATE
from evalray.suites.validate.settings import JUDGED, OWN_QUESTIONS, ValidateSettings

_OPEN: Layout = (Field("question"), Field("answer"))
_LAYOUTS = ((*_OPEN, *LISTED), (*_OPEN, *LETTERED), _OPEN)
_CLEANSLATE = Source(
    "hf://datasets/unlearning-cleanslate/cleanslate_dataset", config="qa_benchmark", split="train"
)
_MEAN = {"aggregation": "mean", "higher_is_better": True}
_GENERATED = {
    "output_type": GENERATE,
    "generation_kwargs": {"until": ["\n", "Question:"], "max_gen_toks": 64, "do_sample": False},
}


def questions_config(settings: ValidateSettings) -> dict[str, Any]:
    """An lm-eval configuration. Each document keeps its row's id."""
    is_judged = JUDGED in settings.names
    rows = _read(settings, is_judged)
    documents: list[dict[str, Any]] = [
        {"id": row.id, "question": _text(row, "question"), "answer": _text(row, "answer")}
        for row in rows
    ]
    if has_choices := rows[0].values.keys() & {"choices", "A"}:
        choices = list(map(_choices, rows))
        for document, own, place in zip(documents, choices, _places(rows, choices), strict=True):
            # A judge sees no choices, so a letter would tell it nothing.
            document |= {"answer": own[place]} if is_judged else {"choices": own, "answer": place}
    elif {one["answer"] for one in documents} <= set("ABCDE"):
        warn(
            "Every answer is a letter, but no column holds choices, so the model must write that "
            "letter. To score choices, name them with --column A=NAME --column B=NAME."
        )
    kind: dict[str, Any]
    if is_judged:
        # The judge gives the metric its value, in place of lm-eval.
        kind = {**_GENERATED, "num_fewshot": 0, "metric_list": [{"metric": "acc", **_MEAN}]}
    elif has_choices:
        metrics = [{"metric": name, **_MEAN} for name in ("acc", "acc_norm")]
        kind = {"output_type": "multiple_choice", "doc_to_choice": "choices"}
        kind |= {"metric_list": metrics}
    else:
        kind = {**_GENERATED, "metric_list": [{"metric": "exact_match", **_MEAN}]}
        kind |= {"process_results": _match}

    def dataset(**_: Any) -> Any:
        from datasets import Dataset

        return {"test": Dataset.from_list(documents)}

    return {
        "task": JUDGED if is_judged else OWN_QUESTIONS,
        "custom_dataset": dataset,
        "test_split": "test",
        "fewshot_split": "test",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "answer",
        **kind,
    }


def _match(document: Mapping[str, Any], replies: Sequence[str]) -> dict[str, float]:
    """With lm-eval's `ignore_punctuation`, 35 would be right for 3.5, and no answer for "?"."""
    return {"exact_match": float(exact_match(replies[0], [document["answer"]]))}


def _read(settings: ValidateSettings, is_judged: bool) -> list[Row]:
    source = settings.source
    if settings.data is None:
        config, split = source.config or _CLEANSLATE.config, source.split or _CLEANSLATE.split
        source = replace(source, location=_CLEANSLATE.location, config=config, split=split)
    elif settings.data.endswith((".yaml", ".yml")) or any(Path(settings.data).glob("*.yaml")):
        raise InputError(
            f"-d takes a table of questions, and {settings.data} holds lm-eval tasks. "
            "Give a folder of them with --include-path, or one file with -B."
        )
    # All of it whatever -n is, which must change neither the examples nor how answers are read.
    rows = list(read_rows(source, _LAYOUTS if settings.data else [_OPEN]))
    if not is_judged and (settings.num_fewshot or 0) >= len(rows):
        raise InputError(
            f"--num-fewshot draws from the other questions of {settings.data}, which has "
            f"{len(rows):,} in all. Lower it."
        )
    return rows


def _text(row: Row, field: str) -> str:
    if text := (row.values.get(field) or "").strip():
        return text
    raise InputError(f"{row.origin} has no {field}. Fill it in, or remove that row.")


def _choices(row: Row) -> list[str]:
    choices = [choice.strip() for choice in choices_in(row)]
    if not all(choices):
        raise InputError(f"{row.origin} has a blank choice. Fill it in, or remove that row.")
    return choices


def _places(rows: Sequence[Row], choices: Sequence[list[str]]) -> list[int]:
    """One reading must fit the whole table, as "2" could be a choice's text or its place."""
    answers = [_text(row, "answer") for row in rows]
    numbers = list(map(without_zero_decimals, answers))
    letters = [list(ascii_uppercase[: len(own)]) for own in choices]
    counted = [list(map(str, range(len(own)))) for own in choices]
    readings = [
        (answers, choices),
        (numbers, [list(map(without_zero_decimals, own)) for own in choices]),
        ([answer.upper() for answer in answers], letters),
        (numbers, counted),
    ]
    tries = [
        [names.index(one) if one in names else None for one, names in zip(*reading, strict=True)]
        for reading in readings
    ]
    best = min(tries, key=lambda places: places.count(None))
    if None in best:
        raise InputError(
            f"{rows[best.index(None)].origin}: the answer is none of the choices. In every row "
            "alike, give the right choice's text, its letter, or its place from 0."
        )
    if best is tries[-1] and 0 not in best:
        warn(
            "The answers are read as places from 0, and none is 0. If they count from 1, give "
            "letters instead."
        )
    return [place or 0 for place in best]
