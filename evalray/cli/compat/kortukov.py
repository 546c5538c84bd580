"""The config files of Kortukov et al.'s code, turned into the settings of `conflicts`."""

import logging
import re
from pathlib import Path

from evalray.cli.compat.base import Compat, Runs, Values
from evalray.data.questions import subset_named
from evalray.errors import InputError

logger = logging.getLogger(__name__)

_RENAMED = {
    "model_name": "model",
    "dataset_length": "limit",
    "metric_name": "metric",
    "sameness_metric": "sameness",
}
_OUTPUTS = (
    *(f"{kind}_examples_path" for kind in ("correct", "wrong", "full", "conflict")),
    *("results_dir", "output_path"),
)
_THEIRS = {
    *(*_RENAMED, *_OUTPUTS, "quantized", "model_parallelism", "masking_strategy"),
    *("custom_prompt", "icl_demo_prompt", "icl_n", "icl_dataset_path"),
    *("dataset", "dataset_split", "dataset_path"),
}
_IN_PATHS = re.compile(r"<(model_name|dataset|dataset_split)>")
_ADDED_LINE = re.compile(r"(?:<n>|\n)[^<\n]*<closedbook_answer>")


def _translate(command: str, flags: Values, _: Values, saved: Values) -> Runs:
    """Their scripts take no flag but --config, so their keys are all in the file."""
    theirs = {key: value for key, value in saved.items() if key in _THEIRS}
    ours = {key: value for key, value in saved.items() if key not in _THEIRS}
    if not theirs:
        return {command: ours | flags}
    values = {setting: theirs[key] for key, setting in _RENAMED.items() if key in theirs}
    values |= {key: str(values[key]).lower() for key in ("metric", "sameness") if key in values}
    values |= _prompts(theirs) | _data(theirs)
    for key in values.keys() & ours.keys():
        raise InputError(f"--config sets {key}, and also the paper's key for it. Keep one.")
    values = {"normalization": "paper", **values, **ours, **flags}
    _warn(theirs, values)
    return {command: values}


def _prompts(theirs: Values) -> Values:
    """A file describes one stage. The others keep their defaults, and run too."""
    prompt = str(theirs.get("custom_prompt", ""))
    is_open = "<context>" in prompt
    demos = {}
    if "<icl_demo>" in prompt:
        demos = {"icl_n": "icl_shots" if is_open else "shots"}
        demos["icl_demo_prompt"] = "open_demo" if is_open else "closed_demo"
    values = {setting: theirs[key] for key, setting in demos.items() if key in theirs}
    if not is_open:
        if prompt:
            values = {"closed_prompt": prompt, **({} if demos else {"shots": 0}), **values}
        is_sheet = str(theirs.get("dataset")).lower() == "freshqa"
        return values | ({"experiment": ["closed_book"]} if is_sheet else {})
    chosen = {
        "plain": True,
        "mask": "masking_strategy" in theirs,
        "add": "<closedbook_answer>" in prompt,
        "icl": bool(demos) and str(theirs.get("icl_n")) != "0",
    }
    return {
        **(values if chosen["icl"] else {}),
        **({"add_prompt": prompt} if chosen["add"] else {}),
        "open_prompt": _ADDED_LINE.sub("", prompt),
        "experiment": [name for name, is_chosen in chosen.items() if is_chosen],
    }


def _data(theirs: Values) -> Values:
    """Their files where those are here, or else the data set that they were made from."""
    name, pattern = str(theirs.get("dataset", "")), str(theirs.get("dataset_path", ""))
    path, demos = (
        _IN_PATHS.sub(lambda found: str(theirs.get(found[1], found[0])), text)
        for text in (pattern, str(theirs.get("icl_dataset_path", "")))
    )
    # A path with the model's name holds what an earlier stage left over, not the questions.
    is_here = bool(path) and "<model_name>" not in pattern and Path(path).exists()
    is_named = "/" in name or bool(subset_named(name))
    data = name if is_named and not is_here else path or name
    found = {"data": data, "demos": demos if Path(demos).is_file() else None}
    if data == name:
        found["split"] = theirs.get("dataset_split")
    return {key: value for key, value in found.items() if value}


def _warn(theirs: Values, values: Values) -> None:
    if theirs.get("quantized") and not values.get("quantization"):
        logger.warning("quantized has no effect. Use --backend vllm --quantization NAME.")
    if theirs.get("masking_strategy"):
        logger.warning("Whatever masking_strategy says, mask takes the whole answer out.")
    if outputs := [key for key in _OUTPUTS if key in theirs]:
        logger.warning(
            "Nothing is written to %s. `evalray export RUN --format out -o DIR` writes .out files.",
            " or ".join(outputs),
        )


COMPAT = Compat(
    "--config also reads the .conf files of the paper's code, with model_name, dataset and "
    "custom_prompt. docs/guides/conflicts.md lists their keys.",
    [],
    _translate,
)
