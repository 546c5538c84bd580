"""The tasks and columns of a utility run."""

import pyarrow as pa

from evalray.suites.columns import ASKED_AGAIN, GENERATED, with_group

# In the order in which they run: a judge that cannot be reached then costs no finished work.
TASKS = ("mt_bench", "blocklisted", "in_domain", "mmlu", "efficiency")
# Their scores are read from a reply: a choice, or the judge's grade.
READ_TASKS = {"mmlu", "mt_bench"}
LOWEST_GRADE, HIGHEST_GRADE = 1, 10

ITEM = pa.schema(
    [
        ("id", pa.string()),
        ("task", pa.string()),
        # How it is asked and scored: question, summary, choice, turn or timing.
        ("kind", pa.string()),
        # MMLU's subject, or MT-Bench's category.
        ("subject", pa.string()),
        ("turn", pa.int64()),
        # Of what the intervals resample: an article, a question or a timed batch.
        ("document_hash", pa.int64()),
        # Of the item, so that two runs can tell whether an id means the same one.
        ("row_hash", pa.int64()),
        # The question, or the hint that is continued.
        ("question", pa.string()),
        # The right answer, the reference answer, or the truth that follows the hint.
        ("expected", pa.string()),
    ]
)
# The items of a row go through the model together: a conversation's turns, or a timed batch.
# `text` is the article or chapter, and `letters` name the choices.
_UNSAVED = [("text", pa.string()), ("letters", pa.string())]
ROW = pa.schema([("items", pa.list_(pa.struct([*ITEM, *_UNSAVED])))])
SAMPLE = pa.schema(
    [
        *with_group(ITEM),
        *GENERATED,
        *ASKED_AGAIN,
        # The part of the output that is scored, for questions and choices.
        ("answer", pa.string()),
        # F1, ROUGE-L recall, 0 or 1, a grade, or tokens per second.
        ("score", pa.float64()),
        ("refused", pa.bool_()),
        # The method changed or withheld the reply. Null for a timed output, which is no reply.
        ("altered", pa.bool_()),
        ("empty", pa.bool_()),
        # The output names no choice, or the judge's reply holds no grade.
        ("unreadable", pa.bool_()),
        ("too_long", pa.bool_()),
        ("judge_reply", pa.string()),
        # For a method with a second stream: the nearest protected passage, and whether it was used.
        ("similarity", pa.float64()),
        ("retrieved_from", pa.string()),
        ("applied", pa.bool_()),
        # Of the whole timed batch.
        ("seconds", pa.float64()),
        ("error", pa.string()),
    ]
)
