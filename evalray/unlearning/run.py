"""`unlearn(settings)`: checks everything, takes the folder and starts the workers."""

import logging
import math
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import progress

from evalray._util.terminal import format_count, stderr
from evalray.errors import InputError
from evalray.execution.executor import local_hardware
from evalray.execution.session import RaySession
from evalray.hashing import digest
from evalray.models.checkpoint import Checkpoint
from evalray.models.tokenizer import Tokenizer
from evalray.models.validation import find_language_model
from evalray.runs.location import check_writable, resolve_output
from evalray.runs.manifest import Manifest
from evalray.unlearning.examples import ExampleTokenizer
from evalray.unlearning.folder import LoggedStep, TrainingFolder, TrainingWriter
from evalray.unlearning.job import Placement, TrainingJob, place
from evalray.unlearning.schedule import Schedule
from evalray.unlearning.settings import UnlearnSettings

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 20


@dataclass(frozen=True)
class Trained:
    """A finished training: the Hugging Face folder at `path`, and each step's losses in `log`."""

    path: Path
    log: list[LoggedStep]


def unlearn(settings: UnlearnSettings | Mapping[str, Any], *, progress: bool = True) -> Trained:
    """Train a model, or resume its training.

    Args:
        settings: The settings of `evalray unlearn`, or a dict with the same names.
        progress: Whether to show the steps on standard error.

    Returns:
        Where the new model is, and the losses of every step.

    Raises:
        InputError: The settings or the data are bad. This is found before any weights load.
        EvalrayError: The training failed or diverged.
    """
    if isinstance(settings, Mapping):
        settings = UnlearnSettings.parse(settings)
    settings = settings.with_defaults()
    _warn_of_unused(settings)
    check_writable(_locate(settings.output or "runs"))
    source = find_language_model(settings.model, settings.revision, settings.trust_remote_code)
    _check_trainable(source, settings)
    tokenizer = Tokenizer(source)
    length = min(settings.max_length, source.context_length or settings.max_length)
    schedule = Schedule.read(settings, ExampleTokenizer(tokenizer, settings.prompt_style, length))
    manifest = _describe(source, schedule)
    output = settings.output or f"runs/unlearn-{manifest.fingerprint[:8]}"
    folder = TrainingFolder(_locate(output))
    folder.refuse_source(source)
    job = TrainingJob(source, schedule, folder, math.log(tokenizer.size))

    with ExitStack() as stack:
        inline = settings.executor == "inline"
        session = None if inline else stack.enter_context(RaySession(settings.address))
        hardware = (session and session.hardware()) or local_hardware()
        placement = place(settings, hardware)
        if settings.executor == "auto" and placement.workers == 1 and not hardware.is_cluster:
            session = None
        writer = stack.enter_context(TrainingWriter(folder, manifest, settings.overwrite))
        if writer.manifest.status == "finished":
            logger.info("This training has finished already.")
        else:
            _announce(job, placement)
            with _showing_progress(folder, schedule.steps) if progress else nullcontext():
                _train(job, placement, session)
            writer.finish()
    return Trained(folder.path, folder.read_log())


def _train(job: TrainingJob, placement: Placement, session: RaySession | None) -> None:
    if session:
        gpus = placement.workers if placement.device == "cuda" else 0
        session.start(placement.workers * placement.threads, gpus)
        from evalray.unlearning.ray_train import train_on_ray

        return train_on_ray(job, placement)
    import torch

    from evalray.unlearning.loop import train
    from evalray.unlearning.process_group import ProcessGroup

    torch.set_num_threads(placement.threads)
    return train(job, ProcessGroup(torch.device(placement.device)))


def _locate(output: str) -> Path:
    path = resolve_output(output)
    if not isinstance(path, Path):
        raise InputError(
            f"A model cannot be saved to {path}. Give -o the absolute path of a folder."
        )
    # Ray Train's workers have another working directory.
    return path.absolute()


def _check_trainable(source: Checkpoint, settings: UnlearnSettings) -> None:
    if source.is_encoder_decoder:
        raise InputError(f"'{source.name}' has an encoder. Give a decoder-only model.")
    if source.is_quantised:
        raise InputError(
            f"'{source.name}' is quantised, so its weights cannot be trained. "
            "Give the model that it was made from."
        )
    if source.adapter and settings.no_merge:
        raise InputError(
            f"'{source.name}' is an adapter, so a new adapter alone would lose what it holds. "
            "Drop --no-merge."
        )


def _warn_of_unused(settings: UnlearnSettings) -> None:
    if settings.retain and not settings.retain_source:
        logger.warning("--loss ga does not use --retain. --loss gd is ascent that does.")
    if "beta" in settings.model_fields_set and settings.loss != "npo":
        logger.warning("Only --loss npo uses --beta.")


def _describe(source: Checkpoint, schedule: Schedule) -> Manifest:
    settings, counts = schedule.settings, schedule.counts()
    identity = {**settings.identity(), "model": source.revision, **schedule.identity()}
    return Manifest(
        suite="unlearn",
        settings=settings.model_dump(mode="json"),
        fingerprint=digest("unlearn", identity),
        identity=identity,
        model_revision=source.revision,
        groups=[settings.loss],
        input=counts,
        shard_size=settings.batch_size,
        shards=schedule.steps,
        samples=counts["examples"],
    )


def _announce(job: TrainingJob, placement: Placement) -> None:
    settings, counts = job.schedule.settings, job.schedule.counts()
    saved = max(job.folder.saved_steps(), default=0)
    logger.info(
        f"{settings.loss}: {format_count(counts['examples'], 'example')} "
        f"({counts['tokens']:,} tokens), "
        f"{format_count(counts['steps'], 'step')} at a rate of up to {settings.learning_rate:g}, "
        f"on {placement.workers} x {placement.device}."
        + (f" Resuming after step {saved:,}." if saved else "")
    )


def describe_step(step: LoggedStep) -> str:
    sides = ", ".join(f"{side} {value:.3f}" for side, value in step.cross_entropy.items())
    return f"loss {step.loss:.3f}  cross-entropy: {sides}"


@contextmanager
def _showing_progress(folder: TrainingFolder, steps: int) -> Iterator[None]:
    """Show a bar, or a line now and then where standard error is a log.

    Progress is read from the log of losses, so it is the same wherever the workers are.
    """
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
        console=stderr,
        auto_refresh=False,
        speed_estimate_period=300,
        redirect_stdout=False,
    )
    shown = len(folder.read_log())
    task = bar.add_task("starting", total=steps, completed=shown)
    ended = threading.Event()

    def show(step: LoggedStep) -> None:
        if stderr.is_terminal:
            bar.update(task, completed=step.step, description=describe_step(step), refresh=True)
        else:
            stderr.print(f"step {step.step:,}/{steps:,}  {describe_step(step)}")

    def follow(shown: int) -> None:
        due, last_look = 0.0, False
        while not last_look:
            last_look = ended.wait(1)
            if stderr.is_terminal or last_look or time.monotonic() >= due:
                # On shared storage, a read can fail or come back in part.
                with suppress(OSError, ValueError):
                    if len(log := folder.read_log()) not in (0, shown):
                        show(log[-1])
                        shown, due = len(log), time.monotonic() + _SECONDS_BETWEEN_LINES

    follower = threading.Thread(target=follow, args=(shown,), daemon=True)
    if stderr.is_terminal:
        bar.start()
    follower.start()
    try:
        yield
    finally:
        ended.set()
        follower.join()
        if stderr.is_terminal:
            bar.stop()
