"""What stages share: loading models, isolating failed rows, and sizing requests before a run."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TypeVar

from evalray.errors import EvalrayError, InputError
from evalray.models import GenerateRequest
from evalray.models.backends import ModelSpec
from evalray.models.job import does_not_fit
from evalray.models.judge import Judge
from evalray.models.settings import Device
from evalray.suites.base import InputRow, Stage, Worker

T = TypeVar("T")
R = TypeVar("R")
ROWS_TO_TRY = 32


class ModelStage(Stage):
    """Runs a language model. What it has loaded is closed with it, or when a later load fails."""

    runs_model = True

    def load(self, worker: Worker) -> dict[str, str]:
        self._progress, self._loaded = worker.progress, ExitStack()
        self._facts: dict[str, str] = {}
        try:
            self._load(worker)
        except BaseException:
            self.close()
            raise
        return self._facts

    def close(self) -> None:
        self._loaded.close()

    @abstractmethod
    def _load(self, worker: Worker) -> None: ...

    def _load_model(self, spec: ModelSpec, worker: Worker) -> None:
        self._model, self._prompter = spec.load(worker.device, worker.threads)
        self._loaded.callback(self._model.close)
        self._facts = {**self._model.facts, **self._facts}

    def _keep_judge(self, judge: Judge) -> None:
        self._judge = judge
        self._loaded.callback(judge.model.close)
        self._facts |= {f"judge_{key}": fact for key, fact in judge.model.facts.items()}


def leave_room(spec: ModelSpec, device: Device, shares: Mapping[str, float]) -> ModelSpec:
    """The model with what others leave of --gpu-mem. `shares` are theirs, by their flags."""
    if device == "cpu" or spec.checkpoint is None:
        return spec
    left = spec.settings.gpu_mem
    for share in shares.values():
        left -= share
    if left <= 0:
        flags = [flag for flag, share in shares.items() if share]
        raise InputError(
            f"{' with '.join(flags)} leaves the model nothing of --gpu-mem. Lower "
            f"{'one' if flags[1:] else 'it'}, or set it to 0 to use CPUs."
        )
    return replace(spec, settings=spec.settings.model_copy(update={"gpu_mem": left}))


def isolate_failures(
    compute: Callable[[Sequence[T]], list[R]], items: Sequence[T], failed: Callable[[Exception], R]
) -> list[R]:
    """A result for each item. Halving finds those that raise; an EvalrayError stops the run."""
    try:
        return compute(items) if items else []
    except EvalrayError:
        raise
    except Exception as error:
        if len(items) == 1:
            return [failed(error)]
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return [result for half in halves for result in isolate_failures(compute, half, failed)]


def check_room(
    model: ModelSpec,
    first_rows: Sequence[InputRow],
    request: Callable[[InputRow], GenerateRequest],
    advice: str,
    condition: str = "",
) -> None:
    """Refuse settings that most rows cannot meet. A few long rows fail by themselves."""
    if model.checkpoint is None:
        return
    checked = []
    for row in first_rows:
        # The run meets the same error, and records it with the row.
        with suppress(Exception):
            checked.append(does_not_fit(request(row), model.context_length))
    problems = list(filter(None, checked))
    if 2 * len(problems) > len(checked):
        raise InputError(
            f"{problems[0]} That holds for {len(problems)} of the first {len(checked)} "
            f"rows{condition}. {advice}"
        )


def count_tokens(requests: Iterable[GenerateRequest]) -> tuple[int, int] | None:
    """The prompts' tokens and the most to generate; None for a server or an unusable request."""
    try:
        built = list(requests)
    except Exception:
        return None
    prompts = [prompt for one in built for prompt in (one.prompt, one.second_prompt) if prompt]
    read = sum(len(prompt.ids) for prompt in prompts)
    return (read, sum(request.decoding.max_new_tokens for request in built)) if read else None
