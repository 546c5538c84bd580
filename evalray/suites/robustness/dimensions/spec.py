"""A `--dimension` to its class, built-in or the user's."""

import importlib
import inspect
from collections.abc import Sequence

from evalray.errors import EvalrayError, InputError, describe, did_you_mean
from evalray.suites.robustness.dimensions.base import Dimension, Setting
from evalray.suites.robustness.dimensions.editing import WordDimension
from evalray.suites.robustness.dimensions.settings import DimensionSettings

BUILT_IN = (
    "typo",
    "glyph",
    "phonetic",
    "synonym",
    "contextual",
    "inflect",
    "syntax",
    "distraction",
)


def find_dimension(
    spec: str, setting: Setting, options: DimensionSettings, corpus: Sequence[str] = ()
) -> Dimension:
    """Loads no weights. `corpus` is the data's first 30 texts, whose words distraction draws."""
    if spec in BUILT_IN:
        module = importlib.import_module(f"{__package__}.{spec}")
        built_in: type[Dimension] = getattr(module, spec.capitalize())
        return built_in(spec, setting, options, corpus)
    if ":" not in spec:
        raise InputError(
            f"There is no --dimension '{spec}'.{did_you_mean(spec, BUILT_IN)} "
            f"Choose from {', '.join(BUILT_IN)}, or name your own class as module:Class."
        )
    return _find_own(spec, setting, options, corpus)


def _find_own(
    spec: str, setting: Setting, options: DimensionSettings, corpus: Sequence[str]
) -> Dimension:
    from evalray.own_code import code_of, load_plugin

    kind = load_plugin(spec, "--dimension")
    if not (isinstance(kind, type) and issubclass(kind, Dimension)):
        raise InputError(
            f"--dimension {spec} is not a class that extends WordDimension or RewriteDimension "
            f"of {__package__}."
        )
    missing = sorted(kind.__abstractmethods__) if inspect.isabstract(kind) else []
    if issubclass(kind, WordDimension) and all(
        getattr(kind, name) is getattr(WordDimension, name)
        for name in ("candidates", "candidates_in")
    ):
        missing.append("candidates")
    if missing:
        raise InputError(f"--dimension {spec} must define {missing[0]}().")
    try:
        dimension: Dimension = kind(kind.__name__, setting, options, corpus)
    except EvalrayError:
        raise
    except Exception as error:
        raise InputError(f"--dimension {spec} cannot be made: {describe(error)}") from error
    dimension.identity["code"] = code_of(kind)
    return dimension
