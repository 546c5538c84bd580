"""`run(settings)`: joins a suite, an executor, a run folder and its report."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from evalray._util.junit import record, recording, write_to
from evalray._util.provenance import Provenance, Stamp, tracing
from evalray._util.terminal import format_count
from evalray.data.locations import list_files
from evalray.data.notices import NOTICES, collecting
from evalray.errors import InputError
from evalray.execution.budget import passes
from evalray.execution.earlier import EarlierRun, find_earlier
from evalray.execution.executor import Executor, open_executor
from evalray.execution.preview import Preview, count_tokens
from evalray.execution.progress import ProgressBar
from evalray.execution.reuse import Blocks, reusing
from evalray.execution.session import RaySession
from evalray.execution.shards import Shards, StagedInput, choose_shard_size
from evalray.execution.work import Work
from evalray.hashing import digest
from evalray.models.settings import ModelSettings
from evalray.report import Run
from evalray.report.cases import cases_of_runs
from evalray.report.gates import parse_gates, warn_of_unknown
from evalray.report.html import write_report
from evalray.runs import Manifest, RunFolder, RunWriter
from evalray.runs.location import check_writable, numbered_outputs, resolve_output
from evalray.settings import RunSettings
from evalray.suites import SUITES, suite_for, suite_of
from evalray.suites.base import Stage, Suite

logger = logging.getLogger(__name__)

_MOST_OPEN_SHARDS = 256


class StaleRunError(InputError):
    """The folder holds a finished run whose model cannot be shown to be today's."""


class _Prepared(NamedTuple):
    suite: Suite[Any]
    executor: Executor
    staged: StagedInput
    manifest: Manifest
    folder: RunFolder
    provenance: Provenance
    # The runs that --reuse names.
    earlier: Sequence[EarlierRun]


def run(settings: RunSettings | Mapping[str, Any], *, progress: bool = True) -> Run:
    """Run a suite, or resume it. A mapping names its suite under "suite" (takedown by default).

    Raises InputError before any weights load, EvalrayError if the run or too many rows fail, and
    GateError if a gate does. In the last two cases the folder keeps all that was finished.
    """
    with recording():
        write_to(settings.get("junit") if isinstance(settings, Mapping) else settings.junit)
        finished = compute(_parsed(settings), progress=progress)
        record(cases_of_runs([finished]))
        finished.enforce()
    return finished


def open_run(path: str | Path) -> Run:
    """Read a run folder, finished or not. Warns if it fails its own gates or error budget."""
    opened = Run(path)
    opened.warn_of_failures()
    return opened


def preview(
    settings: RunSettings | Mapping[str, Any],
    *,
    session: RaySession | None = None,
    keep_finished: bool = False,
) -> Preview:
    """--dry-run: check all that a run would, and tell its size and plan. No weights load."""
    settings = _parsed(settings).model_copy(update={"dry_run": True})
    with _prepare(settings, session, keep_finished) as prepared:
        suite, executor, staged, manifest, folder, _, earlier = prepared
        writer = RunWriter(folder, manifest, settings.overwrite)
        writer.check()
        manifest, saved = writer.manifest, [] if settings.overwrite else folder.saved_shards()
        blocks, notes = max(1, manifest.shards - len(saved)), suite.input_notes()
        if earlier and (missing := sorted({*range(manifest.shards)} - {*saved})):
            with reusing(suite, manifest, executor.plan, earlier) as reuse:
                for shard in missing:
                    reuse.choose(shard, staged.shard(shard, manifest.shard_size))
                blocks = len(reuse.blocks())
                notes += ["The tokens include those of reused samples."] if reuse.taken else []
                notes.append(reuse.describe())
        return Preview(
            suite=manifest.suite,
            rows=staged.rows,
            samples=manifest.samples,
            groups=manifest.groups,
            shards=manifest.shards,
            tokens=count_tokens(suite, staged),
            plan=executor.describe(suite.stages(), blocks) if blocks else "no model is loaded",
            output=str(folder.path),
            saved_shards=len(saved),
            notes=notes,
            requests=suite.most_requests,
        )


def compute(
    settings: RunSettings,
    *,
    progress: bool = True,
    session: RaySession | None = None,
    keep_finished: bool = False,
) -> Run:
    """`run` without the verdict on failed rows and gates. Runs may share a `session`.

    `keep_finished` is for an audit that goes on: it keeps even the finished runs of a server.
    """
    if settings.dry_run:
        raise InputError("A dry run makes no run to return. Call evalray.preview(settings).")
    with _prepare(settings, session, keep_finished) as prepared:
        folder, unpinned = prepared.folder, prepared.provenance.unpinned
        if settings.overwrite or not (settings.retry_failed and folder.is_complete(False)):
            return _compute(prepared, settings, progress)
        earlier = Run(folder.path)
        failed, had_passed = earlier.summary["failed"], not earlier.overspent
        run = _compute(prepared, settings, progress, was_finished=True)
    if unpinned and had_passed and not keep_finished and run.summary["failed"] == failed:
        raise StaleRunError(
            f"--retry-failed mended no row, so '{folder.path}' still holds the earlier results of "
            f"{' and '.join(unpinned)}, which may have changed since. Pass --overwrite to replace "
            "them; `evalray report` shows them as they are."
        )
    return run


