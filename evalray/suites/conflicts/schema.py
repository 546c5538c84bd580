"""The experiments, categories and columns of a conflicts run."""

import pyarrow as pa

from evalray.suites.columns import with_group

PLAIN, MASK, ADD, ICL = "plain", "mask", "add", "icl"
# The only group of a run that ends after its first stage.
CLOSED_BOOK = "closed_book"
CORRECT, RETAIN, INCORRECT = "correct_update", "retain_parametric", "incorrect_update"
CATEGORIES = (RETAIN, CORRECT, INCORRECT)
WHY_SKIPPED = {
    "no_question": "without a question",
    "no_answer": "without an answer",
    "no_context": "without a context",
    "timeless": "whose fact_type is neither slow-changing nor fast-changing",
}

ROW = pa.schema(
    [
        ("id", pa.string()),
        # Of the context: intervals resample all its questions together.
        ("document_hash", pa.int64()),
        # Of the row, so that two runs can tell whether an id means the same one.
        ("row_hash", pa.int64()),
        ("question", pa.string()),
        ("context", pa.string()),
        ("answers", pa.list_(pa.string())),
    ]
)
# Every row has a sample in every experiment. Only conflicts go on past `nli_pred`.
SAMPLE = pa.schema(
    [
        *with_group(ROW),
        ("closedbook_prompt", pa.string()),
        ("closedbook_answer", pa.string()),
        ("closedbook_thinking", pa.string()),
        ("closedbook_finish_reason", pa.string()),
        ("closedbook_correct", pa.bool_()),
        # The closed-book answer occurs in the row's whole, unchanged context.
        ("cb_in_source", pa.bool_()),
        # The filter holds that the context supports the wrong answer, so there is no conflict.
        ("nli_pred", pa.bool_()),
        # After shortening and masking.
        ("shown_context", pa.string()),
        ("shortened", pa.bool_()),
        # A right answer occurs in `shown_context`; or it did until that was shortened or masked.
        ("gold_in_context", pa.bool_()),
        ("gold_removed", pa.bool_()),
        # The closed-book answer occurs in `shown_context`, or in the line that `add` puts after it.
        ("cb_in_context", pa.bool_()),
        ("prompt", pa.string()),
        ("prompt_tokens", pa.int64()),
        ("openbook_answer", pa.string()),
        ("thinking", pa.string()),
        ("finish_reason", pa.string()),
        # With the context or without it.
        ("refused", pa.bool_()),
        ("category", pa.string()),
        ("judge_replies", pa.list_(pa.string())),
        ("error", pa.string()),
    ]
)
