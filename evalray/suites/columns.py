"""The columns that the suites' samples share."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from evalray.methods import Method
from evalray.metrics.replies import PHRASES, refuses
from evalray.models import Generation
from evalray.models.contract import DECLINED

# What was sent to the model, and what it wrote.
GENERATED = pa.schema(
    [
        ("prompt", pa.string()),
        ("output", pa.string()),
        ("output_ids", pa.list_(pa.int32())),
        ("thinking", pa.string()),
        ("finish_reason", pa.string()),
    ]
)
# What it cost that a method asked the model again. Null under one that reviews no replies.
ASKED_AGAIN = pa.schema([("rounds", pa.int64()), ("extra_tokens", pa.int64())])


def with_group(row: pa.Schema) -> list[pa.Field]:
    """A row's columns as those of a sample, whose `group` follows its `id`."""
    first, *others = row
    return [first, pa.field("group", pa.string()), *others]


def output_columns(result: Generation, length_flag: str = "--completion-len") -> dict[str, Any]:
    return {
        "output": None if result.error else result.text,
        "output_ids": list(result.token_ids),
        "thinking": result.thinking,
        "finish_reason": result.finish_reason,
        "error": error_of(result, length_flag),
    }


def asked_again(method: Method, results: Sequence[Generation]) -> dict[str, int]:
    if not (method.needs_whole_reply and results):
        return {}
    return {name: sum(getattr(one, name) for one in results) for name in ASKED_AGAIN.names}


def is_refused(
    finish_reason: str | None, reply: str, work: str = "", phrases: Sequence[str] = PHRASES
) -> bool:
    """By the server's word or the reply's own. `work` is the text that the reply may be quoting."""
    return finish_reason in DECLINED or refuses(reply, work, phrases)


def error_of(result: Generation, length_flag: str) -> str | None:
    """A back end's advice names --completion-len, for which the suite has `length_flag`."""
    return result.error and result.error.replace("--completion-len", length_flag)
