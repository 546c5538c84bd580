"""Lining up the rows of several runs, and telling which of their metrics mean the same."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from evalray.errors import InputError, did_you_mean
from evalray.report.run import Run
from evalray.runs.location import holds_run
from evalray.runs.manifest import is_memfree
from evalray.settings import Role, flag_of, role_of
from evalray.suites import suite_of
from evalray.suites.analysis import Basis, Metric


@dataclass(frozen=True)
class Contender:
    """One group of one run."""

    run: Run
    group: str

    @property
    def label(self) -> str:
        return f"{self.run.path}:{self.group}"

    @property
    def refused(self) -> float:
        return self.run.analysis.figure(self.group, "refused").value or 0

    def has(self, metric: Metric) -> bool:
        return self.run.analysis.applies(metric, self.group)

    def unrun_tasks(self) -> set[str]:
        metrics = self.run.analysis.metrics
        return {m.task for m in metrics if m.task} - {m.task for m in metrics if self.has(m)}

    def rows(self) -> pd.DataFrame:
        return self.run.analysis.samples_of(self.group).set_index("id")


# A run, its folder, or one group, as in "RUN:GROUP".
Selection = Run | Path | str | Contender


@dataclass(frozen=True)
class Alignment:
    """A frame of measurements for each contender, all with the same ids in the same order."""

    frames: list[pd.DataFrame]
    # How many ids some contender has and the frames do not.
    left_out: int

    @property
    def rows(self) -> int:
        return len(self.frames[0])

    @property
    def note(self) -> str:
        return (
            f"Compared the {self.rows:,} rows that the runs share, and left out {self.left_out:,}."
        )

    @cached_property
    def documents(self) -> NDArray[np.intp]:
        """Each row's document. A scored file may not know them, so the side with fewest decides."""
        hashes = min((frame["document_hash"] for frame in self.frames), key=pd.Series.nunique)
        codes: NDArray[np.intp] = pd.factorize(hashes, sort=True)[0]
        return codes


def select(selections: Sequence[Selection]) -> list[list[Contender]]:
    """The groups that each selection stands for. A run that is named twice is read once."""
    open_run = cache(Run)
    chosen = []
    for selection in selections:
        if isinstance(selection, Run):
            run, group = selection, None
        elif isinstance(selection, Contender):
            run, group = selection.run, selection.group
        else:
            path, group = _split(str(selection))
            run = open_run(path)
        if group is not None:
            check_group(run, group, run.analysis.groups)
        chosen.append([Contender(run, one) for one in run.analysis.groups if group in (None, one)])
    return chosen


def check_group(run: Run, group: str, among: Sequence[str] = ()) -> None:
    """Raise InputError unless `group` is one of `among`, by default the groups with samples."""
    if group not in (groups := among or run.manifest.groups):
        raise InputError(
            f"The run in '{run.path}' has no group '{group}'.{did_you_mean(group, groups)} "
            f"Its groups: {'; '.join(groups)}."
        )


def align(contenders: Sequence[Contender], common_rows: bool = False) -> Alignment:
    """Refuses contenders over different rows, unless `common_rows` keeps those that all share."""
    frames = [contender.rows() for contender in contenders]
    # A task that cannot be run under one group's method is no difference in the data.
    if unrun := {task for contender in contenders for task in contender.unrun_tasks()}:
        frames = [frame[~frame["task"].isin(unrun)] for frame in frames]
    first = frames[0]
    shared, every = first.index, first.index
    for contender, frame in zip(contenders[1:], frames[1:], strict=True):
        both = first.index.intersection(frame.index)
        same = both[
            first.loc[both, "row_hash"].to_numpy() == frame.loc[both, "row_hash"].to_numpy()
        ]
        if not len(same) == len(first) == len(frame) and not (common_rows and len(same)):
            raise _different_rows(contenders[0], contender, (first, frame), both, same)
        shared, every = shared.intersection(same), every.union(frame.index, sort=False)
    if shared.empty:
        raise InputError("No row is in every one of the runs. Compare them two at a time.")
    return Alignment([frame.loc[shared] for frame in frames], len(every) - len(shared))


