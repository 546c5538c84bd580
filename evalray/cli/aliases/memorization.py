"""CleanSlate's flags and the sections of its config.yaml, turned into evalray's settings."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import click

from evalray.errors import InputError, did_you_mean
from evalray.settings import flag_of

logger = logging.getLogger(__name__)

Values = dict[str, Any]

COMMAND, ALIAS = "memorization", "eval"
EPILOG = (
    "CleanSlate's flags and config.yaml work too, as in --hf-dataset, -c and --text-col. "
    "docs/memorization.md lists them."
)
DATASET = "unlearning-cleanslate/cleanslate_dataset"

_PREFIX = "cleanslate_"
_RENAMED = {"hf_dataset": "data", "hf_config": "data_config"}
_UPLOADS = ("hf_org", "push_suffix")
_SECTIONS: dict[str, dict[str, str | None]] = {
    "eval": {
        **{f"window_{name}": name for name in ("prefix_len", "suffix_len", "stride")},
        "tau_min": "tau",
        "batch_size": "batch_size",
    },
    "vllm": {
        "num_gpus": "tp_size",
        "data_parallel": "workers",
        "gpu_memory_utilization": "gpu_mem",
        **{name: name for name in ("max_model_len", "dtype", "quantization", "trust_remote_code")},
        **dict.fromkeys(("enforce_eager", "gpu_ids")),
    },
}
_NO_EFFECT = {
    "gpu_ids": "Ray places the workers; CUDA_VISIBLE_DEVICES limits it",
    "enforce_eager": "it needs --backend vllm",
}


def their_options() -> Iterator[click.Option]:
    for name in (*_RENAMED, "text_col", *_UPLOADS):
        short = ["-c"] if name == "hf_config" else []
        yield click.Option([_PREFIX + name, flag_of(name), *short], hidden=True)
    yield click.Option([_PREFIX + "no_push", "--no-push"], is_flag=True, default=None, hidden=True)


def translate(command: str, flags: Mapping[str, Any], saved: Mapping[str, Any]) -> Values:
    """`flags` win over `saved`, which are a file's."""
    ours = {name: value for name, value in flags.items() if not name.startswith(_PREFIX)}
    theirs = {k.removeprefix(_PREFIX): v for k, v in flags.items() if k.startswith(_PREFIX)}
    for name, setting in _RENAMED.items():
        if name in theirs and ours.setdefault(setting, theirs[name]) != theirs[name]:
            raise InputError(
                f"{flag_of(name)} and {flag_of(setting)} set the same thing. Keep one."
            )
    if "text_col" in theirs:
        columns = ours.get("column", ())
        if any(column.startswith("text=") for column in columns):
            raise InputError("--text-col and --column text=NAME set the same thing. Keep one.")
        ours["column"] = (*columns, f"text={theirs['text_col']}")
    for name in [name for name in _UPLOADS if name in theirs]:
        logger.warning(
            "%s has no effect: nothing is uploaded until `evalray export RUN --push-to-hub REPO`.",
            flag_of(name),
        )
    values = {**_flattened(saved, ours.get("backend", saved.get("backend"))), **ours}
    if command == ALIAS and "data" not in values and "model" in values:
        logger.info("As in CleanSlate, the data is %s. -d names other data.", DATASET)
        values["data"] = DATASET
    return values


def _flattened(saved: Mapping[str, Any], backend: str | None) -> Values:
    values = {name: value for name, value in saved.items() if name not in _SECTIONS}
    for key, setting, value in _entries(saved):
        if key == "enforce_eager" and backend == "vllm":
            values.setdefault("engine_arg", {key: value})
        elif setting is None:
            logger.warning("vllm.%s has no effect: %s.", key, _NO_EFFECT[key])
        elif values.setdefault(setting, value) is not value:
            raise InputError(f"--config sets both {key} and {setting}. Keep one.")
    if values.get("quantization") and backend is None:
        values["backend"] = "vllm"
    return values


def _entries(saved: Mapping[str, Any]) -> Iterator[tuple[str, str | None, Any]]:
    for section, keys in _SECTIONS.items():
        if not isinstance(content := saved.get(section, {}), dict):
            raise InputError(f"In --config, '{section}' must hold indented lines of `key: value`.")
        for key, value in content.items():
            if key not in keys:
                raise InputError(
                    f"In --config, '{section}' has no key '{key}'.{did_you_mean(str(key), keys)} "
                    "evalray's own settings go at the top level."
                )
            if value is not None:
                yield key, keys[key], value
