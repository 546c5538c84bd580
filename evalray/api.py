"""`run(settings)`: joins a suite, an executor, a run folder and its report."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from evalray.errors import EvalrayError, InputError
from evalray.execution.executor import Executor, Work, open_executor
from evalray.execution.preview import Preview, count_tokens
from evalray.execution.progress import ProgressBar
from evalray.execution.session import RaySession
from evalray.execution.shards import Shards, choose_shard_size
from evalray.execution.spool import Spool
from evalray.hashing import digest
from evalray.report import Run
from evalray.report.gates import enforce, parse_gates, warn_of_unknown
from evalray.report.html import write_report
from evalray.runs import Manifest, RunFolder, RunWriter
from evalray.runs.location import check_writable, resolve_output
from evalray.settings import RunSettings
from evalray.suites import SUITES, find_suite
from evalray.suites.analysis import Analysis
from evalray.suites.base import Suite


def run(settings: RunSettings | Mapping[str, Any], *, progress: bool = True) -> Run:
    """Run a suite, or resume it. A mapping names its suite under "suite" (takedown by default).

    Raises InputError before any weights load, EvalrayError if the run or too many rows fail, and
    GateError if a gate does. In the last two cases the folder keeps all that was finished.
    """
    settings = _parsed(settings)
    finished = compute(settings, progress=progress)
    judge(finished, settings)
    return finished


def open_run(path: str | Path) -> Run:
    """Read a run folder, finished or not."""
    return Run(path)


def preview(
    settings: RunSettings | Mapping[str, Any], *, session: RaySession | None = None
) -> Preview:
    """--dry-run: check all that a run would, and tell its size and plan. No weights load."""
    settings = _parsed(settings).model_copy(update={"dry_run": True})
    with _prepare(settings, session) as (suite, executor, spool, manifest, folder):
        writer = RunWriter(folder, manifest, settings.overwrite)
        writer.check()
        manifest, saved = writer.manifest, [] if settings.overwrite else folder.saved_shards()
        return Preview(
            suite=manifest.suite,
            rows=spool.rows,
            samples=manifest.samples,
            groups=manifest.groups,
            shards=manifest.shards,
            tokens=count_tokens(suite, spool),
            plan=executor.describe(suite.stages(), max(1, manifest.shards - len(saved))),
            output=str(folder.path),
            saved_shards=len(saved),
            notes=suite.input_notes(),
        )


def compute(
    settings: RunSettings, *, progress: bool = True, session: RaySession | None = None
) -> Run:
    """`run` without the verdict on failed rows and gates. Runs may share a `session`."""
    if settings.dry_run:
        raise InputError("A dry run makes no run to return. Call evalray.preview(settings).")
    with (
        _prepare(settings, session) as (suite, executor, spool, manifest, folder),
        RunWriter(folder, manifest, settings.overwrite) as writer,
    ):
        shards = Shards(suite, spool, writer, settings.retry_failed)
        if shards.pending:
            writer.begin()
            bar = ProgressBar(manifest.suite, manifest.samples, shards.saved_samples, progress)
            work = _work(suite, shards, writer, bar)
            bar.announce(f"plan: {executor.describe(work.stages, len(work.shards))}")
            with bar:
                executor.run(work)
            shards.check_complete()
        suite.conclude(folder)
        writer.finish(_summarise(SUITES[manifest.suite].analysis(folder)))
        finished = Run(folder.path)
        write_report([finished], folder.report_path, gates=parse_gates(settings.fail_if))
        return finished


def judge(finished: Run, settings: RunSettings) -> None:
    """Raise if too many rows failed, or a gate did."""
    check_failures(finished, settings)
    enforce(parse_gates(settings.fail_if), [finished])


def check_failures(finished: Run, settings: RunSettings) -> None:
    summary, budget = finished.summary, settings.max_errors
    # A share holds for each group, or one method could lose half its rows unnoticed.
    for counts in [summary, *summary["groups"], *summary.get("tasks", [])]:
        failed, rows = counts["failed"], counts["rows"]
        if failed > (budget if budget >= 1 else budget * rows) or 0 < failed == rows:
            errors = finished.samples(["error"])["error"].dropna()
            where = f" of {counts['group']}" if "group" in counts else ""
            where += f" in {counts['task']}" if "task" in counts else ""
            raise EvalrayError(
                f"{failed:,} of {rows:,} samples{where} failed, more than --max-errors allows. "
                f"The most common cause: {errors.mode()[0]}\n"
                "Add --retry-failed if the cause has passed, or --overwrite if you change a "
                "setting or a method to mend it. Or raise --max-errors."
            )


def _parsed(settings: RunSettings | Mapping[str, Any]) -> RunSettings:
    if not isinstance(settings, Mapping):
        return settings
    values = dict(settings)
    return find_suite(values.pop("suite", "takedown")).settings.parse(values)


@contextmanager
def _prepare(
    settings: RunSettings, session: RaySession | None
) -> Iterator[tuple[Suite[Any], Executor, Spool, Manifest, RunFolder]]:
    """Every check that needs neither weights nor the run folder."""
    name = _suite_name(settings)
    gates = parse_gates(settings.fail_if)
    check_writable(resolve_output(settings.output or "runs"))
    suite = SUITES[name].suite(settings)
    with (
        open_executor(settings, session) as executor,
        Spool(suite.rows(), suite.input_schema) as spool,
    ):
        manifest = _describe(name, suite, spool, executor.plan.accelerated)
        warn_of_unknown(gates, SUITES[name].analysis, manifest.groups, suite.metric_names())
        output = settings.output or f"runs/{name}-{manifest.fingerprint[:8]}"
        yield suite, executor, spool, manifest, RunFolder(resolve_output(output))


def _summarise(analysis: Analysis) -> dict[str, Any]:
    analysis.save_findings()
    return analysis.summarise()


def _work(suite: Suite[Any], shards: Shards, writer: RunWriter, bar: ProgressBar) -> Work:
    return Work(
        stages=suite.stages(),
        shards=shards.pending,
        fetch=shards.fetch,
        commit=lambda shard, samples: bar.advance(saved=shards.commit(shard, samples)),
        on_loaded=writer.record_runtime,
        on_progress=bar.advance,
        failed_samples=shards.failed_samples,
    )


def _suite_name(settings: RunSettings) -> str:
    # The nearest class decides, since one suite's settings may extend another's.
    for kind in type(settings).__mro__:
        for name, registration in SUITES.items():
            # Another package's suite that does not load cannot be the one.
            with suppress(InputError):
                if kind is registration.settings:
                    return name
    raise InputError(f"{type(settings).__name__} is not a suite's settings. Use TakedownSettings.")


def _describe(name: str, suite: Suite[Any], spool: Spool, accelerated: bool) -> Manifest:
    settings: RunSettings = suite.settings
    identity = {**settings.identity(), "data": spool.digest, **suite.prepare()}
    size = settings.shard_size or choose_shard_size(spool.rows, suite.rows_per_shard(accelerated))
    return Manifest(
        suite=name,
        settings=suite.inherited_settings | settings.model_dump(mode="json"),
        fingerprint=digest(name, identity),
        identity=identity,
        model_revision=suite.model_revision,
        groups=suite.groups,
        input=suite.input,
        shard_size=size,
        shards=-(-spool.rows // size),
        samples=suite.count_samples(spool.rows),
    )
