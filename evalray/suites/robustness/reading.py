"""A run's examples: from any table, a file without a header such as RobTest's, or another run."""

import heapq
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import Any

from evalray.data import TEXT, Field, Layout, Row, Source, read_rows
from evalray.data.cells import without_zero_decimals
from evalray.data.layouts import UnknownColumnsError
from evalray.data.locations import hub_name, local_path
from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.runs import RunFolder
from evalray.runs.location import find_run
from evalray.settings import SourceSettings, flag_of
from evalray.suites.reading import chosen
from evalray.suites.robustness.dimensions import DimensionSettings
from evalray.suites.robustness.labels import as_number
from evalray.suites.robustness.schema import CLEAN, EXAMPLE, VARIANT
from evalray.suites.robustness.settings import RobustnessSettings

_LABEL = Field("label", ("labels", "gold_label", "class", "sentiment", "category", "toxic"))
_SINGLE = ("sentence", "comment_text", "comment", "review", "tweet", *TEXT.aliases)
_FIRST = ("sentence1", "premise", "question1", "text1", "text_a")
_SECOND = ("text_pair", "sentence2", "hypothesis", "question2", "text2", "text_b")
# AG News and its relatives, whose classes count from 1.
_TITLED = (Field("class_index"), Field("title"), Field("description"))
LAYOUTS: tuple[Layout, ...] = (
    (Field("text", (*_FIRST, *_SINGLE)), Field("pair", _SECOND), _LABEL),
    (Field("question"), Field("sentence"), _LABEL),
    (Field("text", _SINGLE), _LABEL),
    _TITLED,
)
_HEADERS = (("class_index", "title", "description"), ("text", "label"), ("label", "text"))
_WITHOUT_HEADER = (
    " A file without a header must open with its first row: a text and a label, or a class from 1, "
    "a title and a description."
)
_ROWS_TO_RECOGNISE = 50
_SPLIT_FILE = re.compile(
    r"(train|dev|val|valid|validation|test)\.(csv|tsv|jsonl?|parquet|xlsx)(\.(gz|bz2|xz|zstd?))?"
)

# The settings that chose the examples and made their variants.
_INHERITED = (
    *SourceSettings.model_fields,
    *DimensionSettings.model_fields,
    *("offset", "sample", "seed", "side", "dimension", "mode", "setting", "degree", "aug_num"),
)
_FACTS = ("first_class", "pairs", "dimensions", "measures")


def read_examples(
    settings: RobustnessSettings, facts: dict[str, Any], usual_split: str = "test"
) -> Iterator[dict[str, Any]]:
    """`text` is the side to perturb. `facts` learns how the data was read."""
    source = _choose_split(settings.source, facts, usual_split)
    rows: Iterable[Row] = chosen(_rows(source, facts), settings)
    if settings.sample:
        drawn = heapq.nsmallest(
            settings.sample, enumerate(rows), key=lambda one: derive_seed(settings.seed, one[1].id)
        )
        rows = [row for _, row in sorted(drawn, key=lambda one: one[0])]
    for row in rows:
        first, second = _texts(row.values)
        if settings.side == "second" and second is None:
            raise InputError(
                f"--side second needs pairs, and {row.origin} has one text. "
                "Name the second with --column pair=NAME."
            )
        facts |= {"first_class": int("class_index" in row.values), "pairs": second is not None}
        text, other = (second, first) if settings.side == "second" else (first, second)
        label = _label(row)
        yield {
            "id": row.id,
            "row_hash": derive_seed(first, second, label),
            "text": text,
            "other_text": other,
            "data_label": label,
        }


def first_texts(source: Source, count: int) -> list[str]:
    """Up to the first broken row, which the run itself may never come to."""
    texts: list[str] = []
    with suppress(InputError):
        texts += (
            _texts(row.values)[0] for row in islice(_rows(_choose_split(source, {}), {}), count)
        )
    return texts


def _choose_split(source: Source, facts: dict[str, Any], usual: str = "test") -> Source:
    """A folder of splits stands for one of them: with its training rows a model looks too good."""
    folder = local_path(source.location)
    try:
        paths = sorted(folder.iterdir())
    except OSError:
        return source
    splits = {found[1]: path for path in paths if (found := _SPLIT_FILE.fullmatch(path.name))}
    if not splits:
        return source
    wanted = source.split or (next(iter(splits)) if len(splits) == 1 else usual)
    if wanted not in splits:
        raise InputError(
            f"{folder} has no split '{wanted}'. Pass --split with one of: {', '.join(splits)}."
        )
    facts["split_file"] = splits[wanted].name
    return replace(source, location=str(splits[wanted]), split=None)


