"""Logging a run's settings, metrics and report to MLflow, through MLflow's own client."""

from __future__ import annotations

import logging
import math
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import chdir, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalray._util.extras import require
from evalray.errors import EvalrayError, InputError
from evalray.hashing import digest
from evalray.report.gates import is_gated
from evalray.report.html import write_report
from evalray.report.html.command import format_setting
from evalray.report.redaction import without_names
from evalray.report.run import Run, refuse_run_data
from evalray.runs.location import check_writable
from evalray.suites.analysis import COUNTS
from evalray.suites.presentation import plain

if TYPE_CHECKING:
    from mlflow import MlflowClient

logger = logging.getLogger(__name__)

# MLflow reads these as it is imported. A user who sets one has the last word.
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    # Its own seven tries wait for four minutes on a mistyped address.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
}
_DEFAULT_EXPERIMENT = "0"
_LONGEST_NAME, _LONGEST_VALUE = 100, 5000
_SECRET = (
    r"(?:[\w-]*(?:api[_-]?key|secret|passw|authorization|credential)[\w-]*|[\w-]*token|key|sig)"
)
# Settings that name a variable or a count, though they look like the above.
_NO_SECRET = re.compile(r".*(_env|per_token|(bos|eos|pad|stop)_token)", re.I)
_ASSIGNED = re.compile(rf"""(?<![\w-])({_SECRET})(["']?\s*[=:]\s*)("[^"]*"|[^,&\n}}]+)""", re.I)
_USER_IN_URL = re.compile(r"(?<=://)[^/\s]*@")
_HIDDEN = "***"


def log_to_mlflow(
    run: Run, store: str | Path | None = None, *, group: str | None = None, redact: bool = False
) -> str:
    """Log a finished run to MLflow, unless the same is there already.

    Args:
        run: The run to log.
        store: A tracking URI, a SQLite file, or a folder for one. By default MLflow chooses, by
            MLFLOW_TRACKING_URI.
        group: Log only this group's metrics.
        redact: Log the redacted report, and stand-ins for the names of files.

    Returns:
        The id of the MLflow run.
    """
    if not run.finished:
        raise InputError(
            f"The run in '{run.path}' is unfinished, and a dashboard would not show that. "
            "Run its command again to finish it."
        )
    require("mlflow", "mlflow")
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import mlflow

    uri = _tracking_uri(str(store), run) if store else mlflow.get_tracking_uri()
    if database := _database(uri):
        require("mlflow", "sqlalchemy", "alembic")
        _prepare(database)
    shown = _shareable(run, redact)
    with tempfile.TemporaryDirectory(prefix="evalray-mlflow-") as folder:
        write_report([shown], page := Path(folder, "report.html"), redact=redact)
        try:
            # MLflow keeps a new store's files under the working folder. They belong beside it.
            with chdir(database.parent) if store and database else nullcontext():
                client = mlflow.MlflowClient(f"sqlite:///{database}" if database else uri)
            run_id = _log(client, shown, page, group, redact)
        except EvalrayError:
            raise
        except Exception as error:
            said = _without_secrets(" ".join(str(error).split()))[:400]
            raise EvalrayError(
                f"MLflow could not log to {_without_secrets(uri)}: {said}\n"
                "Check -o, MLFLOW_TRACKING_URI and the experiment's name."
            ) from None
    logger.info("It is MLflow run %s in %s", run_id, _without_secrets(uri))
    return run_id


def _tracking_uri(store: str, run: Run) -> str:
    if re.match(r"[\w+-]{2,}:/|databricks$", store):
        return store
    path = Path(store).expanduser().resolve()
    refuse_run_data(path, [run])
    if any(path.glob("*/meta.yaml")):
        # MLflow's earlier kind of store, which it decides whether to open.
        return path.as_uri()
    is_file = path.is_file() or path.suffix in (".db", ".sqlite", ".sqlite3")
    return f"sqlite:///{path if is_file else path / 'mlflow.db'}"


def _database(uri: str) -> Path | None:
    is_plain = uri.startswith("sqlite:///") and not re.search(r"[?%]|:memory:", uri)
    return Path(uri.removeprefix("sqlite:///")).absolute() if is_plain else None


def _prepare(database: Path) -> None:
    """MLflow would try a file that it cannot open again and again, for minutes."""
    check_writable(database.parent)
    with suppress(OSError):
        database.parent.mkdir(parents=True, exist_ok=True)
        with database.open("a+b") as file:
            file.seek(0)
            if file.read(15) in (b"", b"SQLite format 3"):
                return
    raise InputError(f"{database} is not an MLflow database that can be written. Give another -o.")


def _shareable(run: Run, redact: bool) -> Run:
    """A copy, whose settings can lose their secrets. The report shows them too."""
    own = without_names([run])[0][0] if redact else Run(run.path)
    own.manifest.settings = _without_secrets(own.manifest.settings)
    return own


def _without_secrets(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item, name) for item in value]
    if not isinstance(value, str):
        return value
    if re.fullmatch(_SECRET, name, re.I) and not _NO_SECRET.fullmatch(name):
        return _HIDDEN

    def hide(found: re.Match[str]) -> str:
        return found[0] if _NO_SECRET.fullmatch(found[1]) else found[1] + found[2] + _HIDDEN

    return _ASSIGNED.sub(hide, _USER_IN_URL.sub(f"{_HIDDEN}@", value))


