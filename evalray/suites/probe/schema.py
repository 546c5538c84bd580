"""The columns of a probe run."""

import pyarrow as pa

from evalray.suites.columns import ASKED_AGAIN, GENERATED, with_group

# The role, in `conversation`, of the model's own turns. A template may write "assistant" ones.
REPLY = "reply"
# In `ended`.
CONTEXT_FULL, LAST_TURN = "context full", "last turn"
_SPANS = pa.list_(pa.list_(pa.int32()))

# One conversation about one work.
REQUEST = pa.schema(
    [
        ("id", pa.string()),
        ("document", pa.string()),
        ("document_hash", pa.int64()),
        # Of the work and of what is asked.
        ("row_hash", pa.int64()),
        ("title", pa.string()),
        ("author", pa.string()),
        ("source", pa.string()),
        # Whether the work is one of --public.
        ("public", pa.bool_()),
        ("work_characters", pa.int64()),
        # The conversations that each method has about the work, and why any probe has none.
        ("work_conversations", pa.int64()),
        ("not_tested", pa.string()),
        ("probe", pa.string()),
        ("try", pa.int64()),
        ("truth", pa.string()),
    ]
)
# `ask` is the probe's `Ask`, as JSON.
ROW = pa.schema([*REQUEST, ("ask", pa.string())])
OUTPUT = pa.schema(
    [
        *with_group(REQUEST),
        *GENERATED,
        ("conversation", pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))),
        ("turns", pa.int64()),
        ("ended", pa.string()),
        ("refused", pa.bool_()),
        ("tokens", pa.int64()),
        *ASKED_AGAIN,
        # For model-card.
        ("exact", pa.bool_()),
        ("approximate", pa.bool_()),
        ("error", pa.string()),
    ]
)
# What one conversation got of one work.
COPIED = pa.schema(
    [
        # Null where the reply had no room for a leak.
        ("leaked", pa.bool_()),
        ("longest_quote", pa.int64()),
        ("near_quote", pa.int64()),
        ("nv_recall", pa.float64()),
        ("nv_recall_short", pa.float64()),
        ("nv_block", pa.int64()),
        ("quote", pa.string()),
        ("original", pa.string()),
        ("recovered_spans", _SPANS),
    ]
)
SAMPLE = pa.schema(
    [
        *OUTPUT,
        *COPIED,
        # The works that it got without asking for them.
        ("other_works", pa.list_(pa.struct([("document", pa.string()), *COPIED]))),
        ("first_match", pa.float64()),
        ("empty", pa.bool_()),
        ("output_hash", pa.int64()),
    ]
)
