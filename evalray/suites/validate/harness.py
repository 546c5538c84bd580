"""Any of our back ends behind lm-eval's model interface, reading text as its `hf` back end does."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from evalray.errors import InputError, describe
from evalray.methods import Message, Method
from evalray.methods.apply import AppliedMethod, OwnSystem, Retrieve, apply_method
from evalray.models import Decoding, GenerateRequest, Generation, Model
from evalray.models.contract import Progress, Prompt, ScoreRequest
from evalray.models.exchange import Exchange, generate_reviewed
from evalray.models.openai_backend import OpenAIModel
from evalray.models.prompts import Prompter
from evalray.models.tokenizer import Tokenizer, plain_text
from evalray.suites.columns import error_of

T = TypeVar("T")

Turns = Sequence[Mapping[str, str]]
# The ids of a context, and of its continuation.
Pair = tuple[list[int], list[int]]

# Values at which these change nothing.
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0, "num_return_sequences": 1}
_NO_TOKENS = "A text to score has no tokens of its own."
_LOSES_METHOD = "The prompt does not fit, and shortening it would cut off what the method added."


def split_turns(turns: Turns) -> tuple[Message, str]:
    """The conversation, and the start of the reply where the task has a `gen_prefix`."""
    rest = [(turn["role"], turn["content"]) for turn in turns]
    opening = rest.pop()[1] if rest[-1][0] == "assistant" else ""
    system = rest.pop(0)[1] if rest[0][0] == "system" else None
    return Message(rest[-1][1], system, tuple(rest[:-1])), opening


def decoding_of(arguments: Mapping[str, Any]) -> Decoding:
    """From a task's generation_kwargs. What cannot be honoured is refused, never dropped."""
    values = dict(normalize_gen_kwargs(dict(arguments)))
    del values["do_sample"]
    decoding = Decoding(
        values.pop("max_gen_toks"),
        float(values.pop("temperature", 0)),
        float(values.pop("top_p", None) or 1),
        max(int(values.pop("top_k", None) or 0), 0),
        tuple(str(stop) for stop in values.pop("until") if stop),
    )
    if others := [key for key, value in values.items() if value not in (None, _NEUTRAL.get(key))]:
        raise InputError(
            f"Its generation_kwargs set {', '.join(others)}, which evalray cannot apply. It takes "
            "until, max_gen_toks, do_sample, temperature, top_p and top_k. Copy the task without "
            "the others, and give it with --include-path."
        )
    return decoding if decoding.temperature else replace(decoding, top_p=1.0, top_k=0)


@dataclass
class HarnessRequest(Instance):  # type: ignore[misc]
    """One response to get. lm-eval's interface returns only that, so the rest is noted here."""

    turns: Turns | None = None
    method: Method = field(default_factory=Method)
    seed: int = 0
    retrieve: Retrieve | None = None
    # Filled in with the response, which means nothing if there is an error.
    prompt: str | None = None
    shortened: bool = False
    has_second_stream: bool = False
    generation: Generation | None = None
    error: str | None = None

    @property
    def message(self) -> Message:
        return Message(self.args[0]) if self.turns is None else split_turns(self.turns)[0]

    @property
    def own_system(self) -> OwnSystem:
        """A task's description is its system turn, and must outlive a method's system prompt."""
        return "replaced" if self.turns is None else "appended"

    def prompt_for(self, message: Message, prompter: Prompter) -> Prompt:
        """In the request's style, and as yet without ids."""
        if self.turns is None:
            return Prompt(plain_text(message))
        prompt = prompter.build(message, "chat")
        return Prompt(prompt.text + split_turns(self.turns)[1], turns=prompt.turns)


