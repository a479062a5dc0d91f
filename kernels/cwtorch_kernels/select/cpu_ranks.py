"""What the Numba kernels that read a table of costs share: order statistics, and which witnesses are usable."""

from typing import Any

from numba import int32

from cwtorch_kernels.buffers import fetch, load
from cwtorch_kernels.jit import inlined
from cwtorch_kernels.simd import LANES, between, count, greatest, least, maximum, minimum, ramp_like, splat_like, where

FLAGS, INDICES = "uint8:int64:1", "int64:int64:1"


@inlined
def largest(values: Any, first: int, size: int, lanes: int, rank: int, high: Any) -> Any:
    """The `rank`-th largest of `size` non-negative values from `first` on, padded with zeros, whose maximum is `high`.

    Near the top it peels off one value a pass. Elsewhere it bisects on the bit patterns, so that the number of
    passes is bounded by the width of the type, whatever the rank.
    """
    low = zero = type(high)(0)
    above = 0
    while rank > above + 1 and low < high:
        pivot = high if rank - above <= LANES else between(low, high)
        reached, under, over = 0, splat_like(values, zero), splat_like(values, high)
        for at in range(first, first + size, lanes):
            value = load(values, at)
            reached += count(value >= pivot)
            under = maximum(under, where(value >= pivot, 0, value))
            over = minimum(over, where(value >= pivot, value, high))
        if reached >= rank:
            low = least(over)
            if reached == rank:
                return low
        else:
            high, above = greatest(under), reached
    return high


@inlined
def ranked(values: Any, first: int, size: int, lanes: int, rank: int) -> Any:
    """`largest`, where the maximum is not known."""
    top = load(values, first)
    for at in range(first + lanes, first + size, lanes):
        top = maximum(top, load(values, at))
    return largest(values, first, size, lanes, rank, greatest(top))


@inlined
def active(support: Any, at: int, role: int, roles: int) -> Any:
    """Flags on the active roles from `role` on. The witness's support is at `at`, or -1 if all are active."""
    flags = ramp_like(support, int32(0)) < roles - role
    return flags & (fetch(support, at + role) > 0) if at >= 0 else flags


@inlined
def active_roles(support: Any, at: int, roles: int, lanes: int) -> int:
    present = 0 if at >= 0 else roles
    for role in range(0, roles if at >= 0 else 0, lanes):
        present += count(active(support, at, role, roles))
    return present


@inlined
def audited_pixels(pixels: Any, at: int, bands: int) -> int:
    seen = 0
    for band in range(bands):
        seen += pixels[at + band]
    return seen
