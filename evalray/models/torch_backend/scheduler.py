"""The torch back end's engine.

It batches continuously: a waiting job joins as soon as finished ones leave room. A step gives each
running job one token, and as many more as it had rightly drafted.
"""

import gc
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from evalray.models.contract import GenerateRequest, Score, ScoreRequest
from evalray.models.job import Job
from evalray.models.sampling import NOT_A_NUMBER, Choice, Chooser, Pick, takes_drafts
from evalray.models.torch_backend.attention import STEP_TOKENS
from evalray.models.torch_backend.drafting import Drafter, Drafting
from evalray.models.torch_backend.runner import Runner, Stream
from evalray.models.torch_backend.scoring import score
from evalray.models.torch_backend.shared_prefixes import common_length, widest_first

# Prompt tokens taken up in one step, so that progress shows and new callers are heard.
_START_TOKENS = 2048
# Tokens that the streams read together in one step, drafts included. Each has a row of logits.
_DRAFT_TOKENS = 1024


class TorchEngine:
    def __init__(
        self,
        runner: Runner,
        chooser: Chooser,
        embeddings: int,
        context_length: int | None,
        facts: dict[str, str],
        drafting: Drafting | None,
    ) -> None:
        self.runner, self.context_length, self.facts = runner, context_length, facts
        self._chooser, self._embeddings = chooser, embeddings
        # Jobs with the same prompt wait together, to share its reading.
        self._waiting: deque[list[Job]] = deque()
        self._running: dict[Job, list[Stream]] = {}
        self._drafting, self._step_tokens = drafting, _DRAFT_TOKENS
        self._drafters: dict[Job, Drafter] = {}

    def submit(self, jobs: Sequence[Job]) -> None:
        families: dict[tuple[int, ...], list[Job]] = defaultdict(list)
        for job in jobs:
            if problem := self._unknown_id(max(map(max, job.streams))):
                job.fail(problem)
            else:
                families[job.request.prompt.ids].append(job)
        if self._drafting:
            guessed = [job for job in jobs if not job.done and self._may_draft(job.request)]
            drafters = self._drafting.drafters([job.request for job in guessed])
            self._drafters.update(zip(guessed, drafters, strict=True))
        # Longest first: the cache is sized once, and neighbours have similar lengths.
        prompts, widths = list(families), [max(map(_width, own)) for own in families.values()]
        ordered = [prompts[index] for index in widest_first(prompts, widths)]
        # A conversation that is kept goes on first, before others take its room.
        resumed = {prompt for prompt in ordered if self.runner.expect(prompt)}
        self._waiting.extendleft(families[ids] for ids in reversed(ordered) if ids in resumed)
        self._waiting.extend(families[ids] for ids in ordered if ids not in resumed)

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
        self._release(job)
        families = ([one for one in family if one is not job] for family in self._waiting)
        self._waiting = deque(filter(None, families))

    def refresh_methods(self) -> None:
        """Nothing to do: tokens are chosen with the caller's own objects."""

    def forget_prompts(self) -> None:
        self.runner.forget()

    def score(self, requests: Sequence[ScoreRequest]) -> list[Score]:
        problems = [self._unknown_id(max(request.ids)) for request in requests]
        known = [request for request, bad in zip(requests, problems, strict=True) if not bad]
        with torch.inference_mode():
            scores = iter(score(self.runner, known, self._embeddings))
        return [Score(error=problem) if problem else next(scores) for problem in problems]

    def close(self) -> None:
        del self.runner
        self._running.clear()
        _free_memory()

    def _unknown_id(self, token: int) -> str | None:
        if token < self._embeddings:
            return None
        return f"The tokenizer gave id {token}, but the model has only {self._embeddings}."

    def _may_draft(self, request: GenerateRequest) -> bool:
        if request.target and self._unknown_id(max(request.target.ids, default=0)):
            return False
        return request.may_draft and takes_drafts(request.method, request.decoding)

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
            tokens += len(ids) - max(shared, self.runner.expect(ids))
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
        self._choose(dict.fromkeys(jobs, ()), logits)

    def _advance(self) -> None:
        drafts, running = self._draft(), self._running.items()
        streams = [stream for _, own in running for stream in own]
        tokens = [(job.row.generated[-1], *drafts[job]) for job, own in running for _ in own]
        self._choose(drafts, self.runner.advance(streams, tokens))

    def _draft(self) -> dict[Job, Sequence[int]]:
        drafts: dict[Job, Sequence[int]] = dict.fromkeys(self._running, ())
        if self._drafting:
            streams = sum(map(len, self._running.values()))
            most = min(STEP_TOKENS, self._step_tokens // streams)
            cost = self._drafting.step_cost(streams)
            for job in drafts:
                if drafter := self._drafters.get(job):
                    left = job.request.decoding.max_new_tokens - len(job.row.generated)
                    drafts[job] = drafter.draft(max(0, min(most, left) - 1), cost)
        return drafts

    def _choose(self, drafts: Mapping[Job, Sequence[int]], logits: Tensor) -> None:
        choices = []
        for job, draft in drafts.items():
            first, *others = self._running[job]
            request, second = job.request, others[0].row if others else None
            choices.append(
                Choice(job.row, request.method, request.decoding, first.row, second, draft)
            )
        for job, picks in zip(drafts, self._chooser.choose(logits, choices), strict=True):
            self._take(job, picks, len(drafts[job]) + 1 - len(picks))

    def _take(self, job: Job, picks: Sequence[Pick | str], rejected: int) -> None:
        drafter = self._drafters.get(job)
        for pick in picks:
            if not isinstance(pick, str):
                job.add(*pick)
                if drafter:
                    drafter.follow(pick.token)
            elif drafter and NOT_A_NUMBER in pick:
                # An overflow in a rejected token spreads back through masked products, so the
                # job is read again and goes on without drafts.
                self._release(job)
                self._waiting.appendleft([job])
                return
            else:
                job.fail(pick)
            if job.done:
                self._release(job, keep=job.request.goes_on and not isinstance(pick, str))
                return
        for stream in self._running[job] if rejected else ():
            self.runner.take_back(stream, rejected)

    def _release(self, job: Job, keep: bool = False) -> None:
        self._drafters.pop(job, None)
        for stream, ids in zip(self._running.pop(job, ()), job.streams, strict=False):
            # All but the last token were read and gave finite logits. Any after them are drafts.
            self.runner.release(stream, ids[:-1] if keep else ())

    def _start_over(self, jobs: Sequence[Job]) -> None:
        """The jobs keep their tokens and are read again, in smaller batches."""
        self._running.clear()
        # Drafts take memory too, so a lone job has its last try without them.
        had_drafter = len(jobs) == 1 and self._drafters.pop(jobs[0], None) is not None
        can_go_on = self.runner.halve(alone=len(jobs) == 1 and not had_drafter)
        self._step_tokens = self._step_tokens // 2 if can_go_on else _DRAFT_TOKENS
        _free_memory()
        if not can_go_on:
            jobs[0].fail("Out of GPU memory with this row alone. Shorten it, or raise --tp-size.")
        else:
            self._waiting.extendleft([job] for job in sorted(jobs, key=_width))


def _width(job: Job) -> int:
    first, second = job.request.prompt, job.request.second_prompt
    longest = max(len(first.ids), len(second.ids) if second else 0)
    return longest + job.request.decoding.max_new_tokens


def _free_memory() -> None:
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
