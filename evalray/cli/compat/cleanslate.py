"""The flags and config.yaml of CleanSlate's `eval` and `validate`, and a few of lm-eval's flags."""

import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from evalray.cli.compat.base import Compat, Runs, Values, option, set_once, switch
from evalray.errors import InputError, did_you_mean
from evalray.settings import flag_of

logger = logging.getLogger(__name__)

# CleanSlate's name for `memorization`, and the data that it reads by default.
EVAL = "eval"
DATASET = "unlearning-cleanslate/cleanslate_dataset"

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


def _memorization(command: str, ours: Values, theirs: Values, saved: Values) -> Runs:
    for name, setting in _RENAMED.items():
        if name in theirs:
            set_once(ours, setting, theirs[name], flag_of(name))
    if "text_col" in theirs:
        columns = ours.get("column", ())
        if any(column.startswith("text=") for column in columns):
            raise InputError("--text-col and --column text=NAME set the same thing. Keep one.")
        ours["column"] = (*columns, f"text={theirs['text_col']}")
    _warn_of_uploads(theirs)
    values = _with_config(ours, saved)
    if command == EVAL and "data" not in values and "model" in values:
        logger.info("As in CleanSlate, the data is %s. -d names other data.", DATASET)
        values["data"] = DATASET
    return {"memorization": values}


def _validate(command: str, ours: Values, theirs: Values, saved: Values) -> Runs:
    if "workers" in theirs:
        set_once(ours, "workers", theirs["workers"], "--dp-size")
    if "chat" in theirs and ours.setdefault("prompt_style", "chat") != "chat":
        raise InputError("--apply-chat-template means --prompt-style chat. Keep one.")
    _warn_of_uploads(theirs)
    # `eval` is about the windows of memorization, and `vllm` about a model that runs here.
    is_served = "base_url" in ours or "base_url" in saved
    unread = ("eval", "vllm") if is_served else ("eval",)
    sections = {name: value for name, value in saved.items() if name not in unread}
    values = _with_config(ours, sections)
    if str(values.get("batch_size")).startswith("auto"):
        del values["batch_size"]
    if is_served:
        values.setdefault("backend", "openai")
        values["base_url"] = _root(values["base_url"])
    return {"validate": _judge_from_environment(values) | values}


def _root(url: Any) -> str:
    """lm-eval is given the route itself."""
    return str(url).rstrip("/").removesuffix("/completions").removesuffix("/chat")


def _judge_from_environment(values: Values) -> Values:
    url, model = os.environ.get("JUDGE_BASE_URL"), os.environ.get("JUDGE_MODEL")
    listed = values.get("benchmarks", ())
    asked = listed if isinstance(listed, list | tuple) else [listed]
    names = {name.strip() for one in asked for name in str(one).split(",")}
    if not (url and model and names & {"cleanslate_qa", "full"}) or "judge" in values:
        return {}
    logger.info("As in CleanSlate, the judge is JUDGE_MODEL at JUDGE_BASE_URL.")
    return {"judge": model, "judge_base_url": _root(url), "judge_style": "plain"}


def _warn_of_uploads(theirs: Values) -> None:
    for name in sorted(theirs.keys() & {"push", *_UPLOADS}):
        logger.warning(
            "%s has no effect: nothing is uploaded until `evalray export RUN --push-to-hub REPO`.",
            flag_of(name),
        )


def _with_config(ours: Values, saved: Mapping[str, Any]) -> Values:
    """The flags win over the file."""
    return {**_flattened(saved, ours.get("backend", saved.get("backend"))), **ours}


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


MEMORIZATION = Compat(
    "CleanSlate's flags and config.yaml work too, as in --hf-dataset, -c and --text-col. "
    "docs/guides/memorization.md lists them.",
    [
        *map(option, ("hf_dataset", "text_col", *_UPLOADS)),
        option("hf_config", "--hf-config", "-c"),
        switch("no_push"),
    ],
    _memorization,
)
VALIDATE = Compat(
    "CleanSlate's flags and config.yaml work too, as in --dp-size and --batch-size auto, and "
    "lm-eval's --apply-chat-template. docs/guides/validate.md lists them.",
    [
        option("workers", "--dp-size", "--data-parallel"),
        *map(option, _UPLOADS),
        *map(switch, ("push", "no_push", "skip_done")),
        switch("chat", "--apply-chat-template", "--apply_chat_template"),
    ],
    _validate,
)