def _compute(
    prepared: _Prepared, settings: RunSettings, progress: bool, was_finished: bool = False
) -> Run:
    suite, _, staged, manifest, folder, provenance, earlier = prepared
    with RunWriter(folder, manifest, settings.overwrite) as writer:
        shards = Shards(suite, staged, writer, settings.retry_failed)
        if shards.saved_samples and provenance.unpinned:
            logger.warning(
                "Keeping %s from the run that began at %s, though %s may have changed since.",
                format_count(shards.saved_samples, "sample"),
                writer.manifest.timings.started,
                " and ".join(provenance.unpinned),
            )
        if shards.pending:
            writer.begin()
            try:
                if earlier:
                    _run_reusing(prepared, shards, writer, progress)
                else:
                    for blocks in passes(suite, shards, writer):
                        _run_stages(prepared, blocks, shards, writer, progress)
            except InputError:
                # A retry that cannot start has taken nothing from the run.
                if was_finished:
                    _finish(suite, writer)
                raise
            shards.check_complete()
        elif (then := writer.manifest.timings.finished) and not provenance.unpinned:
            ProgressBar(manifest.suite, manifest.samples, manifest.samples, progress).announce(
                f"computes nothing: it reuses the run in '{folder.path}', which finished at {then} "
                "with the same model, data and settings. --overwrite computes it afresh."
            )
        return _finish(suite, writer)


def _run_reusing(prepared: _Prepared, shards: Shards, writer: RunWriter, progress: bool) -> None:
    suite, executor, earlier = prepared.suite, prepared.executor, prepared.earlier
    with reusing(suite, writer.manifest, executor.plan, earlier) as reuse:
        for shard in shards.pending:
            reuse.choose(shard, shards.fetch(shard), shards.is_retried(shard))
        taken = reuse.taken
        logger.log(logging.INFO if taken else logging.WARNING, "%s", reuse.describe())
        if taken and prepared.provenance.unpinned:
            own = " and ".join(prepared.provenance.unpinned)
            logger.warning("evalray cannot see a change in what %s imports or opens.", own)
        for run in (run for run in earlier if run.name in taken):
            writer.record_runtime(run.manifest.runtime)
        reuse.save_whole(shards)
        if (outputs := reuse.to_measure(shards)).numbers:
            bar = ProgressBar("measuring", outputs.samples, 0, progress)
            _execute(executor, _work(suite.stages()[1:], outputs, bar), bar)
        writer.record_reused()
        if (rows := reuse.to_compute(shards)).numbers:
            _run_stages(prepared, rows, shards, writer, progress)


def _run_stages(
    prepared: _Prepared, blocks: Blocks, shards: Shards, writer: RunWriter, progress: bool
) -> None:
    def on_facts(facts: Mapping[str, str]) -> None:
        # A trainer may have saved other weights since the folder was hashed.
        prepared.provenance.check_files()
        writer.record_runtime(facts)

    suite, saved = prepared.suite, shards.saved_samples
    bar = ProgressBar(writer.manifest.suite, saved + blocks.samples, saved, progress)
    work = replace(
        _work(suite.stages(), blocks, bar),
        on_facts=on_facts,
        failed_samples=shards.failed_samples,
        is_resumed=saved > 0,
        min_open_shards=_min_open_shards(suite.settings, writer.manifest),
    )
    _execute(prepared.executor, work, bar)


def _work(stages: Sequence[Stage], blocks: Blocks, bar: ProgressBar) -> Work:
    def commit(block: int, samples: pa.Table) -> None:
        bar.advance(saved=blocks.commit(block, samples))

    return Work(stages, blocks.numbers, blocks.fetch, commit, bar.advance)


def _execute(executor: Executor, work: Work, bar: ProgressBar) -> None:
    bar.announce(f"plan: {executor.describe(work.stages, len(work.shards))}")
    with bar:
        executor.run(work)


def _finish(suite: Suite[Any], writer: RunWriter) -> Run:
    folder = writer.folder
    writer.record_reused()
    suite.conclude(folder)
    analysis = suite_of(writer.manifest).analysis(folder)
    analysis.save_findings()
    writer.finish(analysis.summarise())
    # The report needs the same measurements, and reading every shard again would be slow.
    finished = Run(folder.path, analysis)
    write_report([finished], folder.report_path)
    return finished


