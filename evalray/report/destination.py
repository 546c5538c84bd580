"""Keeping a report or an export from replacing what a run needs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from evalray.errors import InputError
from evalray.report.run import Run
from evalray.runs import RunFolder, locks
from evalray.runs.places import AnyPath, as_place


def refuse_run_data(path: AnyPath, runs: Sequence[Run]) -> None:
    """Refuses the input of `runs`, and the results of any run, whether or not it is among them."""
    for folder in _keepers(path.resolve(), runs):
        raise InputError(
            f"-o {path} is where the run in '{folder}' keeps its data. Give another file."
        )


def _keepers(target: AnyPath, runs: Sequence[Run]) -> Iterator[AnyPath]:
    """Names are compared first, so that no store is asked about anything but `target`."""
    for run in runs:
        # The setting may as well be another store's URL, or a glob that is too long for a path.
        with suppress(InputError, OSError, RuntimeError):
            data = as_place(run.manifest.settings.get("data") or "")
            if data.resolve() == target and target.is_file():
                yield run.path
    above = (target, *target.parents)
    for folder in (*(run.folder for run in runs), *map(RunFolder, above[1:])):
        kept = (
            folder.manifest_path,
            folder.summary_path,
            folder.samples_path,
            folder.passages_path,
        )
        is_kept = any(one.resolve() in above for one in (*kept, folder.path / locks.NAME))
        if is_kept and folder.manifest_path.is_file() and folder.samples_path.is_dir():
            yield folder.path
