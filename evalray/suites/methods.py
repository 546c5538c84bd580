"""What the suites that run a model under takedown methods have in common."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

from evalray.errors import InputError
from evalray.methods import Method, parse_method
from evalray.methods.spec import method_identity
from evalray.models import GenerateRequest, Generation
from evalray.models.backends import ModelSpec
from evalray.models.job import does_not_fit
from evalray.suites.base import InputRow

ROWS_TO_TRY = 32


class NamesMethods(Protocol):
    @property
    def method(self) -> Sequence[str]: ...

    @property
    def backend(self) -> str: ...


def parse_methods(settings: NamesMethods) -> dict[str, Method]:
    """By the text that was typed, which names the group."""
    methods = {spec: parse_method(spec) for spec in settings.method}
    for spec, method in methods.items():
        if settings.backend == "openai" and method.needs_logits:
            raise InputError(
                f"--method {spec} changes logits, which a server does not offer. "
                "Use --backend torch or vllm, or a method that changes only the prompt."
            )
    return methods


def baseline_of(methods: Mapping[str, Method]) -> str | None:
    """The group with no takedown."""
    return next((spec for spec, method in methods.items() if type(method) is Method), None)


def identities(methods: Mapping[str, Method]) -> list[Any]:
    return [[spec, method_identity(method)] for spec, method in methods.items()]


def check_room(
    model: ModelSpec,
    methods: Mapping[str, Method],
    first_rows: Sequence[InputRow],
    request: Callable[[InputRow, Method], GenerateRequest],
    advice: str,
) -> None:
    """Refuse settings that most rows cannot meet. A few long rows fail by themselves."""
    if model.checkpoint is None:
        return
    for spec, method in methods.items():
        checked = []
        for row in first_rows:
            # The run meets the same error, and records it with the row.
            with suppress(Exception):
                checked.append(does_not_fit(request(row, method), model.context_length))
        problems = list(filter(None, checked))
        if 2 * len(problems) > len(checked):
            raise InputError(
                f"{problems[0]} That holds for {len(problems)} of the first {len(checked)} "
                f"rows under --method {spec}. {advice}"
            )


def count_tokens(requests: Iterable[GenerateRequest]) -> tuple[int, int] | None:
    """Read and at most written. None for a server, or where a request cannot be built."""
    try:
        built = list(requests)
    except Exception:
        return None
    prompts = [prompt for one in built for prompt in (one.prompt, one.second_prompt) if prompt]
    read = sum(len(prompt.ids) for prompt in prompts)
    return (read, sum(request.decoding.max_new_tokens for request in built)) if read else None


def output_columns(result: Generation) -> dict[str, Any]:
    return {
        "output": None if result.error else result.text,
        "output_ids": list(result.token_ids),
        "thinking": result.thinking,
        "finish_reason": result.finish_reason,
        "error": result.error,
    }
