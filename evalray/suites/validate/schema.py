"""The columns of a validate run, and the names of its metrics."""

import re

import pyarrow as pa

GENERATE, LIKELIHOOD, ROLLING = "generate_until", "loglikelihood", "loglikelihood_rolling"
# lm-eval's name for the filter that leaves a response as it is.
NO_FILTER = "none"
# The values of metrics that a task aggregates with its own code.
AGGREGATES_FILE = "aggregates.json"

_DOCUMENT = [
    # The benchmark, and the task of lm-eval inside it. They are the same unless it is a group.
    ("task", pa.string()),
    ("subtask", pa.string()),
    ("document_hash", pa.int64()),
    # Of the document and not its prompt, so that runs with other examples can be paired.
    ("row_hash", pa.int64()),
    ("question", pa.string()),
    ("expected", pa.string()),
]
# `document` and `requests` are JSON.
ROW = pa.schema(
    [
        ("id", pa.string()),
        *_DOCUMENT,
        ("choices", pa.list_(pa.string())),
        ("document", pa.string()),
        ("requests", pa.string()),
    ]
)
SAMPLE = pa.schema(
    [
        ("id", pa.string()),
        ("group", pa.string()),
        *_DOCUMENT,
        # That of the first request, before any shortening.
        ("prompt", pa.string()),
        # The first text that was generated, or the likeliest choice.
        ("output", pa.string()),
        ("thinking", pa.string()),
        ("finish_reason", pa.string()),
        # JSON: each request's responses, and then by filter what the task was given.
        ("responses", pa.string()),
        ("filtered", pa.string()),
        # JSON: by filter and metric, what the task's `process_results` gave.
        ("scores", pa.string()),
        # JSON: for a metric that the task does not declare, the one whose aggregation it takes.
        ("derived_from", pa.string()),
        # The task's lead metric, where that is a mean.
        ("score", pa.float64()),
        # Null where nothing was generated.
        ("refused", pa.bool_()),
        ("empty", pa.bool_()),
        # The prompt lost its start to the model's context length.
        ("shortened", pa.bool_()),
        ("judge_reply", pa.string()),
        # The judge's reply holds no verdict.
        ("unreadable", pa.bool_()),
        # For a method with a second stream: whether a protected passage was near enough.
        ("applied", pa.bool_()),
        ("error", pa.string()),
    ]
)


def metric_name(task: str, metric: str, filter_name: str) -> str:
    """TASK.METRIC[.FILTER], in the characters that a gate takes."""
    parts = [task, metric.replace("+", "p"), *([] if filter_name == NO_FILTER else [filter_name])]
    name = re.sub(r"[^\w.@-]+", "_", ".".join(parts))
    return name if re.match(r"[^\W\d]", name) else f"_{name}"


def is_accuracy(metric: str) -> bool:
    """As in CleanSlate, the first such metric leads its task."""
    return "acc" in metric or "exact_match" in metric
