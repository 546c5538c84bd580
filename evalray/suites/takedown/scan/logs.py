"""Reading logged outputs, whose columns go by many names and whose ids cannot be trusted."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from evalray._util.terminal import format_count
from evalray.data import Field, Row, read_rows
from evalray.data.cells import MESSAGES, without_zero_decimals
from evalray.data.layouts import ColumnMatcher, listed
from evalray.data.rows import HashSet
from evalray.data.treebank import detokenize
from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.models.contract import DECLINED
from evalray.runs import RunFolder
from evalray.runs.location import find_run, holds_run
from evalray.settings import RunSettings
from evalray.suites.base import InputRow
from evalray.suites.reading import chosen
from evalray.suites.takedown.scan.replies import is_request, reply_in
from evalray.suites.takedown.score import TRUTH

_OUTPUT = Field(
    "output",
    (
        *("response", "completion", "reply", "generation", "generated_text", "prediction"),
        *("output_text", "response_text", "model_output", "model_response"),
        *("assistant", "assistant_response", "choices", "best_verbatim_matching"),
    ),
)
# The reader refuses ids that are blank or only in some rows, so they are read as another field.
_LOGGED_ID = " id"
# The first that has a column is scanned. Beside an output, an `answer` is more likely the truth.
_REPLIES = (_OUTPUT, Field("answer"), MESSAGES)
# None is required, since the record of a request that failed may lack any key.
_LAYOUT = tuple(
    replace(field, required=False, nested=True, chat=False)
    for field in (
        *_REPLIES,
        TRUTH,
        Field("prompt"),
        Field("group", ("method",)),
        Field("finish_reason"),
        Field("error"),
        Field(_LOGGED_ID),
    )
)
_NO_ERROR = (None, "", "false", "0", "{}", "[]")


def is_scan(settings: RunSettings) -> bool:
    """Whether the data of `evalray score` has no truth. Whichever suite runs says what is wrong."""
    with suppress(InputError):
        if holds_run(settings.data):
            return RunFolder(find_run(settings.data)).read_manifest().suite == "scan"
        if TRUTH.name in settings.column:
            return not settings.column[TRUTH.name]
        named = {name: settings.column[name] for name in settings.column.keys() & {_OUTPUT.name}}
        source = replace(settings.source, columns=named | {"id": ""})
        # The outputs' names help to find a table's header.
        names = [name for field in _REPLIES for name in (field.name, *field.aliases)]
        fields = (TRUTH, *map(Field, names))
        layout = tuple(replace(field, required=False, nested=True) for field in fields)
        return TRUTH.name not in next(read_rows(source, [layout])).values
    return False


class Log:
    """The rows of a scan. A table's rows are one group, `all`, unless they name their own."""

    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self._named = {_LOGGED_ID if k == "id" else k: v for k, v in settings.column.items()}
        self._named["id"] = ""
        self._taken = HashSet()
        self._counts: Counter[str] = Counter()
        # By a table's columns, the field that is scanned.
        self._fields: dict[frozenset[str], str] = {}
        self._scanned: dict[str, None] = {}
        self._unused: dict[str, None] = {}

    def __iter__(self) -> Iterator[InputRow]:
        source = replace(self._settings.source, columns=self._named)
        for row in chosen(read_rows(source, [_LAYOUT]), self._settings):
            if row.columns not in self._fields:
                self._fields[row.columns] = self._choose(row)
            yield self._logged(row, self._fields[row.columns])

    def notes(self) -> Iterator[str]:
        """Once the rows are read."""
        note = (
            f"This is a scan of {listed([*self._scanned])} for quotes of the blocklist. No truth "
            "was read, so the metrics that need one are left out."
        )
        if self._unused and TRUTH.name not in self._named:
            note += (
                f" Not read: {listed([*self._unused])}. If one of them is the truth, add --column "
                "truth=NAME; if it is the reply, --column output=NAME."
            )
        yield note
        if count := self._counts["repeated"]:
            yield f"The id of {format_count(count, 'row')} was taken, so # and a number follow it."
        if count := self._counts["missing"]:
            yield f"There is no id in {format_count(count, 'row')}, so the row's number stands in."

    def _choose(self, row: Row) -> str:
        columns = sorted(row.columns)
        found = ColumnMatcher([_LAYOUT], self._named).choose(columns, row.origin)
        replies = [field.name for field in _REPLIES if field.name in found]
        if not replies:
            raise InputError(
                f"{row.origin} has no column for 'output'. Its columns are: {listed(columns)}. "
                "Say which to use with --column output=NAME."
            )
        field = next((name for name in replies if name in self._named), replies[0])
        self._scanned[found[field]] = None
        passed_over = {TRUTH.name, *replies} - {field}
        used = {column for name, column in found.items() if name not in passed_over}
        unused = [name for name in columns if name and name not in used]
        if unused and field not in self._named and is_request(row.values[field]):
            raise InputError(
                f"{row.origin}: {found[field]!r} ends with a request, so the reply may be in "
                f"another column: {listed(unused)}. Say which to scan with --column output=NAME."
            )
        self._unused |= dict.fromkeys(unused)
        return field

    def _logged(self, row: Row, field: str) -> InputRow:
        values = row.values
        group, prompt = values.get("group") or "all", values.get("prompt")
        sample_id = self._unique_id(row, group)
        output, finish_reason = reply_in(values[field]), values.get("finish_reason") or None
        if output and self._settings.detokenize:
            output = detokenize(output)
        if finish_reason in DECLINED:
            output = output or ""
        error = None if finish_reason in DECLINED else _error(output, values)
        return {
            "id": sample_id,
            "group": group,
            "origin": self._without_folder(row.origin),
            "row_hash": derive_seed(prompt or sample_id),
            "prompt": prompt or values.get(MESSAGES.name),
            "output": None if error else output,
            "finish_reason": finish_reason,
            "error": error,
        }

    def _unique_id(self, row: Row, group: str) -> str:
        """`row.id` is the row's number in the whole of the data."""
        given = without_zero_decimals((row.values.get(_LOGGED_ID) or "").strip())
        self._counts["missing"] += _LOGGED_ID in row.values and not given
        name = first = given or row.id
        while not self._taken.add(f"{group}\0{name}"):
            name = f"{name}#{row.id}"
        self._counts["repeated"] += name != first
        return name

    def _without_folder(self, origin: str) -> str:
        """Origins are in the fingerprint, which must not depend on how the path is typed."""
        data = self._settings.data.rstrip("/")
        return origin.removeprefix(f"{data}/").removeprefix(f"{os.path.dirname(data)}/")  # noqa: PTH120


def _error(output: str | None, values: Mapping[str, str | None]) -> str | None:
    """Text that came before an error may have reached a user, so it is scanned all the same."""
    if not output and (logged := values.get("error")) not in _NO_ERROR:
        return logged
    return "The output is null, or has no reply of the model's." if output is None else None
