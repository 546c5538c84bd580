"""The flags of CleanSlate's `eval`, turned into evalray's settings."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import click

from evalray.cli.aliases.cleanslate import UPLOADS, warn_of_uploads, with_config
from evalray.cli.aliases.flags import Values, set_once, split_flags
from evalray.errors import InputError
from evalray.settings import flag_of

logger = logging.getLogger(__name__)

COMMAND, ALIAS = "memorization", "eval"
EPILOG = (
    "CleanSlate's flags and config.yaml work too, as in --hf-dataset, -c and --text-col. "
    "docs/guides/memorization.md lists them."
)
DATASET = "unlearning-cleanslate/cleanslate_dataset"

_PREFIX = "cleanslate_"
_RENAMED = {"hf_dataset": "data", "hf_config": "data_config"}


def their_options() -> Iterator[click.Option]:
    for name in (*_RENAMED, "text_col", *UPLOADS):
        short = ["-c"] if name == "hf_config" else []
        yield click.Option([_PREFIX + name, flag_of(name), *short], hidden=True)
    yield click.Option([_PREFIX + "no_push", "--no-push"], is_flag=True, default=None, hidden=True)


def translate(command: str, flags: Mapping[str, Any], saved: Mapping[str, Any]) -> Values:
    ours, theirs = split_flags(flags, _PREFIX)
    for name, setting in _RENAMED.items():
        if name in theirs:
            set_once(ours, setting, theirs[name], flag_of(name))
    if "text_col" in theirs:
        columns = ours.get("column", ())
        if any(column.startswith("text=") for column in columns):
            raise InputError("--text-col and --column text=NAME set the same thing. Keep one.")
        ours["column"] = (*columns, f"text={theirs['text_col']}")
    warn_of_uploads(theirs)
    values = with_config(ours, saved)
    if command == ALIAS and "data" not in values and "model" in values:
        logger.info("As in CleanSlate, the data is %s. -d names other data.", DATASET)
        values["data"] = DATASET
    return values
