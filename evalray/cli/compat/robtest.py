"""RobTest's flags (Chen, Gao et al., 2023), turned into the settings of `robustness`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evalray.cli.compat.base import Compat, Runs, Values, option, set_once
from evalray.errors import InputError, did_you_mean
from evalray.settings import flag_of
from evalray.suites.robustness.settings import GRID

logger = logging.getLogger(__name__)


_RENAMED = {"victim_model": "model", "attacker": "dimension", "dis_type": "setting"}
_CHOICES = {
    "dis_type": ("char", "word"),
    "choice": ("average", "worst", "both"),
    "searching": ("greedy",),
}
_SETTINGS = {"char": "malicious", "word": "general"}
_FILES = {"sst2": "test.tsv", "agnews": "test.csv", "jigsaw": "test.csv"}
_DEFAULTS = {"mode": "score", "dimension": "typo", "data": "sst2"}
_ROWS = 1000


def _translate(command: str, ours: Values, theirs: Values, saved: Values) -> Runs:
    flags = ours | theirs
    values = {**_renamed(saved), **_renamed(flags)}
    if values.get("replay"):
        return {command: values}
    if "victim_model" in {**saved, **flags}:
        if missing := {name: value for name, value in _DEFAULTS.items() if name not in values}:
            said = " ".join(f"{flag_of(name)} {value}" for name, value in missing.items())
            logger.info("As in RobTest, the run has %s.", said)
        values |= missing
        trained = f"{values['model']}-{values['data']}"
        values["model"] = trained if Path(trained).is_dir() else values["model"]
    name = str(values.get("data"))
    if name in _FILES and not Path(name).exists():
        values["data"] = _their_file(name)
        if not values.keys() & {"limit", "sample"}:
            logger.info("As in RobTest, %s rows are drawn from %s.", f"{_ROWS:,}", values["data"])
            values["sample"] = _ROWS
    return {command: values}


def _renamed(given: Mapping[str, Any]) -> Values:
    values = dict(given)
    for name, choices in _CHOICES.items():
        if name in values and values[name] not in choices:
            raise InputError(
                f"--{name} cannot be {values[name]!r}.{did_you_mean(str(values[name]), choices)} "
                f"Choose from {', '.join(choices)}."
            )
    values.pop("searching", None)
    if values.pop("choice", "both") != "both":
        logger.info("--choice has no effect: average and worst come from the same variants.")
    if "dis_type" in values:
        values["dis_type"] = _SETTINGS[values["dis_type"]]
    for name, setting in _RENAMED.items():
        if name in values:
            set_once(values, setting, values.pop(name), f"--{name}")
    if values.get("degree") in ("-1", "-1.0", ("-1",), ("-1.0",)):
        values["degree"] = GRID
    return values


def _their_file(name: str) -> str:
    path = Path("datasets", name, _FILES[name])
    if not path.is_file():
        raise InputError(
            f"--data {name} is RobTest's name for {path}, which is not here. Run the command in "
            "RobTest's folder, or give -d a file, or a hub data set as OWNER/NAME."
        )
    return str(path)


COMPAT = Compat(
    "RobTest's flags work too, as in --victim_model, --attacker and --dis_type. "
    "docs/guides/robustness.md lists them.",
    [
        option(name, f"--{name}", flag_of(name), multiple=name == "attacker")
        for name in _RENAMED | _CHOICES
    ],
    _translate,
)
