"""A batched decoder over stock transformers models."""

from evalray.models.torch_backend.loading import start_engine

__all__ = ["start_engine"]
