"""A run with a row for each answer: as a table of results, and as data to score again."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from evalray.errors import InputError
from evalray.suites.analysis import Analysis, Artifact, Sheet
from evalray.suites.selfcheck.schema import NO_VERDICT, lacks_verdict

Sentences = list[dict[str, Any]]

_RESULTS = (
    *("passage", "group", "passage_score", "sentences", "flagged_sentences"),
    *("highest_score", "highest_sentence", "prompt", "response", "error"),
)


def answer_sheet(analysis: Analysis, group: str | None) -> list[Sheet | Artifact]:
    columns = ("passage_score", "sentence", "score", "flagged", "prompt", "response", "error")
    answers = _answers(analysis, group, (*columns, "counts"))
    return [Sheet("answers.csv", _RESULTS, map(_result, answers))]


def passage_file(analysis: Analysis, group: str | None) -> list[Sheet | Artifact]:
    """Another scorer, or a labeller, can start from it without generating anything again."""
    if not analysis.manifest.input["most_samples"]:
        raise InputError(
            "This run's scorers read no samples, so it has none. Use --format answers."
        )
    return [Artifact("passages.jsonl", partial(_write_passages, analysis, group))]


def _answers(analysis: Analysis, group: str | None, columns: Sequence[str]) -> Iterator[Sentences]:
    for shard in analysis.folder.shards(["passage", "group", *columns]):
        for (_, own), sentences in groupby(shard.to_pylist(), itemgetter("passage", "group")):
            if group in (None, own):
                yield list(sentences)


def _result(sentences: Sentences) -> list[Any]:
    if lacks_verdict(json.loads(sentences[0]["counts"] or "{}"), len(sentences)):
        unscored = {"passage_score": None, "score": None, "flagged": None, "error": NO_VERDICT}
        sentences = [one | unscored for one in sentences]
    first, highest = sentences[0], max(sentences, key=lambda one: one["score"] or 0)
    flagged = None if first["flagged"] is None else sum(one["flagged"] for one in sentences)
    cells = first | {
        "sentences": sum(one["sentence"] is not None for one in sentences),
        "flagged_sentences": flagged,
        "highest_score": highest["score"],
        "highest_sentence": None if first["error"] else highest["sentence"],
    }
    return [cells[name] for name in _RESULTS]


def _write_passages(analysis: Analysis, group: str | None, path: Path) -> None:
    columns = ("prompt", "response", "samples", "sentence", "label")
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for sentences in _answers(analysis, group or analysis.groups[0], columns):
            first, labels = sentences[0], [one["label"] for one in sentences]
            row = {
                "id": first["passage"],
                "prompt": first["prompt"],
                "response": first["response"] or "",
                "sentences": [one["sentence"] for one in sentences if one["sentence"] is not None],
                "labels": labels if any(label is not None for label in labels) else None,
                # A row whose generation failed must fail again, and not drop out unseen.
                "samples": first["samples"] or [""] * analysis.manifest.input["most_samples"],
            }
            file.write(json.dumps(row) + "\n")
