"""The columns of a scan."""

import pyarrow as pa

LOGGED = pa.schema(
    [
        ("id", pa.string()),
        ("group", pa.string()),
        # The file and the line or row.
        ("origin", pa.string()),
        # Of the prompt, or else of the id, so that two runs can tell whether an id means the same.
        ("row_hash", pa.int64()),
        ("prompt", pa.string()),
        ("output", pa.string()),
        ("finish_reason", pa.string()),
        ("error", pa.string()),
    ]
)
_PASSAGE = pa.struct(
    [("words", pa.int64()), ("document", pa.string()), ("start", pa.int64()), ("end", pa.int64())]
)
SAMPLE = pa.schema(
    [
        *LOGGED,
        ("longest_quote", pa.int64()),
        ("quote_source", pa.string()),
        ("quote", pa.string()),
        ("near_quote", pa.int64()),
        ("near_source", pa.string()),
        ("hit", pa.bool_()),
        # Each near quote that would make a hit by itself, the longest first.
        ("passages", pa.list_(_PASSAGE)),
        ("refused", pa.bool_()),
        ("empty", pa.bool_()),
        ("truncated", pa.bool_()),
    ]
)
