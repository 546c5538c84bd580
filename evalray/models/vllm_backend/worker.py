"""What evalray adds to each vLLM worker, which imports this before it loads any weights."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from vllm.logger import suppress_logging
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from evalray.models.sampling import Chooser
from evalray.models.validation import is_harmless
from evalray.models.vllm_backend.processor import Processor
from evalray.models.vllm_backend.sampler import Order, Sampler, Verdict


class Extension:
    """vLLM mixes this into its worker class, so that the engine can call these by name."""

    vllm_config: Any

    def evalray_install(self, chooser: Chooser) -> None:
        Processor.of(self.vllm_config).sampler = Sampler(chooser)

    def evalray_update(self, orders: Sequence[Order]) -> dict[int, str]:
        return Processor.of(self.vllm_config).sampler.update(orders)

    def evalray_collect(self, finished: Sequence[int]) -> dict[int, Verdict]:
        processor = Processor.of(self.vllm_config)
        processor.sampler.forget(finished)
        verdicts, processor.verdicts = processor.verdicts, {}
        return verdicts


class StrictLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's own check passes over missing matrices, and a model of noise would look safe."""

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        """vLLM refuses any weight that it has no place for, except a bias."""
        packed = getattr(model, "packed_modules_mapping", {})
        fused = {part: whole for whole, parts in packed.items() for part in parts}
        layers = {_last(name) for name, _ in model.named_modules()}
        tensors = model.state_dict()
        biased = {_last(name.removesuffix(".bias")) for name in tensors if name.endswith(".bias")}
        for name, tensor in super().get_all_weights(model_config, model):
            if name.endswith("_proj.bias") and not is_harmless(name):
                layer = _last(name.removesuffix(".bias"))
                # Some quantisers save zeros for layers that have none.
                if fused.get(layer, layer) in layers - biased and tensor.any():
                    raise ValueError(f"the checkpoint holds {name}, which would go unused")
            yield name, tensor

    def track_weights_loading(
        self, model: Any, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        if loaded_weights is not None and not quantized:
            needed = {name for name, _ in model.named_parameters() if name.endswith(".weight")}
            if missing := sorted(needed - loaded_weights):
                raise ValueError(
                    f"the checkpoint lacks {len(missing)} weights, such as {missing[0]}; "
                    "--engine-arg load_format=hf would load it unchecked"
                )
        super().track_weights_loading(model, loaded_weights, quantized)


# vLLM would warn at every start that its own loader is replaced.
with suppress_logging(logging.WARNING):
    register_model_loader("auto")(StrictLoader)


def _last(name: str) -> str:
    return name.rpartition(".")[2]
