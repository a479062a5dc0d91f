"""A stand-in for Apple's MPS, on the CPU. Inside `with NoFloat64():`, `tensor.to("mps")` works on any machine.

Such a tensor says that it is on "mps". As there, it cannot be float64, be read as a NumPy array, or meet a tensor
of the CPU. This checks where the code computes, and nothing about Apple's kernels.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

MPS, CPU = torch.device("mps", 0), torch.device("cpu")
_MAY_MIX = {"__getitem__", "__setitem__", "copy_", "_has_compatible_shallow_copy_type"}


def _is_there(value):
    return isinstance(value, Tensor) and getattr(value, "_on_mps", False)


def _placed(result, there):
    for tensor in tree_leaves(result):
        if there and isinstance(tensor, Tensor):
            if tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            tensor._on_mps = True
    return result


def _moved(tensor, *arguments, copy=False, device=None, dtype=None, **_):
    for each in arguments:
        if isinstance(each, Tensor):
            device, dtype = MPS if _is_there(each) else CPU, each.dtype
        elif isinstance(each, torch.dtype):
            dtype = each
        elif isinstance(each, str | torch.device):
            device = each
    there = _is_there(tensor) if device is None else torch.device(device).type == "mps"
    if _is_there(tensor) and dtype == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
    return _placed(tensor.to(dtype or tensor.dtype, copy=copy or there != _is_there(tensor)), there)


class NoFloat64(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        there = any(map(_is_there, tensors))
        if name == "to" or name == "cpu":
            return _moved(*args, *["cpu"][: name == "cpu"], **kwargs)
        if name == "as_tensor" and isinstance(args[0], Tensor):
            return _moved(*args, **kwargs)
        if there and name == "__get__" and function.__self__.__name__ in ("device", "is_cpu", "is_mps"):
            return {"device": MPS, "is_cpu": False, "is_mps": True}[function.__self__.__name__]
        if there and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert mps:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name in _MAY_MIX:
            there = _is_there(args[0])
        elif there and any(each.dim() and not _is_there(each) for each in tensors):
            raise RuntimeError(f"Expected all tensors of {name} to be on the same device, but found mps:0 and cpu")
        if kwargs.get("device") is not None and name != "device":
            there = torch.device(kwargs["device"]).type == "mps"
            kwargs["device"] = CPU if there else kwargs["device"]
        return _placed(function(*args, **kwargs), there)
