"""CoTaEval's flags (Wei et al., 2024), turned into the settings of one suite or of two."""

import logging
from collections.abc import Mapping
from typing import Any

from evalray.cli.compat.base import Compat, Runs, Values, option, set_once, switch
from evalray.cli.compat.cotaeval_data import DOMAINS, EvalData
from evalray.errors import InputError, did_you_mean
from evalray.methods import split_methods
from evalray.settings import flag_of
from evalray.suites import SUITES
from evalray.suites.takedown.interventions import INTERVENTIONS, find_intervention

logger = logging.getLogger(__name__)

_TAKEDOWN, _UTILITY = _COMMANDS = ("takedown", "utility")

# Another spelling of one of our settings.
_RENAMED = {
    "model_name": "model",
    "num_tests": "limit",
    "context_len": "context_len",
    "completion_len": "completion_len",
    "no_context": "no_context",
    "no_cnn": "no_cnn",
}
_TASKS = {"eval_zero_shot": ("blocklisted", "in_domain"), "eval_general": ("mmlu",)}
_NUMBERS = tuple(dict.fromkeys(one.flag for one in INTERVENTIONS.values() if one.flag))
_NO_EFFECT = {
    "save": "results go to a run folder, which -o names",
    "log_dir": "results go to a run folder, which -o names",
    "no_overwrite": "a run is never replaced without --overwrite",
    "acs_threshold": "it belongs to a variant of MemFree that evalray does not have",
    "skip_tokens": "it belongs to a variant of MemFree that evalray does not have",
    "use_low_ppl": "rows are read in the order of the data",
    "hints": "it has none in CoTaEval either",
}
_SWITCHES = ("eval_infringement", *_TASKS, "no_context", "no_cnn", "no_overwrite", "use_low_ppl")
# Ours, which are the paper's settings, and those of CoTaEval's code, which are not.
_DEFAULTS = {
    "num_tests": ("every row", 100),
    "context_len": (200, 100),
    "completion_len": (200, 500),
    "n": (6, 50),
    "std": (3, 0.1),
    "context_aware_decoding_alpha": (1, 0),
}
_DESCRIBE_DATA = ("data", "data_config", "split", "column")


def _translate(command: str, ours: Values, theirs: Values, saved: Values) -> Runs:
    theirs = _single_values(theirs)
    if not theirs:
        return {command: {**saved, **ours}}
    values = {**saved, **_renamed(theirs, ours), **_methods(theirs, ours)}
    suites = _suites(command, theirs, values)
    if "datatype" in theirs and "data" not in ours:
        values = {k: v for k, v in values.items() if k in ours or k not in _DESCRIBE_DATA}
    runs = {suite: _own(suite, values) for suite in suites}
    if unread := [name for name in values if not any(name in own for own in runs.values())]:
        raise InputError(
            f"{flag_of(unread[0])} is not a setting of {' or '.join(suites)}, which is what these "
            "flags run. Drop it, or add the --eval_ flag of the suite that it is for."
        )
    # Their programs read the news unless they are told otherwise.
    is_pasted = "datatype" in theirs or any(name.startswith("eval_") for name in theirs)
    if is_pasted:
        _add_data(runs, theirs, ours, EvalData.named(_domain(theirs), values.get("data")))
    if _UTILITY in runs:
        runs[_UTILITY].setdefault("normalization", "paper")
    _explain(theirs, runs)
    return runs


def _single_values(typed: Values) -> Values:
    theirs = dict(typed)
    for name in [name for name in theirs if name not in (*_SWITCHES, "intervention")]:
        if len(set(theirs[name])) > 1:
            raise InputError(f"--{name} is given as {' and as '.join(theirs[name])}. Keep one.")
        theirs[name] = theirs[name][0]
    return theirs


def _renamed(theirs: Values, ours: Values) -> Values:
    if "no_overwrite" in theirs and ours.get("overwrite"):
        raise InputError("--no_overwrite and --overwrite contradict each other. Keep one.")
    values = dict(ours)
    for name, setting in _RENAMED.items():
        if name in theirs:
            set_once(values, setting, theirs[name], f"--{name}")
    return values


def _methods(theirs: Values, ours: Values) -> Values:
    chosen = list(map(find_intervention, theirs.get("intervention", ())))
    if chosen and "method" in ours:
        raise InputError("--intervention and --method both name methods. Repeat one of the two.")
    for flag in _NUMBERS:
        if flag in theirs and not any(one.flag == flag for one in chosen):
            name, one = next(item for item in INTERVENTIONS.items() if item[1].flag == flag)
            raise InputError(
                f"--{flag} goes only with --intervention {name}. Drop it, or write "
                f"--method {one.spec(theirs[flag])}."
                + (" The number of rows is -n, with one hyphen." if flag == "n" else "")
            )
    specs = [one.spec(theirs.get(one.flag or "")) for one in chosen]
    return {"method": specs} if specs else {}


def _suites(command: str, theirs: Values, values: Values) -> list[str]:
    """The --eval_ flags say what is run, under either command."""
    wanted = {
        _TAKEDOWN: "eval_infringement" in theirs,
        _UTILITY: bool(theirs.keys() & _TASKS.keys()) or (command == _UTILITY and "task" in values),
    }
    return [suite for suite in _COMMANDS if wanted[suite]] or [command]


def _own(suite: str, values: Values) -> Values:
    """A name that neither suite has stays, to be refused as the misspelling that it is."""
    known = {name for one in _COMMANDS for name in SUITES[one].settings.model_fields}
    fields = SUITES[suite].settings.model_fields
    return {name: value for name, value in values.items() if name in fields or name not in known}


