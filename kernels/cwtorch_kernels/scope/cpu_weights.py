"""The Numba kernel for the roles' divisors.

A role is weighed once under the mask, and once for all pairs under each warp. Only where both cut into it is it weighed
under the two together. The bands in which pixels are counted go through as further roles.
"""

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
def _known(known: Any, first: int, y: int, left: int, right: int) -> Any:
    """The columns from `left` to `right` that a warp knows in row y."""
    if first >= 0:
        right = known[first + 2 * y + 1] if known[first + 2 * y + 1] < right else right
        left = known[first + 2 * y] if known[first + 2 * y] > left else left
    return (left, right) if left < right else (0, 0)


@inlined
def _count(box: Any, known: Any, first: int, words: Any, pitch: int) -> Any:
    """The kept pixels of a box. The warp's known columns begin at `first`, which is -1 if it knows all."""
    (top, bottom, left, right), kept = box, 0
    if first < 0 and left >> 6 == right >> 6:
        inside = (1 << (right & 63)) - (1 << (left & 63))
        for y in range(top, bottom):
            kept += ones(words[y * pitch + 2 * (left >> 6)] & inside)
        return kept
    for y in range(top, bottom):
        begin, end = _known(known, first, y, left, right)
        if pitch == 2:
            kept += ones(words[2 * y] & ((1 << end) - (1 << begin)))
        else:
            kept += _left_of(words, y * pitch, end) - _left_of(words, y * pitch, begin)
    return kept


@inlined
def _weigh(layout: int, role: int, box: Any, border: Any, packed: Any, members: Any, keep: Any, zero: Any) -> Any:
    """A role's kept pixels, and its weight on them. `border` is (known, the warp's offset there, or -1 for none)."""
    (known, first), (words, pitch), (memory, origin, row), (flags, flags_at, flag_row) = border, packed, members, keep
    kept, weight = _count(box, known, first, words, pitch) if layout == GRID else 0, 0.0
    for y in range(box[0], box[0] if layout == GRID else box[1]):
        left, right = _known(known, first, y, box[2], box[3])
        summed = splat_like(memory, zero)
        for x in range(left, right, WIDE):
            member = fetch(memory, origin + y * row + x)
            live = (ramp_like(memory, int32(x)) < right) & (member == role if layout == LABELS else member > 0)
            live = live & (fetch(flags, flags_at + y * flag_row + x) != 0) if flags_at >= 0 else live
            summed, kept = summed + where(live, member, 0), kept + count(live)
        weight += total(summed)
    return float(kept), weight if layout == WEIGHTS else float(kept)


@inlined
def _covers(known: Any, first: int, box: Any) -> Any:
    """Whether a warp knows a whole box."""
    covered = True
    for row in range(first + 2 * box[0], first + 2 * box[1], 2):
        covered &= (known[row] <= box[2]) & (box[3] <= known[row + 1])
    return covered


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
        # (pixels, weight) of each entry: as it is, under the mask, and under each warp
        sums, entries, zero = buffer((scratch[1], 0), "float64:float64:1"), roles + bands, member_type(0)
        for b in range(start, stop):
            fresh = at[4] != 0 and (b == start or r[1] != 0 or box_steps[1] != 0)
            for masked in range(0 if fresh else 1, 2):
                flags = masked != 0 and at[3] != 0
                for y in range(height):
                    _pack(buffer((at[3], k[0]), WORD), b * k[1] + y * k[2], flags, width, words, y * pitch)
                keep = buffer((at[3], k[0]), FLAGS), b * k[1] if flags else -1, k[2]
                for entry in range(entries):
                    place, top = b * box_steps[1] + 4 * entry, (entry - roles) * BAND
                    box = top, top + BAND if top + BAND < height else height, 0, width
                    if entry < roles:
                        box = boxes[place], boxes[place + 1], boxes[place + 2], boxes[place + 3]
                    kind, members = layout if entry < roles else GRID, (memory, b * r[1] + entry * r[2], r[3])
                    least = min_support * full[b * f[1] + entry] if entry < roles else 0.0
                    own = 2 * (warps + 2) * entry
                    for q in range(-1 if at[4] else 0, warps):  # -1 is a witness that knows every pixel
                        if q == 0 and masked and at[4] and entry < roles and sums[own + 2] == sums[own]:
                            for other in range(warps):  # most roles are not touched by the mask
                                weight = sums[own + 5 + 2 * other]
                                support[(b * warps + other) * roles + entry] = least if 0 < weight < least else weight
                            break
                        first, warped, unwarped = 2 * q * height if at[4] else -1, own + 4 + 2 * q, own + 2 * masked
                        if first >= 0 and (sums[warped] == sums[own] if masked else _covers(known, first, box)):
                            seen, weight = sums[unwarped], sums[unwarped + 1]
                        elif first >= 0 and masked and sums[unwarped] == sums[own]:
                            seen, weight = sums[warped], sums[warped + 1]
                        elif first >= 0 and sums[unwarped] == 0:
                            seen = weight = 0.0
                        else:
                            seen, weight = _weigh(kind, entry, box, (known, first), (words, pitch), members, keep, zero)
                        if q < 0 or not masked:
                            sums[unwarped if q < 0 else warped], sums[(unwarped if q < 0 else warped) + 1] = (
                                seen,
                                weight,
                            )
                        elif entry < roles:
                            support[(b * warps + q) * roles + entry] = least if 0 < weight < least else weight
                        else:
                            pixels[(b * warps + q) * bands + entry - roles] = seen

    return weigh_roles


@reading(("full", "members", "boxes", "keep", "known"), members=1, keep=1)
def prepare_weigh_roles(*tensors: Any, grid: Sequence[int], min_support: float) -> Callable[..., Weights]:
    (full, members, boxes, keep, _), like = tensors, allocate_weights(*tensors)
    (pairs, warps, roles), (height, width), working = like.support.shape, members.shape[-2:], full.dtype
    layout = GRID if grid else LABELS if members.dim() == 3 else MASKS if members.dtype == torch.bool else WEIGHTS
    member_spec = spec(members.dtype, working if layout == WEIGHTS else torch.int32, lanes=WIDE)
    pitch, shapes = 2 * (width // 64 + 1), (like.support.shape, like.pixels.shape)
    work = pairs * height * (width + 32) * (1 + warps // 8)
    run = Launch(
        _kernel(layout, spec(working), member_spec),
        pairs,
        work,
        (height * pitch, 2 * (warps + 2) * (roles + shapes[1][2])),
    )
    by_role = members if members.dim() == 4 else members.unsqueeze(1)
    layouts = tuple((*steps(each, 3), 0)[:4] for each in (full, by_role, boxes, keep))
    constants = (warps, roles, height, width, pitch), float(min_support), layouts

    def launch(*tensors: Tensor | None) -> Weights:
        found = Weights(empty(shapes[0], working), empty(shapes[1], torch.int32))
        run(*constants, addresses((*tensors, *found)))
        return found

    return launch
