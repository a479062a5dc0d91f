"""The results of a selection, and how a kernel lays them out in one allocation."""

import ctypes
import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

VALID, NOT_FINITE, OUT_OF_RANGE, RANGE_TOO_WIDE, NOTHING_TO_AUDIT, UNKNOWN_ACTION = range(6)
"""The reasons that a selection finds by itself. A caller may bring higher ones."""
TOTALS = ("count", "valid", "accepted", "local", "patchwork", "grade", "requested", "repair", "nothing_to_audit")
"""A metric's first sums. One for each role follows them."""
_NUMPY = {getattr(torch, name): np.dtype(name) for name in ("bool", "uint8", "int64", "float32", "float64")}


class Selection(NamedTuple):
    """Fields are (B,) unless noted. `reference.select_witness` says what they hold."""

    grade: Tensor
    witness: Tensor
    requested: Tensor
    requested_witness: Tensor
    accepted: Tensor
    valid: Tensor
    reason: Tensor
    audited: Tensor
    certificate: Tensor
    """(B,M)."""
    local: Tensor
    repair: Tensor
    blocked: Tensor
    """(B,M). These three are empty without `diagnostics`."""
    cell: Tensor
    requested_cell: Tensor
    """These two are empty without `locate`."""


class Field(NamedTuple):
    offset: int
    """In bytes, a multiple of 16."""
    size: int
    dtype: torch.dtype
    shape: tuple[int, ...]


class Packing:
    """Where each field of a `Selection` lies in a block of `size` bytes. An empty field must not be written."""

    def __init__(self, costs: Tensor, *, diagnostics: bool, locate: bool) -> None:
        (pairs, _, roles), real, flag, index = costs.shape, costs.dtype, torch.bool, torch.int64
        diagnosed, located = pairs if diagnostics else 0, pairs if locate else 0
        kinds: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
            "grade": (real, (pairs,)),
            "witness": (index, (pairs,)),
            "requested": (real, (pairs,)),
            "requested_witness": (index, (pairs,)),
            "accepted": (flag, (pairs,)),
            "valid": (flag, (pairs,)),
            "reason": (torch.uint8, (pairs,)),
            "audited": (real, (pairs,)),
            "certificate": (flag, (pairs, roles)),
            "local": (real, (diagnosed,)),
            "repair": (index, (diagnosed,)),
            "blocked": (flag, (diagnosed, roles)),
            "cell": (index, (located,)),
            "requested_cell": (index, (located,)),
        }
        self.size = 0
        self.fields: dict[str, Field] = {}
        for name, (dtype, shape) in kinds.items():
            self.fields[name] = field = Field(self.size, math.prod(shape) * dtype.itemsize, dtype, shape)
            self.size += (field.size + 15) // 16 * 16


class Packed:
    """A `Selection` in one block of uint8. A tensor costs as much as a launch, so each is made when it is read."""

    def __init__(self, block: Tensor, packing: Packing) -> None:
        self.block, self.packing = block, packing
        self._array: NDArray[np.uint8] | None = None

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in Selection._fields:
                raise AttributeError(name)
            tensor = vars(self)[name] = self.field(name)
            return tensor

    def field(self, name: str) -> Tensor:
        # Each has a storage of its own over the same memory: `torch.save` refuses views of one that differ in dtype.
        if self._array is None:
            if not self.block.is_cpu:
                return self.storage_slice(name)
            self._array = self.block.numpy()
        offset, _, dtype, shape = self.packing.fields[name]
        return torch.from_numpy(np.ndarray(shape, _NUMPY[dtype], self._array, offset))

    def storage_slice(self, name: str) -> Tensor:
        """A field on any device."""
        offset, size, dtype, shape = self.packing.fields[name]
        memory, steps = self.block.untyped_storage()[offset : offset + size], (shape[1], 1) if shape[1:] else (1,)
        return self.block.new_empty(0, dtype=dtype).set_(memory, 0, shape, steps)

    def reason_codes(self) -> bytes:
        """`reason` on the host, by the cheapest route."""
        offset, size, _, _ = self.packing.fields["reason"]
        if self.block.is_cpu:
            return ctypes.string_at(self.block.data_ptr() + offset, size)
        return self.block[offset : offset + size].cpu().numpy().tobytes()
