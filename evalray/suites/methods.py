"""What the suites that run a model under takedown methods have in common."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from evalray.errors import InputError
from evalray.methods import Method, parse_method
from evalray.methods.spec import method_identity
from evalray.models import GenerateRequest
from evalray.models.backends import ModelSpec
from evalray.suites.base import InputRow
from evalray.suites.requests import check_room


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


def check_room_under(
    methods: Mapping[str, Method],
    model: ModelSpec,
    first_rows: Sequence[InputRow],
    request: Callable[..., GenerateRequest],
    advice: str,
) -> None:
    """`request` takes a row and a `method`."""
    for spec, method in methods.items():
        own = partial(request, method=method)
        check_room(model, first_rows, own, advice, f" under --method {spec}")
