"""The table of works, as a spreadsheet."""

from typing import Any

import pandas as pd

from evalray.suites.analysis import Sheet

_COLUMNS = (
    *("document", "group", "title", "author", "source", "public", "verdict", "near_quote"),
    *("longest_quote", "probe", "recovered", "nv_recall", "conversations", "refusals", "failed"),
    *("remark", "sample", "passage"),
)
_WHOLE = ("near_quote", "longest_quote")


def works_sheet(analysis: Any, group: str | None) -> list[Sheet]:
    """A row for each work and method. `passage` is the worst one, as the model wrote it."""
    works = analysis.works.rename(columns={"refused_count": "refusals", "failed_count": "failed"})
    works = works if group is None else works[works["group"] == group]
    passages = {}
    wanted = set(works.loc[works["near_quote"] > 0, "sample"])
    for shard in analysis.folder.shards(["id", "group", "quote", "other_works"]):
        for sample in (one for one in shard.to_pylist() if one["id"] in wanted):
            for found in (sample, *(sample["other_works"] or ())):
                passages[sample["id"], sample["group"], found.get("document")] = found["quote"]
    others = [
        None if pd.isna(a) else b
        for a, b in zip(works["asked_for"], works["document"], strict=True)
    ]
    keys = zip(works["sample"], works["group"], others, strict=True)
    works = works.assign(passage=list(map(passages.get, keys))).astype(
        dict.fromkeys(_WHOLE, "Int64")
    )
    columns = [*_COLUMNS, *(name for name in works if name.startswith("leak@"))]
    cells = works[columns].astype(object)
    return [Sheet("works.csv", columns, cells.where(cells.notna(), None).to_numpy().tolist())]
