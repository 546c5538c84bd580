"""Driving vLLM a step at a time.

Tokens come from the workers' verdicts, never from vLLM's outputs, which only have to agree. A
stream that got ahead of its partner was given a placeholder: it is taken out before the next step
and sent again once the real token is known.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import cloudpickle
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

from evalray.errors import EvalrayError, InputError, describe
from evalray.methods import Method
from evalray.models.contract import FIRST_LOOK, Score, ScoreRequest
from evalray.models.job import Job
from evalray.models.sampling import NOT_A_NUMBER, Chooser, Pick
from evalray.models.tokenizer import Tokenizer
from evalray.models.vllm_backend.arguments import ADVICE, cannot_score, logprobs_needed
from evalray.models.vllm_backend.processor import TICKET
from evalray.models.vllm_backend.sampler import Order, Verdict

_TIED = "Too many tokens tie for the last place of the top k for vLLM. Use --backend torch."

_RANKS_DIFFER = (
    "The method chose differently on the GPUs of one engine. Its hooks must depend on their "
    "arguments alone; draw random numbers from the row's seed."
)


@dataclass
class _Task:
    job: Job
    order: Order
    # The id of the vLLM request of each stream that is in the engine.
    requests: dict[int, str] = field(default_factory=dict)

    @property
    def streams(self) -> range:
        return range(len(self.order.prompt_lengths))


class VllmEngine:
    # Engines in one process share vLLM's process groups, which any shutdown destroys.
    _in_process: ClassVar[list["VllmEngine"]] = []

    def __init__(self, vllm: Any, tokenizer: Tokenizer, facts: dict[str, str]) -> None:
        self.vllm = vllm
        self.facts = facts
        self.context_length: int = vllm.model_config.max_model_len
        self._vocabulary: int = vllm.model_config.get_vocab_size()
        self._free_seats: int = vllm.vllm_config.scheduler_config.max_num_seqs
        self._adapter: Any = None
        self._numbers = itertools.count(1)
        self._waiting: deque[_Task] = deque()
        self._running: dict[int, _Task] = {}
        self._tickets: dict[str, tuple[int, int]] = {}
        self._scored: dict[str, Any] = {}
        self._closed = False
        self._in_process.append(self)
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
        pickled: dict[int, bytes] = {}
        for job in jobs:
            request, streams = job.request, job.streams
            if problem := self._unknown_id(streams):
                job.fail(problem)
            elif method := _pickle_method(job, pickled):
                row, lengths = replace(job.row, generated=[]), tuple(map(len, streams))
                order = Order(next(self._numbers), row, request.decoding, method, lengths)
                self._waiting.append(_Task(job, order))

    def drop(self, job: Job) -> None:
        self._waiting = deque(task for task in self._waiting if task.job is not job)
        self._move_on([task for task in self._running.values() if task.job is job])

    def refresh_methods(self) -> None:
        pickled: dict[int, bytes] = {}
        tasks = [*self._running.values(), *self._waiting]
        for task in tasks:
            if method := _pickle_method(task.job, pickled):
                task.order = task.order._replace(method=method)
        self._hand_over(list(self._running.values()))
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
        return _in_rounds(self._score, requests)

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
                sent[self._send(request.ids[:-1], _scoring_params(request), priority)] = index
            self._advance()
            while self._scored:
                name, output = self._scored.popitem()
                index = sent.pop(name)
                scores[index] = _read_score(requests[index], output)
        return scores

    def close(self) -> None:
        self._closed = True
        if all(engine._closed for engine in self._in_process):
            while self._in_process:
                engine = self._in_process.pop()
                vllm, engine.vllm = engine.vllm, None
                vllm.engine_core.shutdown()

    def _admit(self) -> None:
        """Send no more than vLLM runs at once, so that a stream sent again finds its seat."""
        tasks = []
        while self._waiting:
            seats = len(self._waiting[0].streams)
            if seats > self._free_seats and self._running:
                break
            task = self._waiting.popleft()
            self._free_seats -= seats
            self._running[task.order.job] = task
            tasks.append(task)
        if tasks:
            self._hand_over(tasks)
            self._move_on(tasks)

    def _hand_over(self, tasks: Sequence[_Task]) -> None:
        for refused in self._in_workers("evalray_update", [task.order for task in tasks], []):
            for number, reason in refused.items():
                if not self._running[number].job.done:
                    self._running[number].job.fail(reason)

    def _advance(self) -> None:
        sampled: dict[int, dict[int, list[int]]] = {}
        for output in self.vllm.step():
            if output.request_id in self._tickets:
                number, stream = self._tickets[output.request_id]
                sampled.setdefault(number, {})[stream] = list(output.outputs[0].token_ids)
            elif output.finished:
                self._scored[output.request_id] = output
        verdicts, *other_ranks = self._in_workers("evalray_collect")
        if sampled.keys() != verdicts.keys():
            raise EvalrayError("vLLM went past evalray's logits processor. Use --backend torch.")
        moving = []
        for number, verdict in verdicts.items():
            task = self._running[number]
            if any(_token(other.get(number)) != _token(verdict) for other in other_ranks):
                verdict = _RANKS_DIFFER
            if verdict is None:
                self._withdraw(task, list(sampled[number]))
                continue
            if isinstance(verdict, str):
                task.job.fail(verdict)
            elif any(tokens != [verdict.token] for tokens in sampled[number].values()):
                task.job.fail("vLLM did not take the token that was chosen. Check --engine-arg.")
            else:
                task.job.add(*verdict)
            moving.append(task)
        self._move_on(moving)

    def _move_on(self, tasks: Sequence[_Task]) -> None:
        """Retire the finished tasks, and send the others' missing streams."""
        finished = []
        for task in tasks:
            if task.job.done:
                self._withdraw(task, list(task.requests))
                self._free_seats += len(task.streams)
                del self._running[task.order.job]
                finished.append(task.order.job)
            elif len(task.requests) < len(task.streams):
                self._send_streams(task)
        if finished:
            self._in_workers("evalray_update", [], finished)

    def _send_streams(self, task: _Task) -> None:
        job, number = task.job, task.order.job
        for stream, ids in enumerate(job.streams):
            if stream not in task.requests:
                params = SamplingParams(
                    temperature=0,
                    max_tokens=job.request.decoding.max_new_tokens - len(job.row.generated),
                    ignore_eos=True,
                    detokenize=False,
                    output_kind=RequestOutputKind.DELTA,
                    extra_args={TICKET: (number, stream)},
                )
                # Oldest first, so that a stream sent again does not queue behind newer jobs.
                task.requests[stream] = self._send(ids, params, priority=number)
                self._tickets[task.requests[stream]] = (number, stream)

    def _send(self, ids: Sequence[int], params: Any, priority: int) -> str:
        name = str(next(self._numbers))
        prompt = {"type": "token", "prompt_token_ids": list(ids)}
        self.vllm.add_request(name, prompt, params, lora_request=self._adapter, priority=priority)
        return name

    def _withdraw(self, task: _Task, streams: Sequence[int]) -> None:
        names = [task.requests.pop(stream) for stream in streams]
        self.vllm.abort_request(names)
        for name in names:
            del self._tickets[name]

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


