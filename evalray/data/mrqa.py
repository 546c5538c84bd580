"""The six training domains of the MRQA 2019 shared task (Fisch et al., 2019)."""

import os
import re

from evalray.errors import InputError, did_you_mean

HUB_NAME = "mrqa-workshop/mrqa"
# Short names, and the hub's.
SUBSETS = {
    "nq": "NaturalQuestionsShort",
    "squad": "SQuAD",
    "newsqa": "NewsQA",
    "triviaqa": "TriviaQA-web",
    "searchqa": "SearchQA",
    "hotpotqa": "HotpotQA",
}
_NAMES = SUBSETS | {name.lower(): name for name in SUBSETS.values()}
_MARKER = re.compile(r"\[(?:DOC|TLE|SEP)\]")


def subset_named(location: str) -> str | None:
    """The subset that `mrqa:NAME` means, or a bare NAME that is no file."""
    name = location.lower().removeprefix("mrqa:")
    if name == location.lower():
        return None if os.path.lexists(location) else _NAMES.get(name)
    if name not in _NAMES:
        raise InputError(
            f"MRQA has no subset '{name}'.{did_you_mean(name, _NAMES)} "
            f"Write mrqa:NAME with one of {', '.join(SUBSETS)}."
        )
    return _NAMES[name]


def without_markers(context: str) -> str:
    return _MARKER.sub("", context.replace("[PAR]", "\n")).strip()
