"""Training a model to forget text, or to memorize it."""

from evalray.unlearning.run import Trained, unlearn
from evalray.unlearning.settings import UnlearnSettings

__all__ = ["Trained", "UnlearnSettings", "unlearn"]
