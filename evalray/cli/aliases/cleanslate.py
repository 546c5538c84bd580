"""What CleanSlate's commands share: the sections of config.yaml, and the flags that upload."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from evalray.cli.aliases.flags import Values
from evalray.errors import InputError, did_you_mean
from evalray.settings import flag_of

logger = logging.getLogger(__name__)

UPLOADS = ("hf_org", "push_suffix")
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


def warn_of_uploads(theirs: Values) -> None:
    for name in sorted(theirs.keys() & {"push", *UPLOADS}):
        logger.warning(
            "%s has no effect: nothing is uploaded until `evalray export RUN --push-to-hub REPO`.",
            flag_of(name),
        )


def with_config(ours: Values, saved: Mapping[str, Any]) -> Values:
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
