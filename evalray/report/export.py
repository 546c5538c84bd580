"""Exporting a run as CSV, JSON lines, Markdown or its suite's own formats, a shard at a time."""

import io
import json
import logging
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from evalray._util.terminal import printable
from evalray.data.filesystem import AnyPath, as_place, writing
from evalray.errors import InputError, did_you_mean
from evalray.report.markdown import markdown_summary
from evalray.report.pairing import check_group
from evalray.report.redaction import stand_ins_of
from evalray.report.run import Run, refuse_run_data
from evalray.report.tracking import log_to_mlflow
from evalray.suites.analysis import Artifact

logger = logging.getLogger(__name__)


# Some spreadsheets also take the full-width forms for the signs.
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]| *[\t\r]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")

# Makes a file's text, piece by piece.
Text = Callable[[], Iterator[str]]
Content = Text | Artifact

_SUFFIXES = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".md": "markdown"}


def csv_lines(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Write CSV in which no cell is a formula."""
    yield ",".join(columns) + "\n"
    defused = 0
    for row in rows:
        cells = []
        for value in row:
            if isinstance(value, str) and _is_formula(value):
                value, defused = f"'{value}", defused + 1
            cells.append(_cell(value))
        yield ",".join(cells) + "\n"
    if defused:
        logger.warning(
            "%d cells got a leading ' so that spreadsheets do not run them as formulas. "
            "--format jsonl keeps every text exactly.",
            defused,
        )


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NEGATIVE_NUMBER.fullmatch(text)


def _cell(value: object) -> str:
    """Text is always quoted, since spreadsheets may also split at semicolons and tabs."""
    if value is None:
        return ""
    if isinstance(value, int | float):
        return str(value)
    text = value if isinstance(value, str) else json.dumps(value)
    return '"' + text.replace('"', '""') + '"'


def export_run(
    run: Run,
    format: str | None = None,
    output: str | Path | None = None,
    *,
    group: str | None = None,
    redact: bool = False,
) -> None:
    """Write a run in another format.

    Args:
        run: The run to export.
        format: "csv", "jsonl", "markdown", "stand-ins", "mlflow" or a format of the run's suite. By
            default it follows from the ending of `output`.
        output: The file to write, or the folder for a format of several files. By default the
            export goes to standard output. For "mlflow" it is the store.
        group: Export only this group.
        redact: For "mlflow", log the redacted report.
    """
    if redact and format != "mlflow":
        raise InputError(
            "--redact is for --format mlflow. For a page, use evalray report --redact."
        )
    path = None if output is None or format == "mlflow" else as_place(output)
    format = _choose_format(run, format, path)
    if group is not None:
        takes_derived = format in ("markdown", "mlflow", *run.analysis.layouts)
        check_group(run, group, run.analysis.groups if takes_derived else ())
    warn_if_unsound(run)
    if run.analysis.caveat:
        logger.warning("%s", run.analysis.caveat)
    if format == "mlflow":
        log_to_mlflow(run, output, group=group, redact=redact)
        return
    files = _files(run, format, group)
    first = next(iter(files.values()))
    # An artifact goes into a folder, unless it is alone and -o ends as its name does.
    is_named = path is not None and [Path(name).suffix for name in files] == [path.suffix]
    needs_folder = isinstance(first, Artifact) and not is_named
    if needs_folder and (path is None or path.suffix in (*_SUFFIXES, ".parquet", ".json")):
        raise InputError(f"--format {format} writes {' and '.join(files)}. Give a folder with -o.")
    if path is None and len(files) == 1 and not isinstance(first, Artifact):
        _print(first)
        return
    if path is None or (len(files) > 1 and path.suffix in _SUFFIXES):
        raise InputError(
            f"--format {format} has a file for each group, and this run has "
            f"{len(run.manifest.groups)}. Give a folder with -o, or pick one with --group."
        )
    try:
        is_layout = format in run.analysis.layouts
        if len(files) > 1 or needs_folder or (is_layout and _is_folder(output, path)):
            _save(run, {path / name: content for name, content in files.items()})
        elif _is_folder(output, path):
            raise InputError(f"-o {output} is a folder. Give a file's name.")
        else:
            _save(run, dict(zip([path], files.values(), strict=True)))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give another -o.") from None
    logger.info("Wrote %s", path)


def warn_if_unsound(run: Run) -> None:
    if not run.finished:
        logger.warning("The run in '%s' is unfinished, so some rows are missing.", run.path)
    run.warn_of_failures()


def _choose_format(run: Run, format: str | None, path: AnyPath | None) -> str:
    formats = [*dict.fromkeys(_SUFFIXES.values()), *run.analysis.layouts, "stand-ins", "mlflow"]
    format = format or (_SUFFIXES.get(path.suffix.lower()) if path else None)
    if format is None:
        raise InputError(
            f"Give --format {'|'.join(formats)}, or a file that ends in {', '.join(_SUFFIXES)}."
        )
    if format not in formats:
        raise InputError(
            f"A {run.manifest.suite} run has no --format {format}.{did_you_mean(format, formats)} "
            f"Choose from {', '.join(formats)}."
        )
    return format


def _files(run: Run, format: str, group: str | None) -> Mapping[str, Content]:
    # Refuses a run with missing shards before anything is written.
    run.folder.shards()
    if format in run.analysis.layouts:
        sheets = run.analysis.layouts[format](run.analysis, group)
        return {
            one.name: one
            if isinstance(one, Artifact)
            else partial(csv_lines, one.columns, one.rows)
            for one in sheets
        }
    if format == "stand-ins":
        return {format: lambda: csv_lines(["stand_in", "name"], stand_ins_of(run))}
    if format == "markdown":
        return {format: lambda: iter([markdown_summary(run, group)])}
    if run.finished and run.summary["invalid"]:
        logger.warning(
            "The export holds invalid samples, which the summary leaves out, so means will differ."
        )
    if format == "jsonl":
        return {format: lambda: (json.dumps(sample) + "\n" for sample in _samples(run, group))}
    columns = next(run.folder.shards()).column_names
    rows = (list(sample.values()) for sample in _samples(run, group))
    return {format: partial(csv_lines, columns, rows)}


def _samples(run: Run, group: str | None) -> Iterator[dict[str, Any]]:
    for shard in run.folder.shards():
        kept = shard if group is None else shard.filter(pc.equal(shard["group"], group))
        for sample in kept.to_pylist():
            yield {name: _finite(value) for name, value in sample.items()}


def _finite(value: object) -> object:
    """JSON has neither NaN nor infinities."""
    if isinstance(value, list) and value and isinstance(value[0], float):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _print(content: Text) -> None:
    stream = sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(encoding="utf-8", newline="")
    stream.writelines(map(printable, content()) if stream.isatty() else content())
    stream.flush()


def _is_folder(output: str | Path | None, path: AnyPath) -> bool:
    return str(output).endswith("/") or path.is_dir()


def _save(run: Run, files: Mapping[AnyPath, Content]) -> None:
    """No file takes its place until all are written."""
    for path in files:
        refuse_run_data(path, [run])
        if path.resolve() == run.folder.report_path.resolve():
            raise InputError(f"-o {path} is the run's report. Give another file.")
    with ExitStack() as drafts:
        for path, content in files.items():
            # A pipe or a device such as /dev/stdout must not be replaced.
            if isinstance(path, Path) and path.exists() and not path.is_file():
                draft = path
            else:
                draft = drafts.enter_context(writing(path.resolve()))
            if isinstance(content, Artifact):
                content.write(draft)
                continue
            with draft.open("w", encoding="utf-8", newline="") as file:
                file.writelines(content())