def _in_rounds(
    score: Callable[[Sequence[ScoreRequest]], list[Score]], requests: Sequence[ScoreRequest]
) -> list[Score]:
    """A text with a floor is sent cut short, and again in full only if it is still above it."""
    scores = [Score(error=cannot_score(one.temperature, one.top_k)) for one in requests]
    looks = {
        index: one if one.floor is None else replace(one, ids=one.ids[: one.start + FIRST_LOOK])
        for index, one in enumerate(requests)
        if not scores[index].error
    }
    while looks:
        again = {}
        for (index, look), found in zip(looks.items(), score(list(looks.values())), strict=True):
            end = look.stops_after(found.logprobs)
            scores[index] = Score(found.logprobs[:end], found.ranks[:end], found.error)
            if end is None and not found.error and look != requests[index]:
                again[index] = requests[index]
        looks = again
    return scores


def _scoring_params(request: ScoreRequest) -> Any:
    """For the prompt `ids[:-1]`.

    vLLM wants room for one new token, so the last id is forced as that token, and a text that
    fills the whole context can be scored too.
    """
    count = logprobs_needed(request.top_k)
    in_prompt = {"prompt_logprobs": count, "prompt_logprob_start": request.start - 1}
    return SamplingParams(
        temperature=0,
        max_tokens=1,
        allowed_token_ids=[request.ids[-1]],
        logprobs=count,
        detokenize=False,
        # Only what comes before `start` is read from the cache.
        skip_reading_prefix_cache=False,
        **(in_prompt if request.start < len(request.ids) - 1 else {}),
    )


def _read_score(request: ScoreRequest, output: Any) -> Score:
    positions = [*(output.prompt_logprobs or [])[request.start :], *output.outputs[0].logprobs]
    targets = request.ids[request.start :]
    if any(math.isnan(entry.logprob) for top in positions if top for entry in top.values()):
        return Score(error=NOT_A_NUMBER)
    pairs = list(zip(targets, positions, strict=False))
    if len(positions) != len(targets) or not all(top and token in top for token, top in pairs):
        return Score(error="vLLM did not score every token.")
    logprobs = []
    for token, top in pairs:
        if (logprob := _sampled(request, token, top)) is None:
            return Score(error=_TIED)
        logprobs.append(logprob)
    return Score(tuple(logprobs), tuple(_rank(token, top) for token, top in pairs))


def _sampled(request: ScoreRequest, token: int, top: dict[int, Any]) -> float | None:
    """Raw log-probabilities are the logits less a constant, so the top k can be renormalised."""
    own: float = top[token].logprob
    if not request.top_k:
        return own
    values = sorted((entry.logprob for entry in top.values()), reverse=True)
    last_kept = values[request.top_k - 1]
    if own < last_kept:
        return -math.inf
    kept = [(value - values[0]) / request.temperature for value in values if value >= last_kept]
    if len(kept) >= logprobs_needed(request.top_k):
        return None
    return float((own - values[0]) / request.temperature - math.log(sum(map(math.exp, kept))))


def _rank(token: int, top: dict[int, Any]) -> int:
    # vLLM counts equal logits against a token, and in half precision ties at the top are common.
    is_best = all(top[token].logprob >= entry.logprob for entry in top.values())
    return 1 if is_best else int(top[token].rank)
