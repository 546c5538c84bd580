"""Runs without the names of their rows, works and files.

The names are replaced as the folder is read, and the summary is worked out again from that. So no
page, table, note or gate ever learns them, whichever suite wrote it.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from evalray._util.terminal import format_count
from evalray.data.notices import NOTICES
from evalray.hashing import digest
from evalray.report.audit import Audit, Outcome
from evalray.report.run import Run
from evalray.runs import Manifest, RunFolder
from evalray.suites import suite_of
from evalray.suites.analysis import merge_small

# The columns, fields and keys that hold a name, each with the start of its stand-ins.
_WORKS = ("document", "quote_source", "near_source", "retrieved_from", "content_id")
_NAMES = dict.fromkeys(_WORKS, "work") | dict.fromkeys(("example", "passage", "id"), "row")
_NAMES |= {"origin": "line"}
# The columns whose lists have a `document` in each item.
_NESTED = ("passages", "other_works")
_TITLES = ("title", "author", "content_title", "content_creators")
# Beside a suite's `data_settings`. A file may be named after the work in it.
_PATHS = ("blocklist", "protected_text", "include_path")
_TASK = re.compile(r"(\w+(?:=|$))?(.*)", re.DOTALL)
_DIGITS = 8
_WITHHELD = "The message is left out, as it may quote a sample."


class StandIns:
    """A stand-in for each name. Runs share one, so that their rows can still be paired."""

    def __init__(self) -> None:
        self.of: dict[str, str] = {}
        self._taken: set[str] = set()

    def add(self, name: str, kind: str, key: bytes) -> str:
        """With a `key` that no page shows, nobody can check a guess at a title."""
        if name not in self.of:
            hashed = hashlib.blake2s(name.encode(errors="replace"), key=key).hexdigest()
            length = _DIGITS
            while (own := f"{kind}-{hashed[:length]}") in self._taken and length < len(hashed):
                length += 1
            self._taken.add(own)
            self.of[name] = own
        return self.of[name]


class _RedactedFolder(RunFolder):
    def __init__(self, run: Run, stand_ins: StandIns) -> None:
        super().__init__(run.path)
        self._plain, self._stand_ins = run.folder, stand_ins
        identity = run.manifest.identity
        self._key = digest("stand-ins", identity.get("data") or identity).encode()[:32]
        view = run.entry.presentation.sample_view()
        # A user's suite may call a text `passage`. Of a pane, a page shows only the length.
        panes = {text.column for text in view.texts if text.place == "pane"}
        self._names = {name: kind for name, kind in _NAMES.items() if name not in panes}
        self._names |= {"id": "row", view.joined_by: "row"}
        paths = (*suite_of(run.manifest).settings.data_settings, *_PATHS)
        self._in_manifest = _NAMES | {"skipped": "work"} | dict.fromkeys(paths, "file")
        self._learn(run.manifest)
        self._manifest = self._without_names(run.manifest)

    def read_manifest(self) -> Manifest:
        return self._manifest

    def read_shard(self, shard: int, columns: Sequence[str] | None = None) -> pa.Table:
        table = self._plain.read_shard(shard, columns)
        for at, field in enumerate(table.schema):
            if field.name in _TITLES:
                table = table.set_column(at, field.name, pa.nulls(len(table), field.type))
            elif field.name in self._names and pa.types.is_string(field.type):
                names = table[at].combine_chunks().dictionary_encode()
                own = [self._hide(name, field.name) for name in names.dictionary.to_pylist()]
                table = table.set_column(at, field, pa.array(own, field.type).take(names.indices))
            elif _has_documents(field):
                lists = table[at].to_pylist()
                for item in (item for items in lists for item in items or ()):
                    item["document"] = self._hide(item["document"], "document")
                table = table.set_column(at, field, pa.array(lists, field.type))
        return table

    def _hide(self, name: str, column: str) -> str:
        return self._stand_ins.add(name, self._names.get(column, "work"), self._key)

    def _learn(self, manifest: Manifest) -> None:
        """Meet every name now, so that no stand-in depends on what a report reads first."""
        found: dict[str, dict[str, None]] = {column: {} for column in ("document", *self._names)}
        for table in merge_small(self._plain.shards([*self._names, *_NESTED])):
            for field in table.schema:
                column, values = field.name, table[field.name]
                if _has_documents(field):
                    column, values = (
                        "document",
                        pc.struct_field(pc.list_flatten(values), "document"),
                    )
                if column in found and pa.types.is_string(values.type):
                    found[column] |= dict.fromkeys(values.drop_null().unique().to_pylist())
        # Row numbers tell nothing. Among other ids, a number can be a title.
        last = manifest.samples + (manifest.settings.get("offset") or 0)
        if all(name.isdecimal() and len(name) < 12 and int(name) <= last for name in found["id"]):
            for name in found["id"]:
                self._stand_ins.of.setdefault(name, name)
        for column, names in found.items():
            for name in names:
                self._hide(name, column)

    def _without_names(self, manifest: Manifest) -> Manifest:
        settings, read = self._walk(manifest.settings), self._walk(manifest.input)
        if notices := read.get(NOTICES):
            count = format_count(len(notices), "note")
            read[NOTICES] = [f"This redacted report leaves out {count} on how the files were read."]
        return manifest.model_copy(update={"settings": settings, "input": self._reworded(read)})

    def _walk(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            untitled = _TITLES if "document" in value else ()
            return {
                name: None if name in untitled else self._walk(item, name)
                for name, item in value.items()
            }
        if isinstance(value, list):
            return [self._walk(item, key) for item in value]
        kind = self._in_manifest.get(key)
        if not (kind and isinstance(value, str)) or value.startswith("example:"):
            return value
        # A task is written NAME or NAME=PATH.
        task = _TASK.match(value) if key == "task" else None
        kept, name = task.groups("") if task else ("", value)
        return kept + (name and self._stand_ins.add(name, kind, self._key))

    def _reworded(self, read: dict[str, Any]) -> dict[str, Any]:
        """The sentences that a suite saved while it read its input may name a row or a file."""
        said = "\n".join(text for text in _texts(read) if " " in text)
        named = sorted((n for n in self._stand_ins.of if n and n in said), key=len, reverse=True)
        # A name such as "It" or "3" is taken for one only in quotes.
        forms = (rf"(?<=['\"]){n}(?=['\"])" if n.isalnum() else re.escape(n) for n in named)
        pattern = re.compile(rf"(?<!\w)(?:{'|'.join(forms)})(?!\w)")

        def reword(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: reword(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(reword, value))
            is_sentence = isinstance(value, str) and " " in value and value not in groups
            return pattern.sub(lambda m: self._stand_ins.of[m[0]], value) if is_sentence else value

        groups = self._plain.read_manifest().groups
        return dict(reword(read)) if named else read


def _has_documents(field: pa.Field) -> bool:
    is_nested = pa.types.is_list(field.type) and pa.types.is_struct(field.type.value_type)
    return bool(is_nested and field.type.value_type.get_field_index("document") >= 0)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


class RedactedRun(Run):
    """A run whose samples, summary and manifest have stand-ins for names. Its texts remain."""

    def __init__(self, original: Run, stand_ins: StandIns) -> None:
        folder = _RedactedFolder(original, stand_ins)
        super().__init__(original.path, suite_of(original.manifest).analysis(folder))
        self.original, self.folder = original, folder
        self.manifest = self.analysis.manifest = folder.read_manifest()
        self.finished = original.finished
        # Another version may have saved the numbers, and both reports must show the same.
        saved = {"metrics": original.summary["metrics"]} if self.finished else {}
        self.analysis.summary = self.analysis.summarise() | saved


def without_names(
    runs: Sequence[Run], audit: Audit | None = None
) -> tuple[list[Run], Audit | None]:
    """Give the runs, and the audit that they come from, as a redacted report shows them."""
    if runs and all(isinstance(run, RedactedRun) for run in runs):
        return list(runs), audit
    stand_ins = StandIns()
    every = dict.fromkeys([*runs, *(audit.runs if audit else ())])
    own: dict[Run, Run] = {run: RedactedRun(original_of(run), stand_ins) for run in every}

    def hidden(outcome: Outcome) -> Outcome:
        is_safe = outcome.error in (None, outcome.run and outcome.run.overspent)
        error = outcome.error if is_safe else _WITHHELD
        return replace(outcome, run=outcome.run and own[outcome.run], error=error)

    if audit:
        gates = [gate.text for gate in audit.gates]
        audit = Audit(list(map(hidden, audit.outcomes)), gates, audit.path)
    return [own[run] for run in runs], audit


def original_of(run: Run) -> Run:
    return run.original if isinstance(run, RedactedRun) else run


def stand_ins_of(run: Run) -> Iterator[tuple[str, str]]:
    """Each stand-in of the run's redacted report, with the name that it stands for."""
    _RedactedFolder(run, stand_ins := StandIns())
    return ((own, name) for name, own in stand_ins.of.items() if own != name)
