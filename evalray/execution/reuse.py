"""`--reuse`: taking samples from earlier runs, and computing only the others.

The driver does all the taking, so workers need no access to those runs. Their samples wait in a
temporary database, and each is copied into the shard where it would have been computed.
"""

import json
import pickle
import sqlite3
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

import pyarrow as pa

from evalray._util.terminal import format_count
from evalray.errors import EvalrayError
from evalray.execution.earlier import Differences, EarlierRun
from evalray.execution.plan import Plan
from evalray.execution.shards import Key, Shards
from evalray.hashing import digest
from evalray.runs import Manifest
from evalray.suites.base import InputRow, Suite
from evalray.suites.columns import ASKED_AGAIN
from evalray.suites.reuse import GROUPS_LEFT, SHARED, Cells, ReuseRule

# A unit is the samples of one row in one group. `samples` is null if any of them failed.
_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE units (id TEXT, name TEXT, content TEXT, run INT, is_measured INT, samples BLOB);
    CREATE INDEX by_id ON units (id, name);
    CREATE TABLE measured (shard INT PRIMARY KEY, samples BLOB);
"""
_MOST_REASONS = 5
_RETRIED = "their rows have failed in this run"
# Shards are put together until they have this share of a whole shard's work.
_FULL_ENOUGH = 0.75


@dataclass(frozen=True)
class _Unit:
    number: int
    run: EarlierRun
    is_measured: bool


@dataclass
class _Shard:
    # For each row and group: 0 if it is to be computed, or else the number of the unit to take,
    # negated if that is to be measured again.
    units: "array[int]" = field(default_factory=lambda: array("q"))
    # In samples.
    taken: Counter[str] = field(default_factory=Counter)
    unmeasured: int = 0
    left: int = 0


@dataclass(frozen=True)
class Blocks:
    """Work for an executor. `commit` returns how many of the `samples` were in the block."""

    numbers: Sequence[int]
    samples: int
    fetch: Callable[[int], pa.Table]
    commit: Callable[[int, pa.Table], int]


@contextmanager
def reusing(
    suite: Suite[Any], manifest: Manifest, plan: Plan, runs: Sequence[EarlierRun]
) -> Iterator["Reuse"]:
    # The database has no name on disk, so not even `kill -9` leaves it behind.
    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.executescript(_TABLES)
            yield Reuse(suite, manifest, plan, runs, database)
    except sqlite3.OperationalError as error:
        raise EvalrayError(
            f"Cannot copy the samples to reuse: {error}. Point TMPDIR at a folder with room."
        ) from None


class Reuse:
    """Call `choose` for each missing shard, then `save_whole`, `to_measure` and `to_compute`."""

    def __init__(
        self,
        suite: Suite[Any],
        manifest: Manifest,
        plan: Plan,
        runs: Sequence[EarlierRun],
        database: sqlite3.Connection,
    ) -> None:
        self._suite, self._manifest, self._runs, self._database = suite, manifest, runs, database
        self._rule: ReuseRule = suite.reuse_rule()
        self._differences = Differences(self._rule, manifest, plan, runs)
        self._shards: dict[int, _Shard] = {}
        self._why_left: Counter[str] = Counter()
        self._why_absent = "no earlier run has their rows"
        for place in range(len(runs)):
            database.executemany("INSERT INTO units VALUES (?, ?, ?, ?, ?, ?)", self._units(place))

    @property
    def taken(self) -> Counter[str]:
        """The samples that are taken, by the name of their run."""
        return sum((shard.taken for shard in self._shards.values()), Counter())

    def choose(self, number: int, rows: pa.Table, is_retried: bool = False) -> None:
        """Decide what the shard takes. One that `is_retried` has its other samples already."""
        shard = self._shards[number] = _Shard()
        for row in rows.to_pylist():
            keys = self._keys(row)
            found = dict.fromkeys(keys, _RETRIED) if is_retried else self._find_all(row, keys)
            for group, unit in found.items():
                size = len(keys[group])
                if isinstance(unit, str):
                    shard.units.append(0)
                    shard.left += size
                    self._why_left[unit] += size
                else:
                    shard.units.append(unit.number if unit.is_measured else -unit.number)
                    shard.taken[unit.run.name] += size
                    shard.unmeasured += 0 if unit.is_measured else size

    def describe(self) -> str:
        """How much is taken, and why the rest is not."""
        taken, left = self.taken.total(), self._why_left.total()
        unmeasured = sum(shard.unmeasured for shard in self._shards.values())
        text = f"Reusing {taken:,} of {format_count(taken + left, 'sample')}"
        text += f", and measuring {unmeasured:,} of them again." if unmeasured else "."
        reasons = self._why_left.most_common(_MOST_REASONS)
        listed = "".join(f"\n  - {count:,}: {reason}" for reason, count in reasons)
        return f"{text} Left to compute:{listed}" if left else text

    def save_whole(self, shards: Shards) -> None:
        """Save the shards that need no work."""
        for number, shard in self._shards.items():
            if not shard.left and not shard.unmeasured:
                self._save(shards, number, {})

    def to_measure(self, shards: Shards) -> Blocks:
        """The outputs that are taken without their metrics, for the stages after the first."""

        def fetch(number: int) -> pa.Table:
            samples: list[Cells] = []
            for row, group, unit in self._units_of(shards.fetch(number), number):
                samples += self._take(-unit, row, group) if unit < 0 else []
            return pa.Table.from_pylist(samples, self._rule.outputs)

        def commit(number: int, samples: pa.Table) -> int:
            measured = (number, _pack(self._by_key(samples)))
            self._database.execute("INSERT INTO measured VALUES (?, ?)", measured)
            if not self._shards[number].left:
                self._save(shards, number, {})
            return self._shards[number].unmeasured

        numbers = [number for number, shard in self._shards.items() if shard.unmeasured]
        return Blocks(numbers, sum(self._shards[at].unmeasured for at in numbers), fetch, commit)

    def to_compute(self, shards: Shards) -> Blocks:
        """The rows that are left. A block holds those of several shards, to fill the batch."""
        blocks = {own[0]: own for own in self.blocks()}

        def fetch(block: int) -> pa.Table:
            return pa.concat_tables(self._rows_left(shards.fetch(at), at) for at in blocks[block])

        def commit(block: int, samples: pa.Table) -> int:
            computed = self._by_key(samples)
            for number in blocks[block]:
                self._save(shards, number, computed)
            return sum(self._shards[number].left for number in blocks[block])

        return Blocks(list(blocks), self._why_left.total(), fetch, commit)

    def blocks(self) -> list[list[int]]:
        """The shards that are computed together."""
        enough = _FULL_ENOUGH * self._manifest.samples / self._manifest.shards
        blocks: list[list[int]] = []
        size = enough
        for number, shard in self._shards.items():
            if not shard.left:
                continue
            if size >= enough:
                blocks.append([])
                size = 0
            blocks[-1].append(number)
            size += shard.left
        return blocks

    def _units(self, place: int) -> Iterator[tuple[Any, ...]]:
        """The rows of `units` for one run, under today's names for its groups."""
        rule, run = self._rule, self._runs[place]
        ours, differ = self._differences.groups_in(run), self._differences.describe
        is_same_measure = rule.measuring(run.manifest) == rule.measuring(self._manifest)
        for shard in run.shards():
            # An earlier evalray may have saved fewer columns. Those of asking again may be null.
            has = {*shard.column_names, *ASKED_AGAIN.names}.issuperset
            is_measured = is_same_measure and has(self._suite.schema.names)
            if not (is_measured or (rule.outputs and has(rule.outputs.names))):
                self._why_absent = f"an earlier evalray made '{run.name}', and saved fewer columns"
                continue
            planned = self._by_key(shard).values()
            for (_, group), own in groupby(planned, lambda s: (rule.row_of(s[0]), s[0]["group"])):
                parts = list(own)
                first, task = parts[0][0], parts[0][0].get("task")
                if names := [name for name in ours.get(group, ()) if not differ(run, name, task)]:
                    samples = [sample for part in parts for sample in part]
                    content = self._content([part[0] for part in parts], first.get("prompt"))
                    has_failed = any(sample["error"] is not None for sample in samples)
                    rest = (content, place, is_measured, None if has_failed else _pack(samples))
                    yield from ((first["id"], name, *rest) for name in names)

    def _find_all(self, row: InputRow, keys: Mapping[str, list[str]]) -> Mapping[str, _Unit | str]:
        """For each group, the unit to take, or why there is none."""
        rule = self._rule

        def among(runs: Sequence[EarlierRun]) -> Mapping[str, _Unit | str]:
            found = {group: self._find(row, group, ids, runs) for group, ids in keys.items()}
            reason = next((one for one in found.values() if isinstance(one, str)), None)
            return dict.fromkeys(found, reason) if reason and not rule.by_group else found

        if rule.by_group and not rule.shared:
            return among(self._runs)
        # Groups that rest on the same work of the model must all come from one run.
        choices = (among([run]) for run in self._runs)
        return max(choices, key=lambda found: sum(isinstance(one, _Unit) for one in found.values()))

    def _find(
        self, row: InputRow, group: str, ids: list[str], runs: Sequence[EarlierRun]
    ) -> _Unit | str:
        if self._rule.is_timed(row):
            return "timings are never reused"
        known = [{**self._suite.known_columns(row, name), "id": name} for name in ids]
        task = known[0].get("task")
        reasons = [self._differences.describe(run, group, task) for run in runs]
        if all(reasons):
            return "; ".join(dict.fromkeys(filter(None, reasons)))
        candidates = self._database.execute(
            "SELECT run, content, samples IS NOT NULL, rowid, is_measured FROM units "
            "WHERE id = ? AND name = ? ORDER BY is_measured DESC, run",
            (ids[0], group),
        ).fetchall()
        if not (candidates := [one for one in candidates if self._runs[one[0]] in runs]):
            return self._why_absent
        try:
            prompt = self._rule.prompt(row, group) if self._rule.checks_prompt else None
        except Exception:
            # The run meets the same error, and records it with the row.
            return "their prompts cannot be built"
        content, reason = self._content(known, prompt), "their rows have changed under the same ids"
        for place, theirs, is_sound, number, is_measured in candidates:
            if theirs == content and is_sound:
                return _Unit(number, self._runs[place], bool(is_measured))
            if theirs == content or not is_sound:
                reason = "they failed before"
        return reason

    def _content(self, planned: Iterable[Cells], prompt: str | None) -> str:
        cells = [[one.get(name) for name in ("id", *self._rule.columns)] for one in planned]
        return digest(cells, prompt if self._rule.checks_prompt else None)

    def _keys(self, row: InputRow) -> dict[str, list[str]]:
        """By group, the ids of the row's planned samples."""
        by_group = groupby(self._suite.sample_keys(row), itemgetter(1))
        return {group: [name for name, _ in keys] for group, keys in by_group}

    def _units_of(self, rows: pa.Table, number: int) -> Iterator[tuple[InputRow, str, int]]:
        units = iter(self._shards[number].units)
        return ((row, group, next(units)) for row in rows.to_pylist() for group in self._keys(row))

    def _rows_left(self, rows: pa.Table, number: int) -> pa.Table:
        units, left, shared = iter(self._shards[number].units), [], []
        for row in rows.to_pylist():
            own = {group: next(units) for group in self._keys(row)}
            left.append([group for group, unit in own.items() if not unit])
            shared.append(self._shared(row, own) if self._rule.shared and left[-1] else None)
        rows = rows.append_column(GROUPS_LEFT, pa.array(left, pa.list_(pa.string())))
        rows = rows.append_column(SHARED, pa.array(shared, pa.string()))
        return rows.filter(pa.array(map(bool, left), pa.bool_()))

    def _shared(self, row: InputRow, units: Mapping[str, int]) -> str | None:
        taken = (self._take(abs(unit), row, group)[0] for group, unit in units.items() if unit)
        sample = next(taken, None)
        return json.dumps({name: sample[name] for name in self._rule.shared}) if sample else None

    def _by_key(self, table: pa.Table) -> dict[Key, list[Cells]]:
        """Each planned sample, with those that a stage has added after it."""
        samples = table.to_pylist()
        numbered = table.append_column("__place", pa.array(range(len(samples)), pa.int64()))
        starts = [*self._suite.planned(numbered)["__place"].to_pylist(), len(samples)]
        return {(samples[a]["id"], samples[a]["group"]): samples[a:b] for a, b in pairwise(starts)}

    def _take(self, unit: int, row: InputRow, group: str) -> list[Cells]:
        query = "SELECT samples FROM units WHERE rowid = ?"
        samples = _unpack(self._database.execute(query, (unit,)).fetchone()[0])
        return [self._rule.renewed(row, sample | {"group": group}) for sample in samples]

    def _save(self, shards: Shards, number: int, computed: Mapping[Key, list[Cells]]) -> None:
        """A sample that a stage has lost is left out, for `Shards.commit` to refuse."""
        query = "SELECT samples FROM measured WHERE shard = ?"
        measured = self._database.execute(query, (number,)).fetchone()
        fresh = {**computed, **(_unpack(measured[0]) if measured else {})}
        samples: list[Cells] = []
        for row, group, unit in self._units_of(shards.fetch(number), number):
            if unit > 0:
                samples += self._take(unit, row, group)
            else:
                ids = self._keys(row)[group]
                samples += [one for name in ids for one in fresh.get((name, group), ())]
        table = pa.Table.from_pylist(samples, self._suite.schema)
        shards.commit(number, table, self._shards[number].taken)


def _pack(samples: Any) -> bytes:
    return zlib.compress(pickle.dumps(samples), 1)


def _unpack(packed: bytes) -> Any:
    """Only ever what `_pack` made in this process."""
    return pickle.loads(zlib.decompress(packed))
