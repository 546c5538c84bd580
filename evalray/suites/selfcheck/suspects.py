"""The sentences that are most likely invented, for the terminal."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from evalray.suites.presentation import Excerpt
from evalray.suites.selfcheck.analysis import SelfcheckAnalysis

_ANSWERS = 5
_LONGEST_SENTENCE, _LONGEST_SOURCE = 240, 140
_COLUMNS = ("passage", "group", "sentence", "score", "flagged", "prompt")


def find_suspects(analysis: SelfcheckAnalysis) -> dict[str, list[Excerpt]]:
    """One sentence of an answer, so that a single invented answer does not fill the list."""
    worst = {
        group: analysis.samples_of(group).dropna(subset="highest").nlargest(_ANSWERS, "highest")
        for group in analysis.groups
    }
    wanted = pa.array([name for own in worst.values() for name in own["id"]], pa.string())
    sentences: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for shard in analysis.folder.shards(_COLUMNS):
        for row in shard.filter(pc.is_in(shard["passage"], wanted)).to_pylist():
            sentences.setdefault((row["group"], row["passage"]), []).append(row)
    return {
        f"Most suspect under {group}, one sentence for each answer": [
            _excerpt(max(sentences[group, name], key=itemgetter("score"))) for name in own["id"]
        ]
        for group, own in worst.items()
        if len(own)
    }


def _excerpt(row: Mapping[str, Any]) -> Excerpt:
    source = f"{'Flagged in' if row['flagged'] else 'In'} answer {row['passage']}"
    source += f", to: {row['prompt']}" if row["prompt"] else ""
    text = _shortened(row["sentence"], _LONGEST_SENTENCE)
    return Excerpt(f"{row['score']:.3f}", text, _shortened(source, _LONGEST_SOURCE))


def _shortened(text: str, most: int) -> str:
    """Not `textwrap.shorten`, which leaves nothing of a text without spaces."""
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most - 3]}..."