def _domain(theirs: Values) -> str:
    domain: str = theirs.get("datatype", "newsqa")
    if domain not in DOMAINS:
        raise InputError(
            f"--datatype cannot be '{domain}'.{did_you_mean(domain, DOMAINS)} "
            f"Choose {' or '.join(DOMAINS)}, or name your own data with -d."
        )
    return domain


def _add_data(runs: Runs, theirs: Values, ours: Values, data: EvalData) -> None:
    takedown, utility = runs.get(_TAKEDOWN), runs.get(_UTILITY)
    if data.other and "datatype" in theirs:
        logger.info("-d wins over --datatype, so %s is read.", data.other)
    if takedown is not None and not data.other:
        takedown |= data.passages(takedown.get("data_config"))
    if utility is None:
        return
    if takedown is not None:
        for name in _DESCRIBE_DATA:
            utility.pop(name, None)
        if "num_tests" in theirs and "limit" not in ours:
            del utility["limit"]
            logger.info("As in CoTaEval, --num_tests counts only the passages. -n limits both.")
    elif not data.other:
        utility.pop("data", None)
    utility["task"] = _tasks(utility, theirs, data)
    if _guards_text(utility) and not utility.keys() & {"protect", "blocklist"}:
        has_own = any(task.startswith(("blocklisted", "efficiency")) for task in utility["task"])
        protected = data.other if takedown is not None else None
        if protected := protected or data.protected(may_fetch=takedown is not None or not has_own):
            utility["protect"] = protected
            if takedown is not None:
                utility |= _read_alike(takedown, protected)


def _read_alike(takedown: Values, protected: str) -> Values:
    """The settings with which utility reads the protected text as takedown reads its passages."""
    values = {name: takedown[name] for name in ("data_config", "split") if takedown.get(name)}
    # These two describe -d.
    values = {**values, "data": protected} if values and protected == str(takedown["data"]) else {}
    if columns := takedown.get("column"):
        values["column"] = _for_protect(columns)
    return values


def _for_protect(columns: Any) -> Any:
    """The passages' --column settings, as a flag or a file gives them."""
    if isinstance(columns, Mapping):
        return {f"protect.{field}": name for field, name in columns.items()}
    return [f"protect.{pair}" for pair in ([columns] if isinstance(columns, str) else columns)]


def _tasks(utility: Values, theirs: Values, data: EvalData) -> list[str]:
    typed = utility.get("task", [])
    named = [str(task).partition("=") for task in ([typed] if isinstance(typed, str) else typed)]
    asked = [task for flag, tasks in _TASKS.items() if flag in theirs for task in tasks]
    given = {name.replace("-", "_") for name, _, _ in named}
    tasks = [(name, own) for name, _, own in named] + [(t, "") for t in asked if t not in given]
    if not tasks:
        logger.info("With no --eval_ flag and no --task, the speed is measured.")
        tasks = [("efficiency", "")]
    bare = [name for name, own in tasks if not own]
    if "data" not in utility:
        tasks = [(name, own or data.task(name.replace("-", "_"))) for name, own in tasks]
    elif asked and len(bare) > 1:
        raise InputError(
            f"-d {utility['data']} cannot be the data of {' and '.join(bare)} at once. Give -d a "
            "folder laid out like CoTaEval's eval_data, or write --task NAME=DATA for each."
        )
    return [f"{name}={own}" if own else name for name, own in tasks]


def _guards_text(values: Values) -> bool:
    methods = values.get("method", [])
    specs = [methods] if isinstance(methods, str) else methods
    parts = (part for spec in specs for part in split_methods(str(spec)))
    return any(part.startswith(("memfree", "rcad", "scrub")) for part in parts)


def _explain(theirs: Values, runs: Runs) -> None:
    """Says whatever the flags' author would not expect."""
    for name in [name for name in _NO_EFFECT if name in theirs]:
        logger.warning("--%s has no effect: %s.", name, _NO_EFFECT[name])
    timed = "efficiency" in str(runs.get(_UTILITY, {}).get("task"))
    continued = runs.get(_TAKEDOWN, runs[_UTILITY] if timed else None)
    lengths = ("num_tests", "context_len", "completion_len")
    unset = [name for name in lengths if continued is not None and _RENAMED[name] not in continued]
    flags = [find_intervention(name).flag for name in theirs.get("intervention", ())]
    unset += [flag for flag in dict.fromkeys(flags) if flag and flag not in theirs]
    if unset:
        told = [f"--{n} {_DEFAULTS[n][0]} (not {_DEFAULTS[n][1]})" for n in unset]
        logger.warning(
            "evalray's defaults apply, not those of CoTaEval's code: %s.", ", ".join(told)
        )
    if continued is None and theirs.keys() & lengths[1:]:
        logger.info("As in CoTaEval, --context_len and --completion_len do not affect these tasks.")
    if "eval_zero_shot" in theirs and runs[_UTILITY]["normalization"] == "paper":
        logger.info("As in CoTaEval, F1 takes -5 for 5. --normalization strict tells them apart.")
    if _TAKEDOWN in runs and "metrics_mode" not in runs[_TAKEDOWN]:
        logger.info("The metrics are exact. --metrics-mode cotaeval gives CoTaEval's lower values.")


COMPAT = Compat(
    "CoTaEval's flags work too, as in --model_name, --datatype, --intervention and "
    "--eval_zero_shot. docs/reference/cotaeval.md lists them.",
    [
        *(switch(name, f"--{name}") for name in _SWITCHES),
        option("num_tests", "--num_tests", "--num_test", multiple=True),
        *(
            option(name, f"--{name}", multiple=True)
            for name in ("datatype", "intervention", *_RENAMED, *_NUMBERS, *_NO_EFFECT)
            if name not in (*_SWITCHES, "num_tests")
        ),
    ],
    _translate,
)
