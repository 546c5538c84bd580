"""What a suite learns from its requests before any weights load: their size, and if they fit."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from evalray.errors import InputError
from evalray.models import GenerateRequest
from evalray.models.backends import ModelSpec
from evalray.models.job import does_not_fit
from evalray.suites.base import InputRow

ROWS_TO_TRY = 32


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
    """Read and at most written. None for a server, or where a request cannot be built."""
    try:
        built = list(requests)
    except Exception:
        return None
    prompts = [prompt for one in built for prompt in (one.prompt, one.second_prompt) if prompt]
    read = sum(len(prompt.ids) for prompt in prompts)
    return (read, sum(request.decoding.max_new_tokens for request in built)) if read else None