def _rows(source: Source, facts: dict[str, Any]) -> Iterator[Row]:
    rows = read_rows(source, LAYOUTS)
    try:
        return chain([next(rows)], rows)
    except InputError as error:
        is_open = not source.columns and not hub_name(source.location)
        header = next((one for one in _HEADERS if is_open and _fits(source, one)), None)
        if header is None:
            is_about_columns = is_open and isinstance(error, UnknownColumnsError)
            raise InputError(f"{error}{_WITHOUT_HEADER * is_about_columns}") from None
    facts["header"] = list(header)
    return read_rows(replace(source, header=header), LAYOUTS)


def _fits(source: Source, header: tuple[str, ...]) -> bool:
    """Whether the first line is data in this layout, and no header with names unknown to us."""
    rows: list[Row] = []
    # A broken row further down is reported when the file is read in earnest.
    with suppress(InputError):
        rows += islice(read_rows(replace(source, header=header), LAYOUTS), _ROWS_TO_RECOGNISE)
    labels = [_label_cell(row) for row in rows]
    if not labels:
        return False
    # A number where the last text belongs shows another layout, such as id, text and label.
    if as_number(rows[0].values.get("description") or rows[0].values.get("text") or "") is not None:
        return False
    first = as_number(labels[0])
    if "class_index" in header:
        return bool(first)
    return first is not None or (labels[0] in labels[1:] and 2 * len(set(labels)) <= len(labels))


def _texts(values: Mapping[str, str | None]) -> tuple[str, str | None]:
    cells = {name: (text or "").strip() for name, text in values.items()}
    if "title" in cells:
        return f"{cells['title']} {cells['description']}".strip(), None
    if "question" in cells:
        return cells["question"], cells["sentence"]
    return cells["text"], cells.get("pair")


def _label_cell(row: Row) -> str:
    label = (row.values.get("label") or row.values.get("class_index") or "").strip()
    return without_zero_decimals(label)


def _label(row: Row) -> str:
    if label := _label_cell(row):
        return label
    raise InputError(
        f"{row.origin} has no label. Fill it in, remove the row, or name another column with "
        "--column label=NAME."
    )


class Replay:
    """The variants that an earlier run saved, as the input of a run on another model."""

    def __init__(self, settings: RobustnessSettings) -> None:
        assert settings.replay is not None
        self._folder = RunFolder(find_run(settings.replay))
        self._manifest = manifest = self._folder.read_manifest()
        if manifest.suite != "robustness" or manifest.status != "finished":
            raise InputError(
                f"--replay {settings.replay} is a {manifest.suite} run that is {manifest.status}. "
                "Give a finished robustness run."
            )
        if settings.output and settings.overwrite and self._is_at(settings.output):
            raise InputError("-o is the run to --replay, which --overwrite would destroy.")
        saved = {name: manifest.settings[name] for name in _INHERITED if name in manifest.settings}
        # Runs from before this setting took every synonym.
        saved.setdefault("synonym_lm", "none")
        source = RobustnessSettings.parse({**saved, "model": settings.model})
        inherited = {name: getattr(source, name) for name in _INHERITED}
        for name in settings.model_fields_set.intersection(_INHERITED):
            if getattr(settings, name) != inherited[name]:
                raise InputError(
                    f"--replay takes the variants as they were made, with {flag_of(name)} "
                    f"{inherited[name]!r}. Drop {flag_of(name)}."
                )
        self._limit = settings.limit
        limit = settings.limit or manifest.settings["limit"]
        self.settings = settings.model_copy(update={**inherited, "limit": limit})

    @property
    def facts(self) -> dict[str, Any]:
        read = self._manifest.input
        made_on = read.get("replayed_from", self._manifest.settings["model"])
        return {name: read[name] for name in _FACTS} | {"replayed_from": made_on}

    def rows(self) -> Iterator[dict[str, Any]]:
        return islice(self._examples(), self._limit)

    def _examples(self) -> Iterator[dict[str, Any]]:
        for shard in self._folder.shards(["example", *EXAMPLE.names, *VARIANT.names]):
            for example, own in groupby(shard.to_pylist(), lambda sample: sample["example"]):
                samples = list(own)
                yield {
                    "id": example,
                    **{name: samples[0][name] for name in EXAMPLE.names},
                    "variants": [_variant(one) for one in samples if one["group"] != CLEAN],
                }

    def _is_at(self, output: str) -> bool:
        try:
            return find_run(output).resolve() == self._folder.path.resolve()
        except InputError:
            return False


def _variant(sample: dict[str, Any]) -> dict[str, Any]:
    """A text that the earlier model failed on is still a variant."""
    cells = {name: sample[name] for name in VARIANT.names if sample[name] is not None}
    return cells if sample["variant"] is None else cells | {"error": None}