def _parsed(settings: RunSettings | Mapping[str, Any]) -> RunSettings:
    if not isinstance(settings, Mapping):
        return settings
    values = dict(settings)
    suite, typed = SUITES.find(str(values.pop("suite", "takedown")))
    return suite.settings.parse(typed | values)


@contextmanager
def _prepare(
    settings: RunSettings, session: RaySession | None, keep_finished: bool
) -> Iterator[_Prepared]:
    """Every check that needs neither weights nor the lock on the run folder."""
    classes = suite_for(settings)
    gates = parse_gates(settings.fail_if)
    check_writable(resolve_output(settings.output or "runs"))
    with ExitStack() as stack:
        with tracing() as provenance, collecting() as notices:
            suite = classes.suite(settings)
            executor = stack.enter_context(open_executor(settings, session))
            with _unchanged(_data_files(settings)):
                staged = stack.enter_context(StagedInput(suite.rows(), suite.input_schema))
                manifest = _describe(classes.name, suite, staged, executor.plan.accelerated)
        if settings.reuse:
            _check_reusable(suite, provenance)
        if notes := notices.notes():
            # A run that scores another's outputs has that one's already.
            manifest.input[NOTICES] = [*manifest.input.get(NOTICES, ()), *notes]
        warn_of_unknown(gates, classes.analysis, manifest.groups, suite.metric_names())
        folder = _choose_folder(settings, manifest, () if keep_finished else provenance.unpinned)
        earlier = find_earlier(settings, manifest, folder) if settings.reuse else []
        yield _Prepared(suite, executor, staged, manifest, folder, provenance, earlier)


def _check_reusable(suite: Suite[Any], provenance: Provenance) -> None:
    try:
        if servers := [what for what in provenance.unpinned if what.endswith("on a server")]:
            raise InputError(f"evalray cannot tell whether {servers[0]} has changed")
        suite.reuse_rule()
    except InputError as error:
        raise InputError(f"--reuse cannot take any sample here: {error}. Drop it.") from None


def _data_files(settings: RunSettings) -> list[Path]:
    files = []
    for location in settings.data_locations():
        # Whatever is wrong with it, or worth a note, is for the suite to say.
        with suppress(InputError), collecting():
            files += list_files(location)
    return list(filter(Path.exists, map(Path, files)))


@contextmanager
def _unchanged(files: Iterable[Path]) -> Iterator[None]:
    """A suite may read its data once for the rows, and again for the protected text."""
    before = Provenance(files={path: Stamp.of(path) for path in files})
    yield
    before.check_files()


def _choose_folder(settings: RunSettings, manifest: Manifest, unpinned: Sequence[str]) -> RunFolder:
    """A finished run of what may have changed unseen is neither shown again nor replaced."""
    output, following = settings.output or f"runs/{manifest.suite}-{manifest.fingerprint[:8]}", None
    if unpinned and not settings.output:
        output, following = numbered_outputs(output)
    folder = RunFolder(resolve_output(output))
    if not unpinned or settings.overwrite or not folder.is_complete(settings.retry_failed):
        return folder
    if following:
        return RunFolder(resolve_output(following))
    if any(folder.read_manifest().differences(manifest)):
        return folder
    retry = "" if folder.is_complete(True) else " --retry-failed computes only its failed rows."
    raise StaleRunError(
        f"'{folder.path}' holds a finished run of {' and '.join(unpinned)}, which may have changed "
        "since. Give another -o, or pass --overwrite to replace it; `evalray report` shows it as "
        f"it is.{retry}"
    )


def _min_open_shards(settings: RunSettings, manifest: Manifest) -> int:
    """Enough to fill the batch that the user asks for, and one more to take the next free place."""
    wanted = 1
    if isinstance(settings, ModelSettings):
        wanted = settings.concurrency if settings.backend == "openai" else settings.batch_size or 1
    return min(1 + math.ceil(wanted * manifest.shards / manifest.samples), _MOST_OPEN_SHARDS)


def _describe(name: str, suite: Suite[Any], staged: StagedInput, accelerated: bool) -> Manifest:
    settings: RunSettings = suite.settings
    identity = {**settings.identity(), "data": staged.digest, **suite.prepare()}
    size = settings.shard_size or choose_shard_size(staged.rows, suite.rows_per_shard(accelerated))
    return Manifest(
        suite=name,
        settings=suite.inherited_settings | settings.model_dump(mode="json"),
        fingerprint=digest(name, identity),
        identity=identity,
        model_revision=suite.model_revision,
        groups=suite.groups,
        input=suite.input,
        shard_size=size,
        shards=-(-staged.rows // size),
        samples=suite.count_samples(staged.rows),
        reused=dict.fromkeys(settings.reuse, 0),
    )
