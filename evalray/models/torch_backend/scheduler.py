"""The torch back end's engine.

It batches continuously: a waiting job joins as soon as finished ones leave room. Scoring keeps to a
fixed budget for logits, whatever the vocabulary.
"""

import gc
import math
from collections import defaultdict, deque
from collections.abc import Sequence

import torch
from torch import Tensor

from evalray.models.contract import Score, ScoreRequest
from evalray.models.job import Job
from evalray.models.sampling import NOT_A_NUMBER, Choice, Chooser
from evalray.models.torch_backend.runner import Runner, Stream
from evalray.models.torch_backend.shared_prefixes import common_length, widest_first

LOGIT_BUDGET = 2**26
# So many logits stay in a CPU's cache between the passes over them.
_CPU_BLOCK = 2**18

# Prompt tokens taken up in one step, so that progress shows and new callers are heard.
_START_TOKENS = 2048


class TorchEngine:
    def __init__(
        self,
        runner: Runner,
        chooser: Chooser,
        embeddings: int,
        context_length: int | None,
        facts: dict[str, str],
    ) -> None:
        self.runner, self.context_length, self.facts = runner, context_length, facts
        self._chooser, self._embeddings = chooser, embeddings
        # Jobs with the same prompt wait together, to share its reading.
        self._waiting: deque[list[Job]] = deque()
        self._running: dict[Job, list[Stream]] = {}

    def submit(self, jobs: Sequence[Job]) -> None:
        families: dict[tuple[int, ...], list[Job]] = defaultdict(list)
        for job in jobs:
            if problem := self._unknown_id(max(map(max, job.streams))):
                job.fail(problem)
            else:
                families[job.request.prompt.ids].append(job)
        # Longest first: the cache is sized once, and neighbours have similar lengths.
        prompts, widths = list(families), [max(map(_width, own)) for own in families.values()]
        self._waiting += (families[prompts[index]] for index in widest_first(prompts, widths))

    def step(self) -> None:
        starting = self._admit()
        if not starting and not self._running:
            return
        try:
            with torch.inference_mode():
                if starting:
                    self._start(starting)
                else:
                    self._advance()
                return
        except torch.OutOfMemoryError:
            pass
        # Outside the handler, whose traceback would keep the tensors alive.
        self._start_over([job for job in {*starting, *self._running} if not job.done])

    def drop(self, job: Job) -> None:
        for stream in self._running.pop(job, ()):
            self.runner.release(stream)
        families = ([one for one in family if one is not job] for family in self._waiting)
        self._waiting = deque(filter(None, families))

    def refresh_methods(self) -> None:
        """Nothing to do: tokens are chosen with the caller's own objects."""

    def forget_prompts(self) -> None:
        """Nothing of a prompt outlives its job."""

    def score(self, requests: Sequence[ScoreRequest]) -> list[Score]:
        problems = [self._unknown_id(max(request.ids)) for request in requests]
        known = [request for request, bad in zip(requests, problems, strict=True) if not bad]
        with torch.inference_mode():
            scores = iter(_score(self.runner, known, self._embeddings))
        return [Score(error=problem) if problem else next(scores) for problem in problems]

    def close(self) -> None:
        del self.runner
        self._running.clear()
        _free_memory()

    def _unknown_id(self, token: int) -> str | None:
        if token < self._embeddings:
            return None
        return f"The tokenizer gave id {token}, but the model has only {self._embeddings}."

    def _admit(self) -> list[Job]:
        starting: list[Job] = []
        tokens = 0
        while self._waiting:
            family, busy = self._waiting[0], [*self._running, *starting]
            ids = family[0].request.prompt.ids
            shared = common_length(ids, busy[-1].request.prompt.ids) if busy else 0
            # A prompt that is mostly its neighbour's joins it, as that may be gone a step later.
            if tokens >= _START_TOKENS * (2 if 2 * shared > len(ids) else 1):
                break
            count = len(family)
            while count and not self._fits([*busy, *family[:count]]):
                count -= 1
            if busy and count < len(family):
                break
            # Alone, a job always gets its try; a family that can never fit goes in parts.
            count = max(count, 1)
            starting += family[:count]
            tokens += len(ids) - shared
            del family[:count]
            if not family:
                self._waiting.popleft()
        return starting

    def _fits(self, jobs: Sequence[Job]) -> bool:
        streams = sum(2 if job.request.second_prompt else 1 for job in jobs)
        return streams <= self.runner.capacity(max(map(_width, jobs)))

    def _start(self, jobs: Sequence[Job]) -> None:
        prompts = [job.streams for job in jobs]
        width = max(map(_width, [*jobs, *self._running]))
        streams, logits = self.runner.start([ids for own in prompts for ids in own], width)
        remaining = iter(streams)
        for job, own in zip(jobs, prompts, strict=True):
            self._running[job] = [next(remaining) for _ in own]
        self._choose(jobs, logits)

    def _advance(self) -> None:
        running = self._running.items()
        streams = [stream for _, own in running for stream in own]
        tokens = [job.row.generated[-1] for job, own in running for _ in own]
        self._choose(list(self._running), self.runner.advance(streams, tokens))

    def _choose(self, jobs: Sequence[Job], logits: Tensor) -> None:
        choices = [
            Choice(
                job.row,
                job.request.method,
                job.request.decoding,
                *(stream.row for stream in self._running[job]),
            )
            for job in jobs
        ]
        for job, [pick] in zip(jobs, self._chooser.choose(logits, choices), strict=True):
            if isinstance(pick, str):
                job.fail(pick)
            else:
                job.add(*pick)
            if job.done:
                for stream in self._running.pop(job):
                    self.runner.release(stream)

    def _start_over(self, jobs: Sequence[Job]) -> None:
        """The jobs keep their tokens and are read again, in smaller batches."""
        self._running.clear()
        can_go_on = self.runner.halve(alone=len(jobs) == 1)
        _free_memory()
        if not can_go_on:
            jobs[0].fail("Out of GPU memory with this row alone. Shorten it, or raise --tp-size.")
        else:
            self._waiting.extendleft([job] for job in sorted(jobs, key=_width))


