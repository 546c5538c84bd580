"""What the notebooks share: their data files, and estimates as tables and marks."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes

from evalray import Run
from evalray.data import Source, read_documents
from evalray.report.difference import Change

warnings.filterwarnings("ignore", "IProgress not found")
pd.set_option("display.max_colwidth", 300, "display.precision", 3)
plt.style.use(
    {
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlesize": "medium",
        "figure.constrained_layout.use": True,
    }
)


def openings(words: int) -> pd.DataFrame:
    """The first words of each bundled article."""
    articles = read_documents(Source("example:news"))
    return pd.DataFrame(
        {"id": article.id, "text": " ".join(article.text.split()[:words])} for article in articles
    )


def save(rows: pd.DataFrame, name: str) -> Path:
    path = Path("runs", "data", f"{name}.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    rows.to_json(path, orient="records", lines=True)
    return path


def estimates(run: Run, metric: str) -> pd.DataFrame:
    """A row for each group, with the ends of the 95% interval. NaN where the run has none."""
    table = pd.DataFrame(run.summary["metrics"])
    own = table[table["name"] == metric].set_index("group")
    return own[["value", "low", "high"]].astype(float)


def changes_table(changes: Mapping[Any, Change]) -> pd.DataFrame:
    rows = [
        {
            "before": change.mean_a,
            "after": change.mean_b,
            "change": change.difference,
            "low": change.low,
            "high": change.high,
            "corrected p": change.corrected_p,
            "verdict": change.verdict or "not shown",
        }
        for change in changes.values()
    ]
    return pd.DataFrame(rows, index=pd.Index(list(changes)))


def draw_intervals(axes: Axes, table: pd.DataFrame) -> None:
    """A dot and a line for each row of `value`, `low` and `high`, from the top down."""
    places = range(len(table))
    axes.hlines(places, table["low"], table["high"], color="black", clip_on=False)
    axes.plot(table["value"], places, "o", color="black", clip_on=False)
    axes.set_yticks(places, table.index)
    axes.set_ylim(len(table) - 0.5, -0.5)
