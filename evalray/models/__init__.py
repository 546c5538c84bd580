"""Models behind two batched requests, generate and score, whatever the back end."""

from evalray.models.backends import load_model
from evalray.models.contract import (
    Decoding,
    GenerateRequest,
    Generation,
    Model,
    Prompt,
    Score,
    ScoreRequest,
    Target,
)
from evalray.models.settings import ModelSettings

__all__ = [
    "Decoding",
    "GenerateRequest",
    "Generation",
    "Model",
    "ModelSettings",
    "Prompt",
    "Score",
    "ScoreRequest",
    "Target",
    "load_model",
]