def _score(runner: Runner, requests: Sequence[ScoreRequest], vocabulary: int) -> list[Score]:
    positions = max(1, LOGIT_BUDGET // vocabulary)
    while True:
        try:
            return _score_in_pieces(runner, requests, positions)
        except torch.OutOfMemoryError:
            if positions == 1:
                raise
            positions //= 2


def _score_in_pieces(
    runner: Runner, requests: Sequence[ScoreRequest], positions: int
) -> list[Score]:
    logprobs: list[list[float]] = [[] for _ in requests]
    ranks: list[list[int]] = [[] for _ in requests]

    # Texts that differ only in their last token, as a question's letters do, share one reading.
    by_reading: dict[object, list[int]] = defaultdict(list)
    for index, one in enumerate(requests):
        by_reading[(one.ids[:-1], one.start) if one.floor is None else index].append(index)
    families = list(by_reading.values())
    read = [requests[family[0]] for family in families]

    def is_open(place: int) -> bool:
        return read[place].stops_after(logprobs[families[place][0]]) is None

    for place, logits in runner.teacher_force(read, positions, is_open):
        rows = max(1, _CPU_BLOCK // logits.shape[1]) if logits.is_cpu else len(logits)
        for index in families[place]:
            request = requests[index]
            first = request.start + len(ranks[index])
            targets = torch.tensor(request.ids[first : first + len(logits)], device=logits.device)
            for block, own in zip(logits.split(rows), targets.split(rows), strict=True):
                values, places = _read_targets(block.float(), own, request)
                logprobs[index] += values.tolist()
                ranks[index] += places.tolist()
    return list(map(_result, requests, logprobs, ranks))


def _read_targets(logits: Tensor, targets: Tensor, request: ScoreRequest) -> tuple[Tensor, Tensor]:
    """Each target's log-probability and rank."""
    chosen = logits.gather(1, targets[:, None])
    ranks = (logits > chosen).sum(1, dtype=torch.int32) + 1
    if 0 < request.top_k < logits.shape[1]:
        last_kept = logits.topk(request.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < last_kept, -math.inf)
    if request.temperature != 1:
        logits = logits / request.temperature
    return logits.log_softmax(1).gather(1, targets[:, None])[:, 0], ranks


def _result(request: ScoreRequest, logprobs: list[float], ranks: list[int]) -> Score:
    # How far past the floor a text was read depends on its neighbours, and must not show.
    end = request.stops_after(logprobs)
    if any(map(math.isnan, logprobs[:end])):
        return Score(error=NOT_A_NUMBER)
    return Score(tuple(logprobs[:end]), tuple(ranks[:end]))


def _width(job: Job) -> int:
    first, second = job.request.prompt, job.request.second_prompt
    longest = max(len(first.ids), len(second.ids) if second else 0)
    return longest + job.request.decoding.max_new_tokens


def _free_memory() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
