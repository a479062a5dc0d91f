"""The Numba kernel for the roles' divisors. A role is weighed once, and again for each warp whose border cuts it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numba import int32
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, empty, fetch, spec
from cwtorch_kernels.jit import Kernel, Launch, inlined, specialised
from cwtorch_kernels.operands import Addresses, Steps, addresses, reading, steps
from cwtorch_kernels.scope.reference import BAND, Weights, allocate_weights
from cwtorch_kernels.simd import WIDE, bits, count, ones, ramp_like, splat_like, total, where

GRID, LABELS, MASKS, WEIGHTS = range(4)
INDICES = "int64:int64:1"
WORD, FLAGS = spec(torch.bool, lanes=64), spec(torch.bool, lanes=WIDE)


@inlined
def _pack(keep: Any, at: int, masked: bool, width: int, words: Any, row: int) -> None:
    """A row of flags as pairs of words: 64 flags, and how many are set to their left."""
    before = 0
    for x in range(0, width + 1, 64):
        word = bits(fetch(keep, at + x) != 0) if masked else -1
        words[row + x // 32], words[row + x // 32 + 1] = word, before
        before += ones(word)


@inlined
def _left_of(words: Any, row: int, x: int) -> Any:
    """How many flags are set to the left of x."""
    at = row + 2 * (x >> 6)
    return words[at + 1] + ones(words[at] & ((1 << (x & 63)) - 1))


@inlined
def _weigh(layout: int, role: int, box: Any, border: Any, packed: Any, members: Any, keep: Any, zero: Any) -> float:
    """A role's weight on the kept pixels of its box. `border` is (known, the warp's offset there, or -1 for none)."""
    (known, first), (words, pitch), (memory, origin, row), (flags, flags_at, flag_row) = border, packed, members, keep
    whole, weight = 0, 0.0
    for y in range(box[0], box[1]):
        left, right = box[2], box[3]
        if first >= 0:
            left = known[first + 2 * y] if known[first + 2 * y] > left else left
            right = known[first + 2 * y + 1] if known[first + 2 * y + 1] < right else right
        if layout == GRID:
            whole += _left_of(words, y * pitch, right) - _left_of(words, y * pitch, left) if left < right else 0
            continue
        summed = splat_like(memory, zero)
        for x in range(left, right, WIDE):
            member = fetch(memory, origin + y * row + x)
            live = (ramp_like(memory, int32(x)) < right) & (member == role if layout == LABELS else member > 0)
            live = live & (fetch(flags, flags_at + y * flag_row + x) != 0) if flags_at >= 0 else live
            summed, whole = summed + where(live, member, 0), whole + count(live)
        weight += total(summed)
    return weight if layout == WEIGHTS else whole


@specialised
def _kernel(layout: int, real_spec: str, member_spec: str) -> Kernel:
    member_type = getattr(np, member_spec.split(":")[1])

    def weigh_roles(
        start: int, stop: int, scratch: View, sizes: View, min_support: float, layouts: tuple[Steps, ...], at: Addresses
    ) -> None:
        (warps, roles, height, width, pitch), (f, r, box_steps, k) = sizes, layouts
        full, memory = buffer((at[0], 0), real_spec), buffer((at[1], r[0]), member_spec)
        boxes, known = buffer((at[2], 0), "int32:int64:1"), buffer((at[4], 0), "int32:int64:1")
        support, pixels = buffer((at[5], 0), real_spec), buffer((at[6], 0), "int32:int64:1")
        words, bands = buffer((scratch[0], 0), INDICES), (height + BAND - 1) // BAND
        weights = buffer((scratch[1], 0), "float64:float64:1")
        for b in range(start, stop):
            for y in range(height):
                _pack(buffer((at[3], k[0]), WORD), b * k[1] + y * k[2], at[3] != 0, width, words, y * pitch)
            keep = buffer((at[3], k[0]), FLAGS), b * k[1] if at[3] else -1, k[2]
            for q in range(-1 if at[4] else 0, warps):  # -1 is a witness that knows every pixel
                first, top, bottom, inner_left, inner_right = 2 * q * height if at[4] else -1, -1, -1, 0, 0
                for role in range(roles):
                    place = b * box_steps[1] + 4 * role
                    box = boxes[place], boxes[place + 1], boxes[place + 2], boxes[place + 3]
                    if first >= 0 and (box[0] != top or box[1] != bottom):  # the columns known in all these rows
                        top, bottom, inner_left, inner_right = box[0], box[1], 0, width
                        for row in range(first + 2 * top, first + 2 * bottom, 2):
                            inner_left = known[row] if known[row] > inner_left else inner_left
                            inner_right = known[row + 1] if known[row + 1] < inner_right else inner_right
                    if first >= 0 and (weights[role] == 0 or (inner_left <= box[2] and box[3] <= inner_right)):
                        weight = weights[role]
                    else:
                        members = memory, b * r[1] + role * r[2], r[3]
                        weight = _weigh(
                            layout, role, box, (known, first), (words, pitch), members, keep, member_type(0)
                        )
                    if q < 0:
                        weights[role] = weight
                    else:
                        least = min_support * full[b * f[1] + role]
                        support[(b * warps + q) * roles + role] = least if 0 < weight < least else weight
                for band in range(bands if q >= 0 else 0):
                    box = band * BAND, (band + 1) * BAND if band + 1 < bands else height, 0, width
                    kept = _weigh(GRID, 0, box, (known, first), (words, pitch), (memory, 0, 0), keep, member_type(0))
                    pixels[(b * warps + q) * bands + band] = kept

    return weigh_roles


@reading(("full", "members", "boxes", "keep", "known"), members=1, keep=1)
def prepare_weigh_roles(*tensors: Any, grid: Sequence[int], min_support: float) -> Callable[..., Weights]:
    (full, members, boxes, keep, _), like = tensors, allocate_weights(*tensors)
    (pairs, warps, roles), (height, width), working = like.support.shape, members.shape[-2:], full.dtype
    layout = GRID if grid else LABELS if members.dim() == 3 else MASKS if members.dtype == torch.bool else WEIGHTS
    member_spec = spec(members.dtype, working if layout == WEIGHTS else torch.int32, lanes=WIDE)
    pitch, shapes = 2 * (width // 64 + 1), (like.support.shape, like.pixels.shape)
    work = pairs * height * (width + 32) * (1 + warps // 8)
    run = Launch(_kernel(layout, spec(working), member_spec), pairs, work, (height * pitch, roles))
    by_role = members if members.dim() == 4 else members.unsqueeze(1)
    layouts = tuple((*steps(each, 3), 0)[:4] for each in (full, by_role, boxes, keep))
    constants = (warps, roles, height, width, pitch), float(min_support), layouts

    def launch(*tensors: Tensor | None) -> Weights:
        found = Weights(empty(shapes[0], working), empty(shapes[1], torch.int32))
        run(*constants, addresses((*tensors, *found)))
        return found

    return launch