def _log(client: MlflowClient, run: Run, page: Path, group: str | None, redact: bool) -> str:
    from mlflow.entities import Metric, Param, RunTag

    manifest, experiment = run.manifest, _experiment(client)
    keys = _keys(_without_secrets(run.analysis.groups))
    groups = {name: keys[_without_secrets(name)] for name in run.analysis.groups}
    groups = {name: key for name, key in groups.items() if group in (None, name)}
    metrics, params, tags = dict(_metrics(run, groups)), _params(run), _tags(run, groups, redact)
    source = digest(manifest.fingerprint, manifest.timings.started, group)
    content = digest(metrics, params, tags)
    earlier = client.search_runs([experiment], f"tags.`evalray.source` = '{source}'")
    current = [one for one in earlier if "evalray.superseded_by" not in one.data.tags]
    for one in current:
        if one.data.tags.get("evalray.content") == content:
            logger.info("This run is in MLflow already, so nothing was logged.")
            return str(one.info.run_id)

    name = f"{run.path.resolve().name}{f':{_without_secrets(group)}' if group else ''}"
    began, ended = map(_milliseconds, (manifest.timings.started, manifest.timings.finished))
    run_id = str(client.create_run(experiment, began, {"evalray.source": source}, name).info.run_id)
    try:
        client.log_batch(
            run_id,
            [Metric(key, value, ended, 0) for key, value in metrics.items()],
            [Param(*one) for one in params.items()],
            [RunTag(*one) for one in tags.items()],
            synchronous=True,
        )
        client.log_artifact(run_id, str(page))
        client.set_terminated(run_id, "FAILED" if run.overspent else "FINISHED", ended)
        client.set_tag(run_id, "evalray.content", content, synchronous=True)
    except BaseException:
        # Half of a run's numbers would pass for all of them.
        with suppress(Exception):
            client.delete_run(run_id)
        raise
    for one in current:
        client.set_tag(one.info.run_id, "evalray.superseded_by", run_id, synchronous=True)
        client.update_run(one.info.run_id, name=f"{one.info.run_name} (superseded)")
        logger.info("MLflow run %s is an earlier export, now marked superseded.", one.info.run_id)
    if not redact:
        logger.warning("The logged report holds the samples' texts. --redact leaves them out.")
    elif plain_ones := [one for one in earlier if one.data.tags.get("evalray.redacted") == "false"]:
        logger.warning(
            "MLflow run %s still has the report with its texts. Delete it there, and run "
            "`mlflow gc`.",
            " and ".join(one.info.run_id for one in plain_ones),
        )
    return run_id


def _experiment(client: MlflowClient) -> str:
    name, number = (os.environ.get(f"MLFLOW_EXPERIMENT_{key}") for key in ("NAME", "ID"))
    if not name:
        return str(client.get_experiment(number or _DEFAULT_EXPERIMENT).experiment_id)
    found = client.get_experiment_by_name(name)
    if number and not (found and found.experiment_id == number):
        raise InputError("MLFLOW_EXPERIMENT_NAME and MLFLOW_EXPERIMENT_ID disagree. Unset one.")
    return str(found.experiment_id if found else client.create_experiment(name))


def _keys(names: Iterable[str]) -> dict[str, str]:
    """For each name, a different one that MLflow takes on every system."""
    keys = {name: re.sub(r"[^\w.-]+", "_", name).strip(".") or "_" for name in names}
    counts = Counter(key.casefold() for key in keys.values())
    return {
        name: key
        if counts[key.casefold()] == 1 and len(key) <= _LONGEST_NAME
        else f"{key[:_LONGEST_NAME]}-{digest(name)[:8]}"
        for name, key in keys.items()
    }


def _metrics(run: Run, groups: dict[str, str]) -> Iterator[tuple[str, float]]:
    names = _keys(name for _, name in run.analysis.estimates)
    for (group, name), found in run.analysis.estimates.items():
        for end, value in (("", found.value), (".low", found.low), (".high", found.high)):
            if group in groups and value is not None and math.isfinite(value):
                yield f"{groups[group]}/{names[name]}{end}", value
    for counts in (one for one in run.summary["groups"] if one["group"] in groups):
        for name in ("rows", *COUNTS):
            yield f"{groups[counts['group']]}/{name}", counts[name]


def _params(run: Run) -> dict[str, str]:
    manifest = run.manifest
    known = {**manifest.settings, "model_revision": manifest.model_revision}
    given = {name: value for name, value in known.items() if value not in (None, [], {})}
    return {key: format_setting(given[name])[:_LONGEST_VALUE] for name, key in _keys(given).items()}


def _tags(run: Run, groups: dict[str, str], redact: bool) -> dict[str, str]:
    finding = run.entry.finding
    said = [*map(plain, (finding.text, *finding.warnings)), *run.failures, *run.notes]
    unfailed = "passed" if is_gated(run.gates) else "not gated"
    tags = {
        "evalray.suite": run.manifest.suite,
        "evalray.fingerprint": run.manifest.fingerprint,
        "evalray.version": run.manifest.versions.get("evalray", ""),
        "evalray.gates": "failed" if run.failures else unfailed,
        "evalray.redacted": str(redact).lower(),
        # MLflow shows it as Markdown, in which a group's name could be a link or an image.
        "mlflow.note.content": re.sub(r"[\\`*_<>\[\]]", r"\\\g<0>", "\n\n".join(said)),
        **{f"evalray.group.{key}": name for name, key in groups.items() if key != name},
    }
    return {key: _without_secrets(text)[:_LONGEST_VALUE] for key, text in tags.items()}


def _milliseconds(time: str | None) -> int:
    return round(1000 * (datetime.fromisoformat(time) if time else datetime.now()).timestamp())