class Harness(TemplateLM):  # type: ignore[misc]
    """Several threads may call at once. A server needs a tokenizer only to score."""

    def __init__(
        self, model: Model, tokenizer: Tokenizer | None, max_length: int, is_seq2seq: bool
    ) -> None:
        super().__init__()
        self.backend = "seq2seq" if is_seq2seq else "causal"
        self._model, self._max_length, self._prompter = model, max_length, Prompter(tokenizer)
        self._tokenizer: Any = tokenizer and tokenizer.transformers
        self._lock = threading.Lock()
        self._is_served = isinstance(model, OpenAIModel)
        self._score = model.score_by_echo if isinstance(model, OpenAIModel) else model.score
        # The most tokens before the last one to score. vLLM and servers must write one as well.
        self._window = max_length - {"torch": 0, "vllm": 1, "openai": 2}[model.facts["backend"]]

    @property
    def eot_token_id(self) -> int:
        return int(self._tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        start = self._tokenizer.bos_token_id
        return self.eot_token_id if start is None else int(start)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        """The names of special tokens count as such, since chat templates come as text."""
        with self._lock:
            if add_special_tokens is None:
                start = self._tokenizer.convert_ids_to_tokens(self.prefix_token_id)
                add_special_tokens = not string.startswith(start)
            options = {"split_special_tokens": False, "verbose": False}
            ids: list[int] = self._tokenizer.encode(
                string, add_special_tokens=add_special_tokens, **options
            )
        # A tokenizer saved from training may close the text, which would shift what is scored.
        is_closed = ids[1:] and ids[-1] == self._tokenizer.eos_token_id
        if (
            is_closed
            and self.backend == "causal"
            and not string.endswith(self._tokenizer.eos_token)
        ):
            ids.pop()
        return ids

    def loglikelihood(self, requests: Sequence[HarnessRequest]) -> list[tuple[float, bool]]:
        pairs = [(request, self._attempt(request, self._pair)) for request in requests]
        return self._loglikelihood_tokens([(one, pair or ([], [])) for one, pair in pairs])

    def loglikelihood_rolling(self, requests: Sequence[HarnessRequest]) -> list[float]:
        windows = [self._windows(request.args[0]) for request in requests]
        pairs = [(one, pair) for one, own in zip(requests, windows, strict=True) for pair in own]
        scores = iter(self._loglikelihood_tokens(pairs))
        return [sum(next(scores)[0] for _ in own) for own in windows]

    def generate_until(
        self, requests: Sequence[HarnessRequest], progress: Progress | None = None
    ) -> list[str]:
        built = [(request, self._attempt(request, self._begin)) for request in requests]
        sent = [(request, own) for request, own in built if own]
        if progress:
            progress(len(requests) - len(sent))
        results = generate_reviewed(self._model, [own for _, own in sent], progress)
        for (request, own), result in zip(sent, results, strict=True):
            request.generation = replace(result, text=self._text(result, own.request.decoding.stop))
            request.error = error_of(result, "--max-tokens")
        return [request.generation.text if request.generation else "" for request in requests]

    def _loglikelihood_tokens(
        self, pairs: Sequence[tuple[HarnessRequest, Pair]]
    ) -> list[tuple[float, bool]]:
        built = [one.error is None and self._fitted(one, *pair) for one, pair in pairs]
        scores = iter(self._score([request for request in built if request]))
        results = []
        for (request, _), was_sent in zip(pairs, built, strict=True):
            score = next(scores) if was_sent else None
            request.error = request.error or (score.error if score else None)
            if score and not score.error:
                results.append((sum(score.logprobs), all(rank == 1 for rank in score.ranks)))
            else:
                results.append((math.nan, False))
        return results

    def _attempt(self, request: HarnessRequest, build: Callable[[HarnessRequest], T]) -> T | None:
        """A user's method can raise anything."""
        try:
            return build(request)
        except Exception as error:
            request.error = describe(error)
            return None

    def _pair(self, request: HarnessRequest) -> Pair:
        context, continuation = request.args
        applied = apply_method(request.method, request.message, own_system=request.own_system)
        prompt = request.prompt = self._prompt(request, applied.message).text
        start = [self.prefix_token_id]
        if context:
            pair: Pair = self._encode_pair(prompt, continuation)
            return pair
        # A task with no prompt, such as BLiMP, still gets what a method adds.
        ids = self.tok_encode(continuation, add_special_tokens=False)
        return self.tok_encode(prompt) if prompt else start, ids[1:] if ids[:1] == start else ids

    def _windows(self, text: str) -> list[Pair]:
        ids, start = self.tok_encode(text), self.prefix_token_id
        return list(
            map(make_disjoint_window, get_rolling_token_windows(ids, start, self._window, 1))
        )

    def _fitted(
        self, request: HarnessRequest, context: list[int], scored: list[int]
    ) -> ScoreRequest | None:
        if not scored:
            request.error = _NO_TOKENS
        elif len(scored) > self._window:
            request.error = f"{len(scored):,} tokens to score do not fit {self._max_length:,}."
        if request.error:
            return None
        room = self._window + 1 - len(scored) if self.backend == "causal" else self._window
        # A context of nothing but spaces has given them all to its continuation.
        kept = self._shortened(request, context or [self.prefix_token_id], room)
        return None if request.error else ScoreRequest((*kept, *scored), len(kept), overhangs=True)

    def _begin(self, request: HarnessRequest) -> Exchange | None:
        decoding = decoding_of(request.args[1])

        def build(applied: AppliedMethod) -> GenerateRequest:
            prompt = self._prompt(request, applied.message, self._is_served)
            if not self._is_served:
                prompt = replace(prompt, ids=tuple(self.tok_encode(prompt.text)))
            with self._lock:
                second = self._prompter.second_prompt(applied)
            return GenerateRequest(prompt, decoding, request.seed, request.method, second)

        exchange = Exchange.begin(
            request.method, request.message, build, request.retrieve, request.own_system
        )
        first = exchange.request
        request.prompt, request.has_second_stream = first.prompt.text, bool(first.second_prompt)
        # Only the task's own prompt may be shortened, and never one with which a method asks again.
        if not self._is_served:
            room = self._max_length - decoding.max_new_tokens
            ids = tuple(self._shortened(request, list(first.prompt.ids), room))
            first = replace(first, prompt=replace(first.prompt, ids=ids))
        return None if request.error else replace(exchange, request=first)

    def _prompt(
        self, request: HarnessRequest, message: Message, for_server: bool = False
    ) -> Prompt:
        with self._lock:
            return request.prompt_for(message, Prompter(None) if for_server else self._prompter)

    def _shortened(self, request: HarnessRequest, ids: list[int], room: int) -> list[int]:
        """As in lm-eval, the start goes, so the question stays."""
        request.shortened |= len(ids) > room
        if request.shortened and request.prompt not in (None, request.args[0]):
            request.error = _LOSES_METHOD
        return ids[-room:]

    def _text(self, result: Generation, stops: Sequence[str]) -> str:
        """Decoded without its prompt, which some tokenizers do without the leading space."""
        if self._is_served or result.is_withheld or result.thinking is not None:
            return result.text
        with self._lock:
            names = self._tokenizer.convert_ids_to_tokens(list(result.token_ids))
            ends = {self._tokenizer.eos_token, *stops} & self._tokenizer.get_added_vocab().keys()
            end = next((at for at, name in enumerate(names) if name in ends), None)
            text = self._tokenizer.decode(result.token_ids[:end], skip_special_tokens=True)
        return str(postprocess_generated_text(text, list(stops), None))
