"""A run as RobTest's tables, and its variants as training data."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from evalray.errors import InputError
from evalray.suites.analysis import Analysis, Artifact, Sheet
from evalray.suites.robustness.labels import as_number
from evalray.suites.robustness.schema import CLEAN

_METRICS = ["average", "worst"]
_SPLITS = ("train", "dev", "val", "valid", "validation", "test")
_COLUMNS = ["example", "group", "variant", "other_text", "data_label", "label"]


def reference_tables(analysis: Analysis, group: str | None) -> list[Sheet | Artifact]:
    """One for each dimension, under the name that RobTest gives its file."""
    settings, read = analysis.manifest.settings, analysis.manifest.input
    wanted = [name for name in read["dimensions"] if group in (None, name)]
    if not wanted:
        choices = ", ".join(read["dimensions"]) or "none, as its only --degree is 0"
        raise InputError(f"--format robtest has a table for each dimension. The run has {choices}.")
    means = analysis.measurements.groupby("group")[_METRICS].mean()
    data = PurePath(settings["data"].removeprefix("example:"))
    stem = data.name.partition(".")[0]
    parts = (
        (data.parent.name if stem in _SPLITS else "") or stem,
        PurePath(settings["model"]).name,
    )
    prefix = re.sub(r"[^\w.-]", "-", "_".join(parts))

    def rows(dimension: str) -> Iterator[list[Any]]:
        own = [one for one in analysis.manifest.groups if one.startswith(f"{dimension}@")]
        degrees = {CLEAN: 0, **{one: float(one.partition("@")[2]) for one in own}}
        for one, degree in {**degrees, dimension: "total score"}.items():
            values = means.loc[one].astype(object)
            yield [degree, *values.where(values.notna(), None)]

    return [Sheet(f"{prefix}_{name}.csv", ["degree", *_METRICS], rows(name)) for name in wanted]


def training_data(analysis: Analysis, group: str | None) -> list[Sheet | Artifact]:
    """As JSON lines, since a CSV file must alter the texts that look like formulas."""
    return [Artifact("train.jsonl", partial(_write_training_data, analysis, group))]


def _write_training_data(analysis: Analysis, group: str | None, path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(json.dumps(record) + "\n" for record in _records(analysis, group))


def _records(analysis: Analysis, group: str | None) -> Iterator[dict[str, Any]]:
    """Each example, and each of its variants once."""
    read = analysis.manifest.input
    numbers = {label: as_number(label) for label in read["class_of_label"]}
    are_numbers = None not in numbers.values()
    is_second = analysis.manifest.settings["side"] == "second"
    for shard in analysis.folder.shards(_COLUMNS):
        seen = set()
        for sample in shard.to_pylist():
            own, text, label = sample["group"], sample["variant"], sample["data_label"]
            is_wanted = own == CLEAN or group in (None, own, own.partition("@")[0])
            if text is None or not is_wanted or (sample["example"], text) in seen:
                continue
            seen.add((sample["example"], text))
            texts = {"text": text}
            if (other := sample["other_text"]) is not None:
                texts["text"], texts["text_pair"] = (other, text) if is_second else (text, other)
            yield texts | {
                "label": (numbers[label] or 0) - read["first_class"] if are_numbers else label,
                "label_name": sample["label"],
                "example": sample["example"],
                "group": own,
            }
