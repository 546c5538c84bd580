"""The check, before anything is perturbed, that the model can do the task at all."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from evalray.errors import EvalrayError, InputError
from evalray.suites.robustness.labels import listed
from evalray.suites.robustness.victims.base import Prediction

# So many examples are drawn for it, and cut to so many characters, since every worker gets them.
EXAMPLES, CHARACTERS = 200, 4000
# Of fewer examples a good model may miss half, though hardly all.
_ENOUGH, _FEWEST = 10, 3
# A renaming of the classes that gains this much accuracy shows that they are in another order.
_TELLING_GAIN = 0.2
_GO_ON = "--no-chance-check runs it all the same. Either way, add --overwrite if -o stays."


def check_chance(
    labels: Sequence[str], answers: Sequence[Prediction], class_of: Mapping[str, str], classes: int
) -> None:
    """`labels` are the data's. Raises unless the clean answers beat guessing."""
    judged = [
        (label, answer.label)
        for label, answer in zip(labels, answers, strict=True)
        if not answer.error
    ]
    if not judged:
        raise EvalrayError(f"The model failed on every clean example: {answers[0].error}")
    total, chance = len(judged), 1 / max(2, classes)
    right = sum(class_of[label] == predicted for label, predicted in judged)
    is_low = right / total <= chance if total >= _ENOUGH else not right and total >= _FEWEST
    result = f"The model gets {right} of {total} clean examples right"
    result += f", and guessing gets {chance:.0%}." if is_low else "."
    spread = Counter(predicted for _, predicted in judged)
    better, renamed = _best_renaming(judged, class_of)
    if len(spread) == 1 and None not in spread and (is_low or total - right >= _ENOUGH):
        cause = (
            f"It answers {next(iter(spread))!r} to all, which would read as perfectly robust. "
            "Check that it was trained for this task, --column text=NAME and any --prompt."
        )
    elif better - right >= _TELLING_GAIN * total and (is_low or better - right >= _ENOUGH):
        flags = " ".join(f"--label-map {shlex.quote(f'{k}={v}')}" for k, v in renamed.items())
        cause = f"It gets {better} if its classes are in another order. If they are, add {flags}."
    elif not is_low:
        return
    elif 2 * spread[None] >= total:
        reply = next((one.reply for one in answers if one.label is None and one.reply), "")
        cause = (
            f"{spread[None]} replies name no class, such as {reply[:80]!r}. "
            "Change --prompt or --label, or raise --completion-len."
        )
    else:
        cause = (
            f"The labels mean {listed(sorted(set(class_of.values())))}, and it answers "
            f"{listed(sorted(filter(None, spread)))}. Check that it was trained for this task, "
            "and --label-map."
        )
    raise InputError(f"{result} {cause}\n{_GO_ON}")


def _best_renaming(
    judged: Sequence[tuple[str, str | None]], class_of: Mapping[str, str]
) -> tuple[int, dict[str, str]]:
    """The most that any order of the classes gets right, and each label's class in that order."""
    from scipy.optimize import linear_sum_assignment

    counts = Counter((class_of[label], predicted) for label, predicted in judged if predicted)
    meant = sorted(set(class_of.values()))
    answered = sorted({*meant, *(predicted for _, predicted in counts)})
    table = np.array([[counts[a, b] for b in answered] for a in meant])
    # The small bonus leaves a class as it is where the examples do not tell.
    staying = np.array([[a == b for b in answered] for a in meant]) / (len(meant) + 1)
    rows, columns = linear_sum_assignment(table + staying, maximize=True)
    new = {meant[row]: answered[column] for row, column in zip(rows, columns, strict=True)}
    return int(table[rows, columns].sum()), {label: new[old] for label, old in class_of.items()}
