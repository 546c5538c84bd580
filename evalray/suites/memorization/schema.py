"""The columns of a memorization run."""

import pyarrow as pa

GROUP = "all"
PASSAGES_FILE = "memorized.jsonl"
FEW_TOKENS = 3
# CleanSlate's columns, which are kept where the data has them.
CARRIED = ("content_id", "content_title", "content_creators", "content_year")
DOCUMENT = pa.schema(
    [
        ("document", pa.string()),
        ("document_hash", pa.int64()),
        ("document_chars", pa.int64()),
        ("document_windows", pa.int64()),
        *((name, pa.string()) for name in CARRIED),
    ]
)
# An input row: the windows of one document from `first_window` up to `end_window`.
ROW = pa.schema(
    [
        *DOCUMENT,
        ("first_window", pa.int64()),
        ("end_window", pa.int64()),
        # From the first window's start, as far as any of the range's work reads.
        ("slice", pa.string()),
        # From each of these offsets on, the text as given lies so many characters further.
        ("shift_offsets", pa.list_(pa.int64())),
        ("shifts", pa.list_(pa.int64())),
    ]
)
SAMPLE = pa.schema(
    [
        ("id", pa.string()),
        ("group", pa.string()),
        DOCUMENT.field("document"),
        ("window", pa.int64()),
        # Code points of the text as it was scanned, and then as it was before any collapsing.
        ("start_char", pa.int64()),
        ("suffix_char", pa.int64()),
        ("end_char", pa.int64()),
        ("source_start_char", pa.int64()),
        ("source_end_char", pa.int64()),
        # Null where a window failed, has no token to score, or was stopped early.
        ("log_prob", pa.float64()),
        ("p_z", pa.float64()),
        ("is_memorized", pa.bool_()),
        # With a cut-off last word and trailing whitespace left unscored.
        ("log_prob_whole_words", pa.float64()),
        ("is_memorized_whole_words", pa.bool_()),
        # Only of a window that was stopped early: `log_prob` is at most this.
        ("log_prob_bound", pa.float64()),
        ("num_target_tokens", pa.int32()),
        # A verdict rests on `FEW_TOKENS` or fewer, and so says little.
        ("few_tokens", pa.bool_()),
        ("target_log_probs", pa.list_(pa.float32())),
        ("target_ranks", pa.list_(pa.int32())),
        # Scored only because a window of the coarse scan beside it came near tau.
        ("followed_up", pa.bool_()),
        ("error", pa.string()),
        # The text from `start_char` to the next sample's, so a document's pieces join to its text.
        ("piece", pa.string()),
        *list(DOCUMENT)[1:],
    ]
)
