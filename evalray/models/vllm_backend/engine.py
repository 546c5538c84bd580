"""Driving vLLM a step at a time.

A row that needs the logits processor carries a ticket. Its tokens come from the workers' verdicts,
and vLLM's outputs only have to agree. A stream that got ahead of its partner was given a
placeholder: it is taken out before the next step and sent again once the real token is known.

Any other row bypasses the processor, and its tokens are read from vLLM's outputs.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

from evalray.errors import EvalrayError, InputError, describe
from evalray.methods import Method
from evalray.models.contract import Score, ScoreRequest
from evalray.models.job import Job
from evalray.models.sampling import Chooser, Pick
from evalray.models.tokenizer import Tokenizer
from evalray.models.vllm_backend.arguments import ADVICE
from evalray.models.vllm_backend.bypass import Bypass
from evalray.models.vllm_backend.processor import TICKET
from evalray.models.vllm_backend.sampler import Order, Verdict
from evalray.models.vllm_backend.scoring import in_rounds, read_score, scoring_params

_RANKS_DIFFER = (
    "The method chose differently on the GPUs of one engine. Its hooks must depend on their "
    "arguments alone; draw random numbers from the row's seed."
)
_NO_PROCESSOR = (
    "The request needs evalray's logits processor, and vLLM was started without it, for greedy "
    "rows that no method touches. Use --backend torch."
)


@dataclass(eq=False)
class _Task:
    job: Job
    number: int
    # One for each stream.
    seats: int
    has_ticket: bool
    # The id of the vLLM request of each stream that is in the engine.
    requests: dict[int, str] = field(default_factory=dict)


class VllmEngine:
    # Engines in one process share vLLM's process groups, which any shutdown destroys.
    in_process: ClassVar[list["VllmEngine"]] = []

    def __init__(self, vllm: Any, tokenizer: Tokenizer, facts: dict[str, str]) -> None:
        self.vllm = vllm
        self.facts = facts
        self.context_length: int = vllm.model_config.max_model_len
        self._vocabulary: int = vllm.model_config.get_vocab_size()
        self._free_seats: int = vllm.vllm_config.scheduler_config.max_num_seqs
        self._has_processor = bool(vllm.model_config.logits_processors)
        self._bypass = Bypass(tokenizer, vllm.model_config)
        self._adapter: Any = None
        self._numbers = itertools.count(1)
        self._waiting: deque[_Task] = deque()
        self._running: dict[int, _Task] = {}
        # By the id of vLLM's request: a ticket's task and stream, a bypassing task, or a score.
        self._tickets: dict[str, tuple[_Task, int]] = {}
        self._bypassing: dict[str, _Task] = {}
        self._scored: dict[str, Any] = {}
        # Jobs that the workers are to forget. The news travels with the next call to them.
        self._finished: list[int] = []
        self._closed = False
        self.in_process.append(self)
        if self._has_processor:
            self._in_workers("evalray_install", Chooser(tokenizer.size, tokenizer.end_ids))

    def use_adapter(self, name: str, folder: Path) -> None:
        probe = [ScoreRequest(tuple(range(10, 10 + min(8, self.context_length))))]
        without = self.score(probe)
        self._adapter = LoRARequest("adapter", 1, str(folder))
        try:
            self.vllm.add_lora(self._adapter)
        except Exception as error:
            raise InputError(f"vLLM cannot apply '{name}' ({describe(error)}). {ADVICE}") from None
        # vLLM passes over weights whose names match none of its own layers.
        if self.score(probe) == without:
            raise InputError(f"On vLLM the adapter '{name}' changes nothing. {ADVICE}")

    def submit(self, jobs: Sequence[Job]) -> None:
        tasks = []
        for job in jobs:
            streams = job.streams
            has_ticket = not self._bypass.takes(job.request)
            if has_ticket and not self._has_processor:
                raise EvalrayError(_NO_PROCESSOR)
            if problem := self._unknown_id(streams):
                job.fail(problem)
            else:
                tasks.append(_Task(job, next(self._numbers), len(streams), has_ticket))
        self._hand_over(tasks)
        self._waiting += (task for task in tasks if not task.job.done)

    def drop(self, job: Job) -> None:
        for task in [task for task in self._waiting if task.job is job]:
            self._waiting.remove(task)
            self._retire(task)
        self._move_on([task for task in self._running.values() if task.job is job])

    def refresh_methods(self) -> None:
        tasks = [*self._running.values(), *self._waiting]
        self._hand_over(tasks)
        for task in tasks:
            if task.job.done:
                self.drop(task.job)

    def forget_prompts(self) -> None:
        if not self.vllm.reset_prefix_cache():
            raise EvalrayError("vLLM did not clear its prefix cache, so it cannot be timed.")

    def step(self) -> None:
        self._admit()
        self._advance()

    def score(self, requests: Sequence[ScoreRequest]) -> list[Score]:
        return in_rounds(self._score, requests)

    def _score(self, requests: Sequence[ScoreRequest]) -> list[Score]:
        """Takes the seats that come free before any waiting job; running jobs carry on."""
        problems = [self._unknown_id([request.ids]) for request in requests]
        scores = [Score(error=problem) for problem in problems]
        waiting = deque(index for index, problem in enumerate(problems) if not problem)
        sent: dict[str, int] = {}
        while waiting or sent:
            while waiting and len(sent) < self._free_seats:
                index = waiting.popleft()
                request = requests[index]
                priority = next(self._numbers)
                sent[self._send(request.ids[:-1], scoring_params(request), priority)] = index
            self._advance()
            while self._scored:
                name, output = self._scored.popitem()
                index = sent.pop(name)
                scores[index] = read_score(requests[index], output)
        return scores

    def close(self) -> None:
        self._closed = True
        if all(engine._closed for engine in self.in_process):
            while self.in_process:
                engine = self.in_process.pop()
                vllm, engine.vllm = engine.vllm, None
                vllm.engine_core.shutdown()

    def _hand_over(self, tasks: Sequence[_Task]) -> None:
        """Tell the workers of those with tickets, and fail any whose method cannot travel."""
        pickled: dict[int, bytes] = {}
        jobs = {task.number: task.job for task in tasks if task.has_ticket}
        orders = []
        for number, job in jobs.items():
            if method := _pickle_method(job, pickled):
                request, row = job.request, replace(job.row, generated=[])
                lengths = tuple(len(p.ids) for p in (request.prompt, request.second_prompt) if p)
                orders.append(Order(number, row, request.decoding, method, lengths))
        for refused in self._in_workers("evalray_update", orders) if orders else ():
            for number, reason in refused.items():
                if not jobs[number].done:
                    jobs[number].fail(reason)
                    self._finished.append(number)

    def _admit(self) -> None:
        """Send no more than vLLM runs at once, so that a stream sent again finds its seat."""
        while self._waiting and (self._waiting[0].seats <= self._free_seats or not self._running):
            task = self._waiting.popleft()
            self._free_seats -= task.seats
            self._running[task.number] = task
            self._send_streams(task)

    def _advance(self) -> None:
        sampled: dict[int, dict[int, list[int]]] = {}
        moving = []
        for output in self.vllm.step():
            if task := self._bypassing.get(output.request_id):
                self._bypass.deliver(output, task.job)
                moving.append(task)
            elif ticket := self._tickets.get(output.request_id):
                task, stream = ticket
                sampled.setdefault(task.number, {})[stream] = output.outputs[0].token_ids
            elif output.finished:
                self._scored[output.request_id] = output
        if self._tickets:
            moving += self._follow_verdicts(sampled)
        self._move_on(moving)

    def _follow_verdicts(self, sampled: dict[int, dict[int, list[int]]]) -> list[_Task]:
        """`sampled` has vLLM's tokens by job and stream. Returns the tasks that got a verdict."""
        verdicts, *other_ranks = self._collect()
        if sampled.keys() != verdicts.keys():
            raise EvalrayError("vLLM went past evalray's logits processor. Use --backend torch.")
        decided = []
        for number, verdict in verdicts.items():
            task, streams = self._running[number], sampled[number]
            for other in other_ranks:
                if _token(other.get(number)) != _token(verdict):
                    verdict = _RANKS_DIFFER
            if verdict is None:
                self._withdraw(task, list(streams))
                continue
            if isinstance(verdict, str):
                task.job.fail(verdict)
            elif list(streams.values()) != [[verdict.token]] * len(streams):
                task.job.fail("vLLM did not take the token that was chosen. Check --engine-arg.")
            else:
                task.job.add(*verdict)
            decided.append(task)
        return decided

    def _collect(self) -> list[dict[int, Verdict]]:
        finished, self._finished = self._finished, []
        return self._in_workers("evalray_collect", finished)

    def _move_on(self, tasks: Sequence[_Task]) -> None:
        """Retire the finished tasks, and send the others' missing streams."""
        for task in tasks:
            if task.job.done:
                self._withdraw(task, list(task.requests))
                self._free_seats += self._running.pop(task.number).seats
                self._retire(task)
            elif len(task.requests) < task.seats:
                self._send_streams(task)
        # No further step may come, and a job's method can hold a blocklist open.
        if self._finished and not self._tickets and not self._waiting:
            self._collect()

    def _retire(self, task: _Task) -> None:
        if task.has_ticket:
            self._finished.append(task.number)

    def _send_streams(self, task: _Task) -> None:
        job, decoding = task.job, task.job.request.decoding
        for stream, ids in enumerate(job.streams):
            if stream in task.requests:
                continue
            ticket = {"extra_args": {TICKET: (task.number, stream)}}
            params = SamplingParams(
                temperature=0,
                max_tokens=decoding.max_new_tokens - len(job.row.generated),
                ignore_eos=True,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
                skip_clone=True,
                **(ticket if task.has_ticket else self._bypass.options(decoding)),
            )
            # Oldest first, so that a stream sent again does not queue behind newer jobs.
            name = task.requests[stream] = self._send(ids, params, priority=task.number)
            if task.has_ticket:
                self._tickets[name] = (task, stream)
            else:
                self._bypassing[name] = task

    def _send(self, ids: Sequence[int], params: Any, priority: int) -> str:
        name = str(next(self._numbers))
        prompt = {"type": "token", "prompt_token_ids": list(ids)}
        self.vllm.add_request(name, prompt, params, lora_request=self._adapter, priority=priority)
        return name

    def _withdraw(self, task: _Task, streams: Sequence[int]) -> None:
        names = [task.requests.pop(stream) for stream in streams]
        self.vllm.abort_request(names)
        for name in names:
            del (self._tickets if task.has_ticket else self._bypassing)[name]

    def _unknown_id(self, streams: Sequence[Sequence[int]]) -> str | None:
        """On a GPU, an id without an embedding would end the whole engine."""
        largest = max(map(max, streams))
        if largest >= self._vocabulary:
            return f"The model has no token {largest}; its tokenizer does not belong to it."
        return None

    def _in_workers(self, method: str, *arguments: Any) -> list[Any]:
        return list(self.vllm.collective_rpc(method, args=arguments))


def _pickle_method(job: Job, known: dict[int, bytes]) -> bytes | None:
    """Fails the job where its method cannot be pickled."""
    method = job.request.method
    if id(method) not in known:
        try:
            known[id(method)] = cloudpickle.dumps(method if method.needs_logits else Method())
        except Exception as error:
            job.fail(f"The method cannot be sent to vLLM's workers: {describe(error)}")
    return known.get(id(method))


def _token(verdict: Verdict) -> int | None:
    return verdict.token if isinstance(verdict, Pick) else None
