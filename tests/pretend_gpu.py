"""A CPU that passes for a GPU, to count the calls at which the host would wait for a real one."""

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cuda", 0)
# These give the host a value, or a tensor whose shape depends on values.
_READING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal"),
    *("nonzero", "argwhere", "masked_select", "unique", "bincount", "repeat_interleave"),
}
_INDEXING = {"__getitem__", "__setitem__", "index_put_"}


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class Pinned(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class PretendGpu(TorchFunctionMode):
    """While it is entered, an `OnGpu` tensor and all that comes of one seem to be on CUDA."""

    waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name == "pin_memory":
            return args[0].as_subclass(Pinned)
        if not touches_gpu(args, kwargs):
            return function(*args, **kwargs)
        if name == "__get__":
            pretended = {"device": GPU, "is_cpu": False, "is_cuda": True}
            return pretended.get(function.__self__.__name__, function(*args))
        return self._call(name, function, args, kwargs)

    def _call(self, name, function, args, kwargs):
        assert name not in ("numpy", "__array__"), "a tensor on a GPU cannot be a NumPy array"
        if name == "cpu" or (name == "to" and "cpu" in args[1:]):
            self.waits += not kwargs.get("non_blocking")
            return args[0].as_subclass(torch.Tensor).clone()
        if name == "to" and not isinstance(args[0], OnGpu):
            self.waits += not (isinstance(args[0], Pinned) and kwargs.get("non_blocking"))
        elif name in _INDEXING:
            parts = args[1] if isinstance(args[1], tuple) else args[1:2]
            self.waits += sum(map(_indexing_waits, parts))
            is_advanced = any(isinstance(part, torch.Tensor | list | np.ndarray) for part in parts)
            self.waits += is_advanced and len(args) > 2 and not isinstance(args[2], OnGpu)
        else:
            self.waits += name in _READING or name in ("tensor", "as_tensor", "new_tensor")
            leaves = tree_leaves((args, kwargs))
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.dim()]
            assert all(isinstance(one, OnGpu) for one in tensors), f"{name} mixes two devices"
        args, kwargs = tree_map_only(torch.device, lambda _: "cpu", (args, kwargs))
        result = function(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.as_subclass(OnGpu), result)


def touches_gpu(args, kwargs):
    return any(isinstance(leaf, OnGpu) or leaf is GPU for leaf in tree_leaves((args, kwargs)))


def _indexing_waits(part):
    """An index from the host is uploaded, and a mask is counted."""
    if isinstance(part, OnGpu):
        return part.dtype == torch.bool
    return isinstance(part, torch.Tensor | list | np.ndarray)
