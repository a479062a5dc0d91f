"""Device functions that compare uint8 images four pixels at a time, as words whose lowest byte is the first."""
# Triton compiles what follows a return, so a choice between returns needs its `else`.
# ruff: noqa: RET505

import triton
import triton.language as tl

from cwtorch_kernels.costs.cuda.job import Strides
from cwtorch_kernels.costs.cuda.pixels import below

DIFFERENCES = tl.constexpr("vabsdiff4.u32.u32.u32 $0, $1, $2, $1;")
PRODUCTS = tl.constexpr("dp4a.u32.u32 $0, $1, $2, $3;")


@triton.jit
def load(
    plane: tl.tensor,
    strides: Strides,
    width: int,
    FORM: tl.constexpr,
    y: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    ALIGNED: tl.constexpr,
    FIRST: tl.constexpr = 0,
    END: tl.constexpr = 4,
) -> tl.tensor:
    """The four pixels from column `x`, with 0 outside the row. Only those from FIRST up to END need be right."""
    if FORM.wide:
        y, x = y.to(tl.int64), x.to(tl.int64)
    if ALIGNED:
        across = tl.max_contiguous(x >> 2, [1, 1, 2])  # which makes Triton 3.6 lay threads along the row
        at = plane.to(tl.pointer_type(tl.uint32)) + (y * (strides.row // 4) + across)
        word = tl.load(at, live & below(x, width), other=0)
    else:
        at = plane.to(tl.pointer_type(tl.uint8)) + (y * strides.row + x * strides.column)
        word = tl.zeros(x.shape, tl.uint32)
        for byte in tl.static_range(4):
            if byte >= FIRST and byte < END:
                value = tl.load(at + byte * tl.cast(strides.column, tl.int64), live & below(x + byte, width), other=0)
                word += value.to(tl.uint32) << 8 * byte
    return word


@triton.jit
def between(x: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """A mask of those of the four pixels from column `x` that lie from `first` up to `end`."""
    mask = tl.zeros(x.shape, tl.uint32)
    for byte in tl.static_range(4):
        mask |= tl.where((x + byte >= first) & (x + byte < end), 255, 0).to(tl.uint32) << 8 * byte
    return mask


@triton.jit
def moved(before: tl.tensor, here: tl.tensor, after: tl.tensor, RIGHT: tl.constexpr) -> tl.tensor:
    """The word that starts RIGHT pixels, from -4 to 4, after the middle one of three."""
    if RIGHT % 4 == 0:
        return before if RIGHT < 0 else after if RIGHT > 0 else here
    elif RIGHT < 0:
        return (before >> (32 + 8 * RIGHT)) | (here << (-8 * RIGHT))
    else:
        return (here >> (8 * RIGHT)) | (after << (32 - 8 * RIGHT))


@triton.jit
def add_gaps(
    total: tl.tensor, ours: tl.tensor, theirs: tl.tensor, mask: tl.tensor, FORM: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """`total` and the masked pixels' squared or absolute differences, exactly."""
    if PTX:
        gaps = tl.inline_asm_elementwise(DIFFERENCES, "=r,r,r", [ours, theirs], tl.uint32, is_pure=True, pack=1) & mask
        factors = gaps if FORM.loss == "rmse" else tl.full(gaps.shape, 0x01010101, tl.uint32)
        total = tl.inline_asm_elementwise(PRODUCTS, "=r,r,r,r", [gaps, factors, total], tl.uint32, is_pure=True, pack=1)
    else:
        for byte in tl.static_range(4):
            gap = ((ours & mask) >> 8 * byte & 255).to(tl.int32) - ((theirs & mask) >> 8 * byte & 255).to(tl.int32)
            total += (gap * gap if FORM.loss == "rmse" else tl.abs(gap)).to(tl.uint32)
    return total
