"""The ways to perturb a text. The eight built in are RobTest's (Chen, Gao et al. 2023)."""

from collections.abc import Sequence
from typing import Any, ClassVar, get_origin, get_type_hints

from pydantic import ConfigDict, create_model

from evalray.errors import EvalrayError, InputError, describe
from evalray.own_code import code_of, files_named
from evalray.plugins import Registry
from evalray.suites.robustness.dimensions.base import (
    AuxiliaryModels,
    Choose,
    Dimension,
    RewriteDimension,
    Setting,
    Variant,
    VariantRequest,
)
from evalray.suites.robustness.dimensions.editing import Draft, EditDimension, WordDimension
from evalray.suites.robustness.dimensions.settings import DimensionSettings
from evalray.suites.robustness.dimensions.text import Example

__all__ = [
    "BUILT_IN",
    "DIMENSIONS",
    "AuxiliaryModels",
    "Choose",
    "Dimension",
    "DimensionSettings",
    "Draft",
    "EditDimension",
    "Example",
    "RewriteDimension",
    "Setting",
    "Variant",
    "VariantRequest",
    "WordDimension",
    "find_dimension",
]

# Each with the settings that it takes after its name, in place of the run's flags of those names.
_OURS = {
    "typo": (),
    "glyph": ("glyph_source",),
    "phonetic": (),
    "synonym": ("synonyms", "senses", "synonym_lm", "parser"),
    "contextual": ("masked_lm",),
    "inflect": ("parser",),
    "syntax": ("parser", "paraphraser", "encoder"),
    "distraction": ("distractions", "encoder"),
}
BUILT_IN = tuple(_OURS)
DIMENSIONS = Registry[type[Dimension]](
    "dimension", Dimension, {name: f"{__name__}.{name}:{name.capitalize()}" for name in _OURS}
)
_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)


def find_dimension(
    spec: str, setting: Setting, options: DimensionSettings, corpus: Sequence[str] = ()
) -> Dimension:
    """Make a dimension from the text that `--dimension` takes. It loads no weights.

    Args:
        spec: A name or a class, with any settings: `synonym:senses=2` or `shout.py:Shout`.
        setting: "malicious" or "general".
        options: The run's settings.
        corpus: The data's first 30 texts, from which `distraction` draws its words.

    Returns:
        The dimension. Call its `load` before you perturb with it.

    Raises:
        InputError: There is no such dimension, or a setting is wrong.
    """
    kind, typed = DIMENSIONS.find(spec)
    if (name := DIMENSIONS.split(spec)[0]) in _OURS:
        fields = DimensionSettings.model_fields
        own = {key: (fields[key].annotation, fields[key]) for key in _OURS[name]}
        return kind(name, setting, options.model_copy(update=_checked(spec, own, typed)), corpus)
    if issubclass(kind, WordDimension) and all(
        getattr(kind, hook) is getattr(WordDimension, hook)
        for hook in ("candidates", "candidates_in")
    ):
        raise InputError(f"--dimension {name} must define candidates().")
    try:
        values = _checked(spec, _settings_of(kind), typed) if typed else {}
        dimension = kind(kind.__name__, setting, options, corpus, **values)
    except EvalrayError:
        raise
    except Exception as error:
        raise InputError(f"--dimension {name} cannot be made: {describe(error)}") from error
    dimension.identity["code"] = code_of(kind)
    if values:
        dimension.identity["files"] = files_named(values.items())
    return dimension


def _settings_of(kind: type[Dimension]) -> dict[str, Any]:
    """The type and default of each public attribute that the class declares with both."""
    return {
        name: (hint, getattr(kind, name))
        for name, hint in get_type_hints(kind, include_extras=True).items()
        if hasattr(kind, name) and not name.startswith("_") and get_origin(hint) is not ClassVar
    }


def _checked(spec: str, fields: dict[str, Any], typed: dict[str, str]) -> dict[str, Any]:
    settings = DIMENSIONS.validate(spec, create_model("Own", __config__=_STRICT, **fields), typed)
    return {name: getattr(settings, name) for name in typed}
