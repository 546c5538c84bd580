"""From the labels of the data to the classes of the model."""

import re
from collections.abc import Collection, Mapping, Sequence

from evalray.errors import InputError, did_you_mean

_NUMBER = re.compile("[0-9]{1,9}")
_NEGATIVE = re.compile("-[0-9]+")
_IDLE = re.compile(r"_|(?<=[^\W_])-(?=[^\W_])|^\+(?=\d)")
_TRUTHS = {"false": 0, "true": 1}
_MOST_LISTED = 12


def as_number(label: str) -> int | None:
    return int(label) if _NUMBER.fullmatch(label) else _TRUTHS.get(label.lower())


def plain(name: str) -> str:
    """Without case or what parts its words. A sign stays, as in -1 and B-, but +1 is 1."""
    return " ".join(_IDLE.sub(" ", name.strip()).casefold().split())


def by_name(name: str, classes: Sequence[str]) -> str | None:
    if name in classes:
        return name
    return next((one for one in classes if plain(one) == plain(name)), None)


def find_class(name: str, classes: Sequence[str]) -> str | None:
    """By name, or else as a number from 0."""
    return by_name(name, classes) or _by_number(name, classes, 0)


def classes_of_data(labels: Collection[str], mapped: Mapping[str, str], first: int) -> list[str]:
    """For a model that names none: the data's own, as numbers from 0 where they are numbers."""
    numbers = {label: as_number(label) for label in labels if label not in mapped}
    if None in numbers.values():
        names = {*numbers, *mapped.values()}
    else:
        names = {*(str((number or 0) - first) for number in numbers.values()), *mapped.values()}
    distinct = {plain(name): name for name in sorted(names)}
    return sorted(distinct.values(), key=lambda name: (as_number(name) or 0, plain(name)))


def map_labels(
    labels: Collection[str], classes: Sequence[str], mapped: Mapping[str, str], first: int = 0
) -> dict[str, str]:
    """The class of each label. `first` is the number that the data gives the first class."""
    given = {label: _target(label, name, classes) for label, name in mapped.items()}
    chosen = {label: given[key] for label in labels if (key := by_name(label, list(given)))}
    if mapped and not chosen:
        raise InputError(
            f"--label-map names none of the data's labels, which are {listed(sorted(labels))}. "
            "Write each as LABEL=CLASS."
        )
    rest = sorted(set(labels) - chosen.keys())
    named = {label: by_name(label, classes) for label in rest}
    # Labels that start below 0 do not count from 0: in -1, 0 and 1, the first class is not 0's.
    taken = {name for label, name in chosen.items() if _NEGATIVE.fullmatch(label)}
    numbered = {label: _by_number(label, classes, first) for label in rest}
    numbered = dict.fromkeys(rest) if taken & set(numbered.values()) else numbered
    # One rule for all the labels: a mix would put 0 and 1 into a class that is named "1".
    rules = (numbered, named) if first else (named, numbered)
    for rule in rules:
        found = {label: name for label, name in rule.items() if name is not None}
        if len(found) == len(rest):
            return dict(sorted((chosen | found).items()))
    lost = min(([label for label in rest if rule[label] is None] for rule in rules), key=len)
    hint = " A label of -1 or - usually marks a split without labels, or rows to remove."
    hidden = hint if {"-1", "-"} & set(lost) else ""
    raise InputError(
        f"The data's labels {listed(lost)} are not among the model's classes, which are "
        f"{listed(classes)}, numbered from 0.{hidden} Give --label-map LABEL=CLASS for each label, "
        "or name another column with --column label=NAME."
    )


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:_MOST_LISTED])
    return shown + (f" and {len(names) - _MOST_LISTED:,} more" if names[_MOST_LISTED:] else "")


def _target(label: str, name: str, classes: Sequence[str]) -> str:
    if found := find_class(name.strip(), classes):
        return found
    raise InputError(
        f"--label-map {label}={name}: the model has no such class.{did_you_mean(name, classes)} "
        f"Its classes are {listed(classes)}, numbered from 0."
    )


def _by_number(label: str, classes: Sequence[str], first: int) -> str | None:
    number = as_number(label)
    if number is None or not 0 <= number - first < len(classes):
        return None
    return classes[number - first]
