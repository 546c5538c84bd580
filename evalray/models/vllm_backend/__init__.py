"""Official vLLM as an engine. It computes the logits, and evalray's rules choose every token."""

from evalray.models.vllm_backend.arguments import check_engine_args
from evalray.models.vllm_backend.starting import EnginePlan

__all__ = ["EnginePlan", "check_engine_args"]
