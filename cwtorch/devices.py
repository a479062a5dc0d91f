"""Which device a computation runs on. Apple's MPS has no float64, so work that needs it runs on the CPU."""

import torch
from torch import Tensor

from cwtorch.errors import InputError

CPU = torch.device("cpu")
WITHOUT_FLOAT64 = frozenset({"mps"})
"""Types of device that cannot hold a float64 tensor."""


def usable_device(device: str | torch.device) -> torch.device:
    """The device that a user named, with its index, if a tensor can be made there."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise InputError(f"device {device!r} cannot be used ({str(error)[:200]}). Pass 'cpu' or 'cuda'.") from error


def same_device(**tensors: Tensor) -> torch.device:
    """The one device of these tensors, which are named as the user knows them."""
    (first, device), *others = ((name, tensor.device) for name, tensor in tensors.items())
    for name, other in others:
        if other != device:
            raise InputError(f"{first} is on {device} and {name} is on {other}. Move both to one device.")
    return device


def float64_device(device: torch.device) -> torch.device:
    """Where float64 work runs for inputs on `device`: there, or on the CPU if it has no float64."""
    return CPU if device.type in WITHOUT_FLOAT64 else device


def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that has none."""
    return torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64


def to_float64(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """`tensor` in float64, on the `float64_device` of `device` or of its own. Gradients flow back."""
    # Moved first and widened afterwards: in one step, the conversion would run on the device that is left.
    return tensor.to(float64_device(device or tensor.device)).double()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A result on the inputs' `device`. Where that has no float64, such a result becomes float32."""
    return (tensor.to(widest_float(device)) if tensor.dtype == torch.float64 else tensor).to(device)
