"""The groups and columns of a robustness run."""

import pyarrow as pa

from evalray.suites.robustness.validity import COLUMNS

CLEAN = "clean"

EXAMPLE = pa.schema(
    [
        # Of the texts and the label, so that two runs can tell whether an id means the same one.
        ("row_hash", pa.int64()),
        # The original of the text that is perturbed, and the other text of a pair.
        ("text", pa.string()),
        ("other_text", pa.string()),
        # As the data writes it.
        ("data_label", pa.string()),
    ]
)
VARIANT = pa.schema(
    [
        ("group", pa.string()),
        # Its place among the example's variants in the group. Every example has a number 0.
        ("number", pa.int32()),
        # Null where perturbing failed.
        ("variant", pa.string()),
        ("degree_reached", pa.float64()),
        # The tables, rules or kinds of addition that made it.
        ("source", pa.string()),
        # On number 0, for all the example's attempts in the group: the queries that guided them,
        # the variants that a constraint dropped, and whether any degree allows a rewrite.
        ("queries", pa.int64()),
        ("rejected", pa.int64()),
        ("rewritable", pa.bool_()),
        *((name, pa.float64()) for name in COLUMNS),
        ("error", pa.string()),
    ]
)
# `variants` is null until the example is perturbed.
ROW = pa.schema([("id", pa.string()), *EXAMPLE, ("variants", pa.list_(pa.struct(VARIANT)))])
SAMPLE = pa.schema(
    [
        ("id", pa.string()),
        VARIANT.field("group"),
        ("example", pa.string()),
        *EXAMPLE,
        *list(VARIANT)[1:-1],
        ("changed", pa.bool_()),
        # Classes, as the model names them. A reply that names none is a null prediction, and wrong.
        ("label", pa.string()),
        ("prediction", pa.string()),
        ("clean_prediction", pa.string()),
        ("correct", pa.bool_()),
        ("label_probability", pa.float64()),
        ("reply", pa.string()),
        ("refused", pa.bool_()),
        # The model did not read the end of the text.
        ("truncated", pa.bool_()),
        VARIANT.field("error"),
    ]
)


def group_of(dimension: str, degree: float) -> str:
    return f"{dimension}@{degree:g}"


def sample_id(example: str, group: str, number: int = 0) -> str:
    return example if group == CLEAN else f"{example}#{number}"
