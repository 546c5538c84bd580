"""A model over an engine that advances many requests a step at a time.

The engine lives on one thread of its own. Callers on other threads add requests to the batch that
is already running, so it stays full across the boundaries between their shards.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from evalray.errors import EvalrayError
from evalray.models.contract import (
    GenerateRequest,
    Generation,
    Model,
    Progress,
    Score,
    ScoreRequest,
)
from evalray.models.job import Job, does_not_fit
from evalray.models.tokenizer import Tokenizer

T = TypeVar("T")
CANCELLED = "The request was cancelled."


class Engine(Protocol):
    """Gets only requests that fit. An exception from `step` means that the engine is broken."""

    @property
    def facts(self) -> dict[str, str]: ...

    @property
    def context_length(self) -> int | None: ...

    def submit(self, jobs: Sequence[Job]) -> None: ...

    def step(self) -> None:
        """Do a little work, through `Job.add` and `Job.fail`. Called while any job is open."""

    def drop(self, job: Job) -> None:
        """Forget a job that was ended between two steps, and free its room."""

    def refresh_methods(self) -> None:
        """Bring any copies of the open jobs' methods up to date."""

    def forget_prompts(self) -> None: ...

    def score(self, requests: Sequence[ScoreRequest]) -> list[Score]: ...

    def close(self) -> None: ...


class EngineModel(Model):
    def __init__(self, tokenizer: Tokenizer, start_engine: Callable[[], Engine]) -> None:
        self.tokenizer = tokenizer
        self._inbox: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._open: list[Job] = []
        self._broken: BaseException | None = None
        self._is_closed, self._posting = False, threading.RLock()
        self._thread = threading.Thread(target=self._serve, name="evalray-engine", daemon=True)
        self._thread.start()
        try:
            # Loaded there too: each computing thread gets an OpenMP pool, and pools compete.
            self._engine = self._call(start_engine)
        except BaseException:
            self._inbox.put(None)
            raise

    @property
    def facts(self) -> dict[str, str]:
        return self._engine.facts

    @property
    def context_length(self) -> int | None:
        return self._engine.context_length

    @property
    def is_broken(self) -> bool:
        return self._broken is not None

    def generate(
        self, requests: Sequence[GenerateRequest], progress: Progress | None = None
    ) -> list[Generation]:
        jobs = [Job(request, self.tokenizer, progress) for request in requests]
        self._call(lambda: self._submit(jobs))
        return [job.result.result() for job in jobs]

    def start(self, job: Job) -> None:
        """Add a job to the running batch without waiting. Its `result` gets the outcome."""

        def pass_on_failure(submitted: Future[None]) -> None:
            if (error := submitted.exception()) and not job.done:
                job.result.set_exception(error)

        self._post(lambda: self._submit([job])).add_done_callback(pass_on_failure)

    def cancel(self, job: Job) -> None:
        """End a started job before its next token, without waiting. Its neighbours carry on."""
        if not job.done:
            self._post(lambda: self._cancel(job))

    def refresh_methods(self) -> None:
        """Call after preparing a method again. From then on, open jobs follow its new state."""
        self._call(self._engine.refresh_methods)

    def forget_prompts(self) -> None:
        self._call(self._engine.forget_prompts)

    def score(self, requests: Sequence[ScoreRequest]) -> list[Score]:
        problems = [self._cannot_score(request) for request in requests]
        fit = [request for request, bad in zip(requests, problems, strict=True) if not bad]
        scores = iter(self._call(lambda: self._engine.score(fit)))
        return [Score(error=problem) if problem else next(scores) for problem in problems]

    def close(self) -> None:
        with self._posting:
            if self._is_closed:
                return
            # Requests that are still queued end at once, and none can come after the thread's end.
            self._broken = self._broken or EvalrayError("The model is closed.")
            shut_down = self._post(self._shut_down, even_if_broken=True)
            self._is_closed = True
            self._inbox.put(None)
        shut_down.result()
        self._thread.join()

    def _cannot_score(self, request: ScoreRequest) -> str | None:
        if not 0 < request.start < len(request.ids):
            return "Scoring needs at least one token of context and one to score."
        limit = self._engine.context_length
        if limit and len(request.ids) - request.overhangs > limit:
            return f"{len(request.ids):,} tokens do not fit the model's {limit:,}."
        return None

    def _call(self, work: Callable[[], T], even_if_broken: bool = False) -> T:
        return self._post(work, even_if_broken).result()

    def _post(self, work: Callable[[], T], even_if_broken: bool = False) -> Future[T]:
        def checked() -> T:
            if self._broken and not even_if_broken:
                raise self._broken
            return work()

        result: Future[T] = Future()
        with self._posting:
            if self._is_closed:
                raise EvalrayError("The model is closed.")
            self._inbox.put((checked, result))
        return result

    def _submit(self, jobs: list[Job]) -> None:
        for job in jobs:
            if problem := does_not_fit(job.request, self._engine.context_length):
                job.fail(problem)
        jobs = [job for job in jobs if not job.done]
        self._engine.submit(jobs)
        self._open += jobs

    def _cancel(self, job: Job) -> None:
        if job.done:
            return
        job.fail(CANCELLED)
        self._open.remove(job)
        try:
            self._engine.drop(job)
        except BaseException as error:
            self._break(error)

    def _shut_down(self) -> None:
        self._break(EvalrayError("The model is closed."))
        self._engine.close()

    def _break(self, error: BaseException) -> None:
        self._broken = error
        for job in self._open:
            if not job.done:
                job.result.set_exception(error)
        self._open = []

    def _serve(self) -> None:
        while True:
            if self._open and self._inbox.empty():
                self._step()
            elif message := self._inbox.get():
                work, result = message
                try:
                    result.set_result(work())
                except BaseException as error:
                    result.set_exception(error)
            else:
                return

    def _step(self) -> None:
        try:
            self._engine.step()
        except BaseException as error:
            self._break(error)
        self._open = [job for job in self._open if not job.done]
