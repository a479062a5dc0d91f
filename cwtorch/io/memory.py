"""Images as people hold them in memory, as tensors: PIL images, NumPy arrays in either layout, and lists of those."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cwtorch.checks import described
from cwtorch.errors import InputError

FORMS = "Pass tensors, NumPy arrays or PIL images, or a list of them."
MOST_CHANNELS = 4
"""An axis of at most this length is taken for the channels, where their place is not known."""


def has_channels_last(shape: Sequence[int]) -> bool:
    """Whether the last three axes look like (H,W,C), and not like (C,H,W)."""
    return shape[-1] <= MOST_CHANNELS < min(shape[-3], shape[-2])


def is_pillow(value: Any) -> bool:
    """Told without importing Pillow."""
    return hasattr(value, "getbands")


def is_one_image(value: Any) -> bool:
    return is_pillow(value) or (isinstance(value, Tensor | np.ndarray) and value.ndim in (2, 3))


def plain_array(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """An array of a dtype that torch has, in this machine's byte order."""
    if array.dtype.kind not in "buif":
        raise InputError(f"{name} is an array of dtype {array.dtype}. Convert it to uint8 or float32.")
    return np.asarray(array, f"{array.dtype.kind}{min(array.itemsize, 8)}")


def _tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, np.ndarray):
        raise InputError(f"{name} was {described(value)}. {FORMS}")
    array = plain_array(name, value)
    return torch.from_numpy(array if array.flags.writeable and min(array.strides, default=0) >= 0 else array.copy())


def images(name: str, value: Any, dims: int) -> Tensor:
    """One image (C,H,W) if `dims` is 3, or as many leading axes more. An array may have its channels last."""
    if is_pillow(value) and dims == 3:
        from cwtorch.io.images import image

        return image(value)
    if isinstance(value, list | tuple) and value and dims > 3:
        return stacked(name, [images(f"{name}[{index}]", each, dims - 1) for index, each in enumerate(value)])
    tensor = _tensor(name, value)
    if tensor.dim() == 2 and dims == 3:
        return tensor[None]
    if tensor.dim() == dims and isinstance(value, np.ndarray) and has_channels_last(tensor.shape):
        return tensor.movedim(-1, -3)
    return tensor


def mask(name: str, value: Any) -> Tensor:
    """One mask (H,W). In a PIL image, white marks the edited area."""
    if is_pillow(value):
        from cwtorch.io.masks import mask

        return mask(value, "white")
    tensor = _tensor(name, value)
    if tensor.dim() == 3 and 1 in (tensor.shape[0], tensor.shape[2]):
        return tensor[0] if tensor.shape[0] == 1 else tensor[..., 0]
    return tensor


def stacked(name: str, items: Sequence[Tensor]) -> Tensor:
    for index, each in enumerate(items):
        if (each.shape, each.dtype, each.device) != (items[0].shape, items[0].dtype, items[0].device):
            raise InputError(
                f"{name}[{index}] is {described(each)} on {each.device}, and {name}[0] {described(items[0])} on "
                f"{items[0].device}. Here they must all be alike."
            )
    return items[0][None] if len(items) == 1 else torch.stack(list(items))


def masks(name: str, value: Any) -> Tensor:
    """A batch of masks, from a tensor or an array, which may be (B,H,W,1)."""
    tensor = _tensor(name, value)
    return tensor[..., 0] if tensor.dim() == 4 and tensor.shape[3] == 1 < tensor.shape[1] else tensor
