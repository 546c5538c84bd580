"""What a reader must know before trusting the numbers of a robustness run."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from evalray.runs import Manifest
from evalray.suites.robustness.schema import CLEAN
from evalray.suites.robustness.tally import ExampleCounts

# The predictions have collapsed when the other classes get this part of their due, or less.
_LEFT_TO_OTHERS = 0.25
_FEWEST_TO_COLLAPSE = 20
_MANY_UNCHANGED = 0.25
_FAR_SHORT = 0.75


def write_notes(tally: ExampleCounts, labels: Counter[str], manifest: Manifest) -> Iterator[str]:
    cells, read = tally.cells, manifest.input
    clean = cells.loc[cells["group"] == CLEAN, "average"].mean()
    majority, count = labels.most_common(1)[0]
    if len(labels) == 1:
        yield f"Every example is {majority!r}, so a model that always says so would look perfect."
    elif clean <= count / labels.total():
        yield (
            f"Clean accuracy, {clean:.3f}, is no better than always answering {majority!r} "
            f"({count / labels.total():.3f}), so the curves say little about robustness."
        )
    yield from _collapses(manifest, tally, labels)
    yield from _shortfalls(cells)
    if unread := sum(n for (_, predicted), n in tally.predictions.items() if predicted is None):
        yield f"{unread:,} replies name no class, and count as wrong. The column `reply` has them."
    if cut := int(cells["truncated_samples"].sum()):
        yield (
            f"{cut:,} texts are longer than the model reads. It never saw the edits near their "
            "ends, so it looks more robust on them than it is."
        )
    if failed := int(cells["failed_samples"].sum()):
        yield (
            f"{failed:,} samples failed and are left out. Any of them might have been wrong, so "
            "worst performance may be too high."
        )
    if "replayed_from" in read and manifest.settings["mode"] != "rule":
        yield (
            f"These variants were aimed at '{read['replayed_from']}'. They show what carries over "
            "to this model, which would fare worse on variants aimed at itself."
        )
    if "split_file" in read:
        yield f"Of the folder's splits, {read['split_file']} was read. --split chooses another."


def _collapses(manifest: Manifest, tally: ExampleCounts, labels: Counter[str]) -> Iterator[str]:
    totals: Counter[str] = Counter()
    for (group, _), count in tally.predictions.items():
        totals[group] += count
    first: dict[str, str] = {}
    for group in manifest.groups[1:] if len(labels) > 1 else ():
        for name in labels if totals[group] >= _FEWEST_TO_COLLAPSE else ():
            share, due = (
                tally.predictions[group, name] / totals[group],
                labels[name] / labels.total(),
            )
            if 1 - share <= _LEFT_TO_OTHERS * (1 - due):
                first.setdefault(group.partition("@")[0], f"{group} ({share:.0%} {name!r})")
    if first:
        yield (
            f"The model gives nearly all variants one class, first at {', '.join(first.values())}. "
            "A curve that levels off there shows that class's share of the data, not robustness."
        )


def _shortfalls(cells: pd.DataFrame) -> Iterator[str]:
    means = cells.groupby("group", sort=False)[["unchanged", "degree_reached"]].mean().drop(CLEAN)
    untested, unchanged, short = [], [], []
    for dimension, own in means.dropna().groupby(lambda name: name.partition("@")[0], sort=False):
        # A low degree may leave no room for a rewrite, and a high one may break a limit.
        barest, share = own["unchanged"].idxmax(), own["unchanged"].max()
        highest, reached = own.index[-1], own["degree_reached"].iloc[-1]
        if own["unchanged"].min() == 1:
            untested.append(str(dimension))
            continue
        if share >= _MANY_UNCHANGED:
            unchanged.append(f"{barest} ({share:.0%})")
        if reached < _FAR_SHORT * float(highest.partition("@")[2]):
            short.append(f"{highest} ({reached:.2f})")
    if untested:
        yield (
            f"No example has a variant under {', '.join(untested)}. The degrees there only repeat "
            "the clean accuracy, and there is no final score."
        )
    if unchanged:
        yield (
            "Many examples have no variant, and count as they do when clean; most at "
            f"{', '.join(unchanged)}. The metric `flipped` covers only those that have one."
        )
    if rejected := int(cells["rejected"].sum()):
        kept = int(cells.loc[cells["unchanged"] == 0, "variants"].sum())
        yield f"The validity limits dropped {rejected:,} of {rejected + kept:,} variants."
    if short:
        yield f"The degree reached is well below the one asked for: {', '.join(short)}."
