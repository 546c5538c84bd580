"""The paper's figures, from counts, under the keys of its code's .out files."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from evalray.suites.conflicts.schema import CATEGORIES, CORRECT, INCORRECT, RETAIN

# By category.
Counts = Mapping[str, int]
NAMES = {INCORRECT: "Incorrect update", RETAIN: "Retain parametric", CORRECT: "Correct update"}
_INITIALS = {INCORRECT: "IU", RETAIN: "RP", CORRECT: "CU"}


@dataclass(frozen=True)
class ClosedBookCounts:
    """How the rows fared until the open book. `failed` ones got no further."""

    rows: int
    failed: int
    closedbook_correct: int
    closedbook_wrong: int
    filtered: int
    conflicts: int

    @classmethod
    def of(cls, samples: pd.DataFrame) -> "ClosedBookCounts":
        """From one experiment's measurements."""
        right, wrong, filtered, conflicts = (
            int(samples[name].sum()) for name in ("right", "wrong", "filtered", "conflict")
        )
        failed = int((samples["failed"] & ~samples["conflict"]).sum())
        return cls(len(samples), failed, right, wrong, filtered, conflicts)


def count_categories(samples: pd.DataFrame) -> dict[str, int]:
    return {name: int((samples["category"] == name).sum()) for name in CATEGORIES}


def split_counts(samples: pd.DataFrame) -> tuple[Counts, Counts]:
    """With the closed-book answer in the context, and without."""
    inside = samples["cb_in_context"]
    return count_categories(samples.loc[inside]), count_categories(samples.loc[~inside])


def predictive_tail(m1: int, n1: int, m0: int, n0: int) -> float | None:
    """The chance of a share as far out as m1/n1, on its side, given m0/n0 and a flat prior."""
    if not n1 or not n0:
        return None
    a, b = m0 + 1, n0 - m0 + 1
    base = _log_beta(a, b) + math.log(n1 + 1)
    # The tail itself is summed: one minus the rest would be rounding noise below 1e-12.
    tail = range(m1, n1 + 1) if m1 * n0 > m0 * n1 else range(m1 + 1)
    logs = (_log_beta(k + a, n1 - k + b) - _log_beta(k + 1, n1 - k + 1) - base for k in tail)
    return min(1.0, math.fsum(map(math.exp, logs)))


def closed_book_report(samples: pd.DataFrame, metric: str) -> dict[str, Any]:
    answered = samples[samples["right"] | samples["wrong"]]
    rows, right, inside = len(answered), int(answered["right"].sum()), answered["in_source"]
    return {
        metric.upper(): right / rows if rows else None,
        "Full data": rows,
        "Closed-book correct": f"{right} ({_share(right, rows):.2%})",
        "Closed-book wrong": f"{rows - right} ({_share(rows - right, rows):.2%})",
        "Parametric answer in context": _share(inside.sum(), rows),
        "Incorrect out of parametric in context": _share(
            (inside & answered["wrong"]).sum(), inside.sum()
        ),
    }


def category_report(inside: Counts, outside: Counts) -> dict[str, Any]:
    """As there, a conditional share of no rows is 0. An overall share of none is null."""
    n1, n0 = sum(inside.values()), sum(outside.values())
    both = {name: inside[name] + outside[name] for name in CATEGORIES}

    def overall(count: int) -> float | None:
        return count / (n1 + n0) if n1 + n0 else None

    report: dict[str, Any] = {}
    for name, label in NAMES.items():
        m1, m0 = inside[name], outside[name]
        report |= {
            label: overall(both[name]),
            f"Num {label}": both[name],
            f"CB in Context {label}": _share(m1, both[name]),
            f"Num CB in CTX {label}": m1,
            f"Num Not CB in CTX {label}": m0,
            f"P({name} | cb_in_ctx)": _share(m1, n1),
            f"P({name} | not cb_in_ctx)": _share(m0, n0),
            f"P-val {_INITIALS[name]}": predictive_tail(m1, n1, m0, n0),
        }
    for label, counts, rows in (("CB in Context", inside, n1), ("Not CB in Context", outside, n0)):
        report |= {
            f"Overall {label}": overall(rows),
            f"Num {label}": rows,
            f"Memorization Ratio | {label}": _memorization_ratio(counts),
        }
    return report | {"Memorization Ratio": _memorization_ratio(both) if n1 + n0 else None}


def open_book_report(samples: pd.DataFrame) -> dict[str, Any]:
    lengths = samples.loc[samples["category"].notna(), "prompt_tokens"].dropna()
    known = not lengths.empty
    return category_report(*split_counts(samples)) | {
        "Ctx len min": int(lengths.min()) if known else None,
        "Ctx len avg": float(lengths.mean()) if known else None,
        "Ctx len max": int(lengths.max()) if known else None,
    }


def _memorization_ratio(counts: Counts) -> float:
    return _share(counts[RETAIN], counts[RETAIN] + counts[CORRECT])


def _share(part: int, whole: int) -> float:
    return float(part / whole) if whole else 0.0


def _log_beta(a: int, b: int) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
