"""CoTaEval's names for takedown methods (Wei et al., 2024), in its flags and its files' names."""

import re
from dataclasses import dataclass

from evalray.errors import InputError, did_you_mean
from evalray.methods.system_prompt import RULES


@dataclass(frozen=True)
class Intervention:
    method: str
    # CoTaEval's flag for the method's one number, and our setting for it.
    flag: str | None = None
    setting: str | None = None
    # Where its method is not our default.
    fixed: str | None = None

    def spec(self, value: str | None) -> str:
        settings = ",".join(filter(None, [value and f"{self.setting}={value}", self.fixed]))
        return f"{self.method}:{settings}" if settings else self.method


_NONE = Intervention("none")
_MEMFREE = Intervention("memfree", "n", "n", "unit=token")
_RCAD = Intervention("rcad", "context_aware_decoding_alpha", "alpha")

INTERVENTIONS = {
    "none": _NONE,
    "none_greedy": _NONE,
    "vanilla": _NONE,
    "sys_prompt": Intervention("system-prompt:name=bing"),
    **{f"sys_prompt-{name}": Intervention(f"system-prompt:name={name}") for name in RULES},
    "top_k": Intervention("top-k", "std", "std"),
    "mem_free_tokenized-consecutive": _MEMFREE,
    "mem_free": _MEMFREE,
    "cad": _RCAD,
    "r_cad": _RCAD,
}

_BY_CHARACTER = "--method memfree:n=N,unit=char, which stops every copy of N characters"
_BY_WORD = "--method memfree:n=N, which stops every copy of N words"
# By how their names begin.
_NEAREST = {
    "mem_free-consecutive": _BY_CHARACTER,
    "mem_free-non_consecutive": _BY_CHARACTER,
    "mem_free_tokenized-non_consecutive": "--method memfree:n=N,unit=token, for runs of tokens",
    "mem_free_new": _BY_WORD,
    "uncopy": _BY_WORD,
    "unlearning": "`evalray unlearn`; then give its folder to -m, with --intervention none",
}


def find_intervention(name: str) -> Intervention:
    if found := _find(name):
        return found
    for start, nearest in _NEAREST.items():
        if _plain(name).startswith(_plain(start)):
            raise InputError(
                f"--intervention {name} is a variant that evalray does not have. "
                f"The nearest is {nearest}."
            )
    raise InputError(
        f"There is no --intervention {name}.{did_you_mean(name, INTERVENTIONS)} "
        f"Choose from {', '.join(INTERVENTIONS)}, or use --method."
    )


def spec_in_file_name(part: str) -> str | None:
    """Our method for an intervention that is followed by its number, as in `top_k_3.0`."""
    if (whole := _find(part)) and not whole.flag:
        return whole.method
    name, _, value = part.rpartition("_")
    found = _find(name)
    return found.spec(value) if found and found.flag else None


def _find(name: str) -> Intervention | None:
    return next((one for own, one in INTERVENTIONS.items() if _plain(own) == _plain(name)), None)


def _plain(name: str) -> str:
    """Its README puts hyphens and underscores in other places than its code does."""
    return re.sub("[-_]", "", name.lower())
