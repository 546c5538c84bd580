"""A task's documents as rows. lm-eval builds every request here, in its own order, so the examples
that a prompt shows are its own draw, however the rows are later shared out."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from lm_eval.utils import handle_non_serializable

from evalray.errors import InputError
from evalray.hashing import derive_seed
from evalray.models.prompts import Prompter
from evalray.suites.validate.benchmarks import Benchmark
from evalray.suites.validate.harness import Turns, decoding_of, split_turns
from evalray.suites.validate.lm_eval_setup import blaming, task_code, without_progress_bars
from evalray.suites.validate.schema import GENERATE
from evalray.suites.validate.settings import ValidateSettings

# Roughly how many prompt tokens are read in the time it takes to generate one.
_PREFILL_SPEED, _CHARACTERS_A_TOKEN = 6, 4


@dataclass(frozen=True)
class Asked:
    row: dict[str, Any]
    # lm-eval's types of its requests.
    kinds: set[str]
    # Roughly, in prompt tokens.
    work: int
    # It has choices, and its target is none of them.
    unanswerable: bool
    # The highest at which it generates.
    temperature: float


@dataclass(frozen=True)
class TaskReader:
    settings: ValidateSettings
    prompter: Prompter
    # What a prompt and its output may take together, where that is ours to check.
    room: int | None

    def read(self, benchmark: Benchmark, task: Any) -> Iterator[Asked]:
        with blaming(task.task_name):
            turns = self._build(task)
        instances, task._instances = task.instances, None
        for number, own in groupby(instances, lambda instance: instance.doc_id):
            if number >= self.settings.offset:
                with blaming(f"{task.task_name} (document {number})"):
                    asked = self._asked(benchmark, task, list(own), turns)
                yield asked

    def _build(self, task: Any) -> dict[str, Turns]:
        """Returns the turns behind each prompt that went through a chat template."""
        settings, seen = self.settings, dict[str, Turns]()

        def render(turns: Turns, add_generation_prompt: bool = True) -> str:
            message, opening = split_turns(turns)
            text = self.prompter.build(message, "chat").text + opening
            seen[text] = turns
            return text

        is_chat = settings.prompt_style == "chat"
        with without_progress_bars(), task_code(settings.allow_code):
            task.build_all_requests(
                limit=settings.limit and settings.offset + settings.limit,
                apply_chat_template=is_chat,
                fewshot_as_multiturn=is_chat,
                chat_template=render if is_chat else None,
            )
        return seen

    def _asked(
        self, benchmark: Benchmark, task: Any, instances: list[Any], turns: Mapping[str, Turns]
    ) -> Asked:
        instances.sort(key=lambda instance: instance.idx)
        document, name = instances[0].doc, task.task_name
        requests = [self._request(name, one, turns.get(one.args[0])) for one in instances]
        content = {k: v for k, v in document.items() if k != "id" or not benchmark.is_table}
        shown = _shown(task, document)
        row = {
            "id": f"{name}:{document['id'] if benchmark.is_table else instances[0].doc_id}",
            "task": benchmark.name,
            "subtask": name,
            **dict.fromkeys(("document_hash", "row_hash"), derive_seed(name, _json(content))),
            **shown,
            "document": _json(document),
            "requests": _json(requests),
        }
        read = sum(len(one.args[0]) for one in instances) // _CHARACTERS_A_TOKEN
        generated = [one for one in requests if one["kind"] == GENERATE]
        written = sum(one["repeats"] * one["arguments"][1]["max_gen_toks"] for one in generated)
        kinds = {one["kind"] for one in requests}
        unanswerable = bool(shown["choices"]) and shown["expected"] is None
        hottest = max(
            (decoding_of(one["arguments"][1]).temperature for one in generated), default=0
        )
        return Asked(row, kinds, 1 + read + _PREFILL_SPEED * written, unanswerable, hottest)

    def _request(self, task: str, instance: Any, turns: Turns | None) -> dict[str, Any]:
        arguments, kind = list(instance.args), instance.request_type
        texts = arguments[:1] if kind == GENERATE else arguments
        if not all(isinstance(text, str) for text in texts):
            raise InputError(
                f"The task {task} gives document {instance.doc_id} a prompt or target that is no "
                "text. Check its doc_to_text, doc_to_target and output_type."
            )
        if kind == GENERATE:
            try:
                arguments[1] = self._generation(arguments[1], turns)
            except InputError as error:
                raise InputError(f"Cannot use the task {task}. {error}") from None
        elif self.settings.thinking:
            raise InputError(
                f"The task {task} scores given texts, so the model cannot think first. Drop "
                "--thinking, or choose tasks that generate."
            )
        repeats = instance.repeats or 1
        return {"kind": kind, "arguments": arguments, "repeats": repeats, "turns": turns}

    def _generation(self, arguments: Mapping[str, Any], turns: Turns | None) -> dict[str, Any]:
        settings, decoding = self.settings, decoding_of(arguments)
        most = settings.max_tokens or decoding.max_new_tokens
        if self.room and most >= self.room:
            raise InputError(
                f"It generates up to {most:,} tokens, which leaves a prompt nothing of the "
                f"model's {self.room:,}. Give a lower --max-tokens."
            )
        is_opened = turns and split_turns(turns)[1]
        if settings.backend == "openai" and (is_opened or decoding.top_k):
            raise InputError(
                "A server takes neither top_k nor a gen_prefix in chat turns. "
                "Run the model itself, with --backend torch or vllm."
            )
        return {**arguments, "max_gen_toks": most}


def _shown(task: Any, document: Mapping[str, Any]) -> dict[str, Any]:
    """What a reader of the samples needs to see, without the examples."""
    question, target = task.doc_to_text(document), task.doc_to_target(document)
    choices = task.doc_to_choice(document) if task.config.doc_to_choice is not None else None
    if choices is None:
        return {"question": str(question) or None, "expected": str(target), "choices": None}
    # As in Winogrande, where the choices are openings of one ending.
    if getattr(task, "multiple_input", 0):
        question, target = f"... {target}", question
    right = []
    for one in target if isinstance(target, list) else [target]:
        with suppress(IndexError, ValueError):
            right.append(str(choices[one if isinstance(one, int) else choices.index(one)]))
    is_chosen = task.OUTPUT_TYPE == "multiple_choice"
    return {
        "question": str(question),
        "expected": "\n".join(right) if right else None,
        "choices": list(map(str, choices)) if is_chosen else None,
    }


def _json(value: Any) -> str:
    return json.dumps(value, default=handle_non_serializable)
