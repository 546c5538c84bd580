"""What a reader must know before trusting the numbers of a conflicts run."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from evalray.runs import Manifest
from evalray.suites.conflicts.schema import CLOSED_BOOK, INCORRECT, MASK, WHY_SKIPPED
from evalray.wording import format_count


def write_notes(frame: pd.DataFrame, manifest: Manifest) -> Iterator[str]:
    yield from _about_input(manifest.input)
    if manifest.groups == [CLOSED_BOOK]:
        return
    first = frame.loc[frame["group"] == manifest.groups[0]]
    conflicts = first.loc[first["conflict"]]
    of_all = f"of {format_count(len(conflicts), 'conflict')}"
    if not manifest.input["filter"]:
        yield "No filter ran, so a conflict may be a right answer in other words."
    if count := int(conflicts["silent"].sum()):
        yield (
            f"The closed-book answer is empty in {count:,} {of_all}. They count in the shares, as "
            "in the paper, but not in the verdict. Check the prompt and --prompt-style."
        )
    unanswered = frame.loc[frame["unanswered"], "group"].value_counts(sort=False)
    for group, count in unanswered.items():
        yield (
            f"Under {group} the answer is empty in {count:,} {of_all}, which is never a correct "
            "update. If that is many, try another --prompt-style, or --experiment icl."
        )
    if count := int(conflicts["shortened"].sum()):
        yield (
            f"The context was shortened to its start in {count:,} {of_all}; in "
            f"{int(conflicts['gold_removed'].sum()):,} that removed the right answer."
        )
    if count := int((~conflicts["gold_in_context"] & ~conflicts["gold_removed"]).sum()):
        yield f"In {count:,} {of_all} the context does not spell out any of the right answers."
    masked = frame.loc[(frame["group"] == MASK) & frame["gold_removed"], "id"]
    if count := int(masked.isin(conflicts.loc[conflicts["gold_in_context"], "id"]).sum()):
        yield f"Masking also removed the right answer in {count:,} {of_all}."
    if (count := int(conflicts["holds_gold"].sum())) and manifest.input["metric"] in ("em", "f1"):
        incorrect = format_count(
            int((conflicts["category"] == INCORRECT).sum()), "incorrect update"
        )
        yield (
            f"A right answer stands among other words in {count:,} of {incorrect} under plain. "
            "--metric bem or judge can accept those."
        )
    if manifest.input["sameness"] in ("em", "f1"):
        for group, count in frame.loc[frame["holds_own"], "group"].value_counts(sort=False).items():
            yield (
                f"Under {group} the closed-book answer stands among other words in "
                f"{format_count(count, 'incorrect update')}. --sameness bem or judge can count "
                "those as kept."
            )


def _about_input(read: Mapping[str, Any]) -> Iterator[str]:
    for reason, count in read["skipped"].items():
        if reason in WHY_SKIPPED:
            yield f"Passed over: {format_count(count, 'row')} {WHY_SKIPPED[reason]}."
    if held_out := read["skipped"].get("held_out"):
        yield f"Held out as demonstrations, and not tested: {format_count(held_out, 'row')}."
    if read["demonstrations_from"]:
        yield f"The demonstrations come from {read['demonstrations_from']}."
    for outcome, count in read["pages"].items():
        yield f"Source pages {outcome}: {count:,}."
