"""Short names that tell runs, or models, apart."""

from collections.abc import Sequence
from pathlib import PurePath

from evalray.errors import InputError
from evalray.report.run import Run


def label_runs(runs: Sequence[Run]) -> list[str]:
    """One run needs no label."""
    paths = [PurePath(*run.path.resolve().parts) for run in runs]
    for run, path in zip(runs, paths, strict=True):
        if paths.count(path) > 1:
            raise InputError(f"The run '{run.path}' is given twice. Give each once.")
    return shortest_ends(paths) if len(runs) > 1 else [""]


def shortest_ends(paths: Sequence[PurePath]) -> list[str]:
    """The shortest ends of the paths that are as distinct as the paths are."""
    length = 1
    while len({path.parts[-length:] for path in paths}) < len(set(paths)):
        length += 1
    return [PurePath(*path.parts[-length:]).as_posix() for path in paths]
