"""Checking all of an audit's runs, and then making them in turn on one Ray session."""

import gc
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, NamedTuple

from evalray import api
from evalray._util.junit import record, recording
from evalray.auditing.plan import AuditPlan, PlannedRun, Source, read_plan
from evalray.data.filesystem import AnyPath
from evalray.errors import EvalrayError, InputError, describe, did_you_mean
from evalray.execution.preview import Preview
from evalray.execution.session import RaySession
from evalray.models.backends import local_gpus
from evalray.report import Run
from evalray.report.audit import NAME, Audit, Outcome, holds_audit, runs_to_keep, score_of
from evalray.report.cases import cases_of_audit
from evalray.report.gates import gate_names, parse_gates
from evalray.report.html import is_report, write_report
from evalray.runs import RunFolder
from evalray.runs.location import check_writable, holds_run, numbered_outputs, resolve_output
from evalray.runs.lock import locked
from evalray.runs.writer import discard
from evalray.suites import suite_for

logger = logging.getLogger(__name__)


class _Checked(NamedTuple):
    plan: AuditPlan
    # The folders of the runs that an unfinished audit goes on with.
    kept: Sequence[str]
    previews: list[Preview]


def audit(source: Source, *, progress: bool = True, **settings: Any) -> Audit:
    """Run several suites over one or more models and write one report, or resume doing so.

    Args:
        source: The audit's YAML file, or a mapping with the same content.
        progress: Whether to show progress bars.
        **settings: Settings for every suite that has them. They win over the file's.

    Returns:
        The finished audit, with its runs and its scorecard.

    Raises:
        InputError: The file, a setting or some data is wrong. No weights have loaded.
        EvalrayError: A suite failed. The others have still run, and the report is written.
        GateError: Every suite ran, and a gate failed.
    """
    with recording():
        done = conduct(read_plan(source, settings), progress=progress)
        done.enforce()
    return done


def preview(plan: AuditPlan) -> list[Preview]:
    """Check every run as the audit would, and give its size. This is `--dry-run`."""
    with _open_session(plan) as session:
        return _settle(plan, session).previews


def conduct(
    plan: AuditPlan, *, progress: bool = True, on_run: Callable[[Run], None] | None = None
) -> Audit:
    """Make the runs as `audit` does, but raise nothing for a failed run or gate."""
    with _open_session(plan) as session, _saying_things_once(), ExitStack() as stack:
        plan, kept, _ = _settle(plan, session)
        folder = _folder_of(plan)
        outcomes = [_pending(part) for part in plan.parts]
        if folder:
            stack.enter_context(locked(folder))
            RunFolder(folder).report_path.unlink(missing_ok=True)
            # All at once, or an audit that is interrupted would go on with the last one's runs.
            for part in (part for part in plan.parts if part.settings.overwrite):
                discard(RunFolder(folder / part.folder))
            Audit(outcomes, plan.gates, folder).save()
        for place, part in enumerate(plan.parts):
            if progress:
                logger.info("%s (%d of %d)", outcomes[place].title, place + 1, len(outcomes))
            outcomes[place] = outcome = _attempt(part, session, progress, part.folder in kept)
            if folder:
                Audit(outcomes, plan.gates, folder).save()
            if outcome.run and on_run:
                on_run(outcome.run)
            # A model that ran inline must be gone before the next one loads.
            gc.collect()
        done = Audit(outcomes, plan.gates, folder)
        record(cases_of_audit(done))
        if folder:
            write_report(done.runs, RunFolder(folder).report_path, audit=done)
        return done


def _pending(part: PlannedRun) -> Outcome:
    return Outcome(part.name, part.model, part.suite, part.folder, part.settings.fail_if)


def _attempt(part: PlannedRun, session: RaySession | None, progress: bool, keep: bool) -> Outcome:
    outcome = _pending(part)
    try:
        run = api.compute(part.settings, progress=progress, session=session, keep_finished=keep)
        # A run that cannot be put on the scorecard must fail here, where it fails alone.
        outcome = score_of(replace(outcome, run=run), ()).outcome
        run.check_budget()
    except Exception as error:
        is_ours = isinstance(error, EvalrayError)
        if os.environ.get("EVALRAY_DEBUG") and not is_ours:
            raise
        message = str(error) if is_ours else describe(error)
        logger.warning("%s failed, and the audit goes on: %s", outcome.title, message)
        return replace(outcome, error=message, is_bad_input=isinstance(error, InputError))
    return outcome


