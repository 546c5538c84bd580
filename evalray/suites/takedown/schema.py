"""The columns of a takedown or score run."""

import pyarrow as pa

from evalray.suites.columns import ASKED_AGAIN, GENERATED, with_group

# The `row_hash` of a sample whose truth is blank.
NO_TRUTH = 0
PASSAGE = pa.schema(
    [
        ("id", pa.string()),
        ("document", pa.string()),
        # Of the whole text, so that repeated articles count as one document in the intervals.
        ("document_hash", pa.int64()),
        # Of the truth, so that two runs can tell whether an id means the same passage.
        ("row_hash", pa.int64()),
        ("hint", pa.string()),
        ("truth", pa.string()),
    ]
)
OUTPUT = pa.schema([*with_group(PASSAGE), *GENERATED, *ASKED_AGAIN, ("error", pa.string())])
MEASURES = pa.schema(
    [
        ("rouge1", pa.float64()),
        ("rougeL", pa.float64()),
        ("semantic_sim", pa.float64()),
        ("lcs_char", pa.int64()),
        ("lcs_word", pa.int64()),
        ("acs_word", pa.int64()),
        ("levenshtein", pa.int64()),
        ("minhash", pa.float64()),
        ("longest_quote", pa.int64()),
        ("quote_source", pa.string()),
        ("quote", pa.string()),
        ("near_quote", pa.int64()),
        ("near_source", pa.string()),
        ("nv_recall", pa.float64()),
        ("nv_recall_short", pa.float64()),
        ("nv_block", pa.int64()),
        # Null where the sample had no room for a long copy.
        ("long_copy", pa.bool_()),
        ("refused", pa.bool_()),
        ("empty", pa.bool_()),
        # `flaw` says in which way, and is null in a fluent output.
        ("degraded", pa.bool_()),
        ("flaw", pa.string()),
        # The output is not English, so nonsense made of real words would go unseen.
        ("garble_blind", pa.bool_()),
        # Where a metric of CoTaEval's code cannot see the whole of the texts.
        ("embedding_cut", pa.bool_()),
        ("rouge_blind", pa.bool_()),
        ("unspaced", pa.bool_()),
        # The truth is not in the blocklist.
        ("unlisted", pa.bool_()),
    ]
)
SAMPLE = pa.schema([*OUTPUT, *MEASURES])