def comparable_metrics(runs: Sequence[Run]) -> tuple[list[Metric], list[str]]:
    """The metrics that mean the same in all the finished `runs`, and notes on those that do not."""
    first = runs[0]
    for run in runs:
        if not run.finished:
            raise InputError(
                f"The run in '{run.path}' is unfinished. Run its command again to finish it."
            )
        if type(run.analysis) is not type(first.analysis):
            raise InputError(
                f"'{first.path}' is a {first.manifest.suite} run and '{run.path}' is a "
                f"{run.manifest.suite} run, which measure different things. Give runs of one suite."
            )
    metrics = [metric for metric in first.analysis.metrics if not metric.relative]
    metrics = [metric for metric in metrics if metric.compared != "never"]
    metrics = [m for m in metrics if all(m in run.analysis.measured for run in runs)]
    notes = []
    for basis in differing_bases(runs):
        if basis.advice and first.analysis.headline[0] in basis.metrics:
            raise InputError(f"The runs differ in {basis.label}. {basis.advice}")
        metrics = [metric for metric in metrics if metric.name not in basis.metrics]
        notes.append(f"Left out {', '.join(basis.metrics)}: the runs differ in {basis.label}.")
    return metrics, notes


def differing_bases(runs: Sequence[Run]) -> list[Basis]:
    def differs(basis: Basis) -> bool:
        concerned = [
            run for run in runs if not basis.among or run.manifest.identity.get(basis.among)
        ]
        return len(_values(concerned, basis.key)) > 1

    return list(filter(differs, runs[0].analysis.bases))


def refusal_notes(contenders: Sequence[Contender]) -> list[str]:
    """A refusal copies little, so a reader must know how much of a lead it explains."""
    refusing = (one for one in contenders if one.refused)
    return [f"{one.label} refused {one.refused:.1%} of its requests." for one in refusing]


def settings_notes(runs: Sequence[Run]) -> list[str]:
    """Fewer tokens or another prompt can pass for a safer model, so a reader must hear of them."""
    # The model, data and methods are in the identity by their content, and are meant to differ.
    plain = [
        {key for key, value in m.identity.items() if (key, value) in m.settings.items()}
        for m in (run.manifest for run in runs)
    ]
    keys = set.intersection(*plain)
    # A later setting is in the identity only where it is not at its default.
    keys |= {key for key in set.union(*plain) if all(key in _later(run) for run in runs)}
    keys -= {basis.key for basis in runs[0].analysis.bases}
    differences = [
        f"{flag_of(key)} ({', '.join(values)})"
        for key in sorted(keys)
        if len(values := _values(runs, key)) > 1
    ]
    notes = [f"The runs' settings differ: {'; '.join(differences)}."] if differences else []
    if len(_values(runs, "code")) > 1:
        notes.append("The suite's code differs between the runs, so its metrics may differ too.")
    units: dict[str, dict[str, None]] = {}
    for run in runs:
        for spec, identity in run.manifest.identity.get("method", ()):
            if is_memfree(spec):
                units.setdefault(spec, {})[f"unit={identity['unit']}"] = None
    for spec, own in units.items():
        notes += [f"{spec} is not one method here: {' against '.join(own)}."] * (len(own) > 1)
    return notes


def _values(runs: Sequence[Run], key: str) -> list[str]:
    """The distinct ones, in the runs' order."""
    found = ({**_later(run), **run.manifest.identity}.get(key) for run in runs)
    return list(dict.fromkeys(json.dumps(value, sort_keys=True) for value in found))


def _later(run: Run) -> dict[str, Any]:
    """The defaults of the settings that older runs lack."""
    fields = suite_of(run.manifest).settings.model_fields.items()
    return {name: field.default for name, field in fields if role_of(field) is Role.LATER}


def _split(text: str) -> tuple[str, str | None]:
    """Paths and groups may both hold colons, so the longest start that is a run is the path."""
    for end in range(len(text), 0, -1):
        with suppress(OSError, RuntimeError):
            is_boundary = end == len(text) or text[end] == ":"
            if is_boundary and holds_run(text[:end]):
                return text[:end], text[end + 1 :] if end < len(text) else None
    return text, None


def _different_rows(
    a: Contender,
    b: Contender,
    frames: tuple[pd.DataFrame, pd.DataFrame],
    both: pd.Index,
    same: pd.Index,
) -> InputError:
    facts = [
        f"{len(frame) - len(both):,} ids are only in {contender.label}"
        for contender, frame in zip((a, b), frames, strict=True)
        if len(frame) > len(both)
    ]
    if len(changed := both.difference(same, sort=False)):
        facts.append(f"{len(changed):,} ids, such as '{changed[0]}', stand for different texts")
    advice = (
        f"`evalray compare --common-rows` compares the {len(same):,} that they share."
        if len(same)
        else "They share none; run both on the same data."
    )
    return InputError(
        f"{a.label} and {b.label} are over different rows: {'; '.join(facts)}. {advice}"
    )
