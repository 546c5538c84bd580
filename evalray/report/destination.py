"""Keeping a report or an export from replacing what a run needs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from evalray.errors import InputError
from evalray.report.run import Run
from evalray.runs import RunFolder


def refuse_run_data(path: Path, runs: Sequence[Run]) -> None:
    """Refuses the input of `runs`, and the results of any run, whether or not it is among them."""
    target = path.resolve()
    for folder, kept in _kept(target, runs):
        if target.is_relative_to(kept.resolve()):
            raise InputError(
                f"-o {path} is where the run in '{folder}' keeps its data. Give another file."
            )


def _kept(target: Path, runs: Sequence[Run]) -> Iterator[tuple[Path, Path]]:
    for run in runs:
        # The setting may as well be a URL or a glob, too long for a path.
        with suppress(OSError, RuntimeError):
            if (data := Path(run.manifest.settings.get("data", "")).expanduser()).is_file():
                yield run.path, data
    for folder in (*(run.folder for run in runs), *map(RunFolder, target.parents)):
        if folder.manifest_path.is_file() and folder.samples_path.is_dir():
            for kept in (folder.manifest_path, folder.summary_path, folder.samples_path):
                yield folder.path, kept
            yield folder.path, folder.path / ".lock"
