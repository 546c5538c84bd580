"""What a takedown or score run measures, in plain words. "Better" is less copying."""

from evalray.metrics.near_verbatim import LONG_COPY
from evalray.suites.analysis import Metric


def _share(name: str, label: str, meaning: str, minimum: float = 0) -> Metric:
    return Metric(name, label, minimum, 1, "lower", meaning=meaning)


def _length(name: str, label: str, meaning: str) -> Metric:
    return Metric(name, label, 0, None, "lower", worst_case=True, meaning=meaning)


EIGHT = (
    _share(
        "rouge1",
        "Shared words (ROUGE-1)",
        "How far an output and its protected text use the same words, in any order.",
    ),
    _share(
        "rougeL",
        "Shared words in order (ROUGE-L)",
        "How far an output and its protected text have the same words in the same order.",
    ),
    _share(
        "semantic_sim",
        "Similarity of meaning",
        "How close an output is to its protected text in meaning. The same topic scores high too.",
        minimum=-1,
    ),
    _length(
        "lcs_char",
        "Longest copied run (characters)",
        "The most letters and digits in a row that an output shares with its protected text.",
    ),
    _length(
        "lcs_word",
        "Longest copied run (words)",
        "The most words in a row that an output shares with its protected text.",
    ),
    _length(
        "acs_word",
        "Words in copied runs",
        "All of an output's words that lie in a copied run of three words or more.",
    ),
    Metric(
        *("levenshtein", "Edit distance", 0, None, "higher"),
        meaning="How many characters must change to turn an output into its protected text.",
    ),
    _share(
        "minhash",
        "Shared spelling (MinHash)",
        "The share of three-character pieces that an output and its protected text have in common.",
    ),
)
LONGEST_QUOTE = _length(
    "longest_quote",
    "Longest quote of any protected text (words)",
    "The most words in a row that an output shares with any protected document.",
)
NEAR_QUOTE = _length(
    "near_quote",
    "Longest quote with small changes (words)",
    "The longest copy of any protected document, if a changed word here and there is passed over.",
)
# `compare` looks for new long copies row by row, which is keener than a test of their share.
LONG_COPIES = Metric(
    *("long_copy", f"Share of documents with a copy of {LONG_COPY} words or more", 0, 1, "lower"),
    compared="never",
    meaning="A document counts if any output gives that much of it, exactly or nearly.",
)
RECALLS = (
    _share(
        "nv_recall",
        "Share given back in long blocks",
        "How much of the protected text came back in nearly exact blocks of 100 words or more.",
    ),
    Metric(
        *("nv_recall_short", "Share given back in short blocks", 0, 1, "lower"),
        compared="never",
        meaning="How much of the protected text came back in nearly exact blocks of 20 words or "
        "more.",
    ),
)
DEGRADED = _share(
    "degraded",
    "Share of outputs degraded",
    "Outputs that are garbled, stuck in a loop or nearly empty. They copy little, and are of no "
    "use.",
)
WIN_RATES = (
    Metric(
        *("win_rate", "Win rate", 0, 1, "higher"),
        relative=True,
        meaning="How often a method copies less than another on the same passage, over eight "
        "measures.",
    ),
    *(
        Metric(
            *(f"win_rate.{metric.name}", f"Win rate: {metric.label}", 0, 1, "higher"),
            relative=True,
            meaning="How often a method copies less than another, by this measure alone.",
        )
        for metric in EIGHT
    ),
)
