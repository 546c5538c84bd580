"""The ways to perturb a text. The eight built in are RobTest's (Chen, Gao et al. 2023)."""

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
from evalray.suites.robustness.dimensions.spec import BUILT_IN, find_dimension
from evalray.suites.robustness.dimensions.text import Example

__all__ = [
    "BUILT_IN",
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
