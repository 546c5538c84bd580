"""Official vLLM as an engine. It computes the logits; evalray chooses every token."""

from evalray.models.vllm_backend.arguments import check_engine_args
from evalray.models.vllm_backend.starting import can_run, start_engine

__all__ = ["can_run", "check_engine_args", "start_engine"]