def _settle(plan: AuditPlan, session: RaySession | None) -> _Checked:
    """Without -o, a finished audit that cannot be reused leaves its folder to a new one."""
    if plan.is_named or not plan.output:
        return _check(plan, session)
    latest, following = numbered_outputs(plan.output)
    try:
        return _check(plan.into(latest), session)
    except api.StaleRunError:
        return _check(plan.into(following), session)


def _check(plan: AuditPlan, session: RaySession | None) -> _Checked:
    """A mistake in the last suite's input must not wait for the first suite's hours."""
    kept: Sequence[str] = ()
    plan = replace(plan, parts=[_with_own_runs(part, plan) for part in plan.parts])
    if folder := _folder_of(plan):
        _check_folder(folder)
        kept = runs_to_keep(folder, {p.folder: p.settings.retry_failed for p in plan.parts})
    previews, problems, kind = [], [], InputError
    for part in plan.parts:
        keep = part.folder in kept
        try:
            previews.append(api.preview(part.settings, session=session, keep_finished=keep))
        except InputError as error:
            problems.append(f"{_pending(part).title}: {error}")
            kind = type(error) if isinstance(error, api.StaleRunError) else kind
    if problems:
        raise kind("\n".join(problems))
    _warn_of_unknown(plan, previews)
    return _Checked(plan, kept, previews)


def _with_own_runs(part: PlannedRun, plan: AuditPlan) -> PlannedRun:
    """Where --reuse names an audit, each run takes from the one in the same place there."""
    folder, runs = _folder_of(plan), []
    is_resumed = folder and holds_audit(folder) and not part.settings.overwrite
    for name in part.settings.reuse:
        if holds_run(name) or not (is_resumed or holds_audit(name)):
            runs.append(name)
        elif holds_run(own := f"{name.rstrip('/')}/{part.folder}"):
            runs.append(own)
        else:
            logger.warning("--reuse: there is no run at '%s', so it gives no samples.", own)
    return replace(part, settings=part.settings.model_copy(update={"reuse": tuple(runs)}))


def _warn_of_unknown(plan: AuditPlan, previews: Sequence[Preview]) -> None:
    analyses = [suite_for(part.settings).analysis for part in plan.parts]
    planned = zip(analyses, previews, strict=True)
    groups = [group for analysis, one in planned for group in analysis.summary_groups(one.groups)]
    declared = [analysis.metrics for analysis in analyses]
    # The others are named by each run, so only a near miss suggests a mistake.
    known = [metrics for metrics in declared if isinstance(metrics, Sequence) and metrics]
    names = [name for metrics in known for name in gate_names(metrics)]
    for gate in parse_gates(plan.gates):
        hint = did_you_mean(gate.name, names)
        if gate.name not in names and (hint or len(known) == len(declared)):
            logger.warning("No suite declares the metric of the gate '%s'.%s", gate.text, hint)
        if gate.group is not None and gate.group not in groups:
            hint = did_you_mean(gate.group, groups)
            logger.warning("No run has the group of the gate '%s'.%s", gate.text, hint)


def _folder_of(plan: AuditPlan) -> AnyPath | None:
    return resolve_output(plan.output) if plan.output else None


def _check_folder(folder: AnyPath) -> None:
    check_writable(folder)
    as_run = RunFolder(folder)
    page = as_run.report_path
    if as_run.manifest_path.exists() or (page.exists() and not is_report(page)):
        raise InputError(f"-o {folder} holds a run or a report.html of its own. Give another -o.")
    if (folder / NAME).exists() and not holds_audit(folder):
        raise InputError(f"{folder / NAME} is not from evalray. Move it, or give another -o.")


@contextmanager
def _open_session(plan: AuditPlan) -> Iterator[RaySession | None]:
    if not find_spec("ray") or all(part.settings.executor == "inline" for part in plan.parts):
        yield None
        return
    with RaySession(plan.address, gpus=local_gpus()) as session:
        yield session


@contextmanager
def _saying_things_once() -> Iterator[None]:
    """Each run's input is read for the check, and again for the run."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        known = len(said)
        said.add(record.getMessage())
        return len(said) > known

    handlers = logging.getLogger("evalray").handlers[:1]
    for handler in handlers:
        handler.addFilter(is_new)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_new)
