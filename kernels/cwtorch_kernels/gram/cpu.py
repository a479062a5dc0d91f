"""The Numba kernel for regional Gram matrices. `reference.py` describes the arguments.

A role's pixels are staged in float64, a cache's worth at a time, and the planes are multiplied two by two.
"""

from collections.abc import Callable
from typing import Any

import torch
from numba import int32
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, fetch, load, prefetch, spec, store, view
from cwtorch_kernels.gram.reference import allocate
from cwtorch_kernels.jit import inlined, run_with_scratch, specialised
from cwtorch_kernels.operands import readable
from cwtorch_kernels.simd import LANES, bits, fma, ramp, splat, sqrt, total, where

STAGED = 3072
"""Numbers in the stage, which stays in the first-level cache."""


@inlined
def _multiply(stage: Any, filled: int, planes: int, pitch: int, out: Any, at: int) -> None:
    """Add the products of the staged planes to the lower triangle at `at`. A vector of each plane lies in turn."""
    for i in range(0, planes, 2):
        for j in range(0, i + 1, 2):
            first = second = third = fourth = splat(0.0)
            for slot in range(0, filled, pitch):
                upper, lower = load(stage, slot + i * LANES), load(stage, slot + (i + 1) * LANES)
                left = load(stage, slot + j * LANES)
                first, third = fma(upper, left, first), fma(lower, left, third)
                right = load(stage, slot + (j + 1) * LANES)
                second, fourth = fma(upper, right, second), fma(lower, right, fourth)
            cell = at + i * planes + j
            out[cell] += total(first)
            if j < i:
                out[cell + 1] += total(second)
            if i + 1 < planes:
                out[cell + planes] += total(third)
                out[cell + planes + 1] += total(fourth)


@specialised
def _kernel(
    edit_spec: str, basis_spec: str, member_spec: str, soft: bool, masked: bool, split: bool
) -> Callable[..., None]:
    edit_step, basis_step = int(edit_spec.split(":")[2]), int(basis_spec.split(":")[2])

    def gram_cells(
        start: int, stop: int, scratch: View, sizes: View, ranges: tuple[float, ...], e: View, w: View, r: View,
        box_view: View, k: View, out_view: View,
    ) -> None:  # fmt: skip
        roles, channels, count, pitch, room = sizes
        edit, basis, members = buffer(e, edit_spec), buffer(w, basis_spec), buffer(r, member_spec)
        boxes, keep = buffer(box_view, "int32:int32:1"), buffer(k, "uint8:int32:1")
        out, stage = buffer(out_view, "float64:float64:1"), buffer((scratch[0], 0), "float64:float64:1")
        planes, groups = count + 1 + split, channels if split else 1
        for slot in range(0, room, pitch):  # an odd number of planes is padded with one that is never written
            store(stage, slot + pitch - LANES, splat(0.0), LANES)
        for cell in range(start, stop):
            b, role = cell // roles, cell % roles
            box = b * box_view[2] + 4 * role
            top, bottom, left, right = boxes[box], boxes[box + 1], boxes[box + 2], boxes[box + 3]
            for group in range(groups):
                at, filled = (cell * groups + group) * planes * planes, 0
                for index in range(planes * planes):
                    out[at + index] = 0.0
                for c in range(group, group + 1 if split else channels):
                    for y in range(top, bottom):
                        member_row, keep_row = b * r[2] + role * r[3] + y * r[4], b * k[2] + y * k[3]
                        edit_row, basis_row = b * e[2] + c * e[3] + y * e[4], b * w[2] + c * w[4] + y * w[5]
                        for x in range(left, right, LANES):
                            live, root = ramp(int32(x)) < right, splat(1.0)
                            if masked:
                                live = live & (fetch(keep, keep_row + x) != 0)
                            if not soft:
                                live = live & (fetch(members, member_row + x) == role)
                            if soft:
                                live = live & (fetch(members, member_row + x) > 0)
                            if not bits(live):
                                continue
                            if soft:
                                root = sqrt(fetch(members, member_row + x))
                            scale, place = root * ranges[3], basis_row + x * basis_step
                            for plane in range(count):
                                prefetch(basis, place + 4 * w[5])
                                value = (fetch(basis, place) - ranges[2]) * scale
                                store(stage, filled + plane * LANES, where(live, value, 0.0), LANES)
                                place += w[3]
                            if split:
                                store(stage, filled + count * LANES, where(live, root, 0.0), LANES)
                            prefetch(edit, edit_row + x * edit_step + 4 * e[4])
                            value = (fetch(edit, edit_row + x * edit_step) - ranges[0]) * (root * ranges[1])
                            store(stage, filled + (planes - 1) * LANES, where(live, value, 0.0), LANES)
                            filled += pitch
                            if filled == room:
                                _multiply(stage, filled, planes, pitch, out, at)
                                filled = 0
                _multiply(stage, filled, planes, pitch, out, at)
                for i in range(planes):
                    for j in range(i):
                        out[at + j * planes + i] = out[at + i * planes + j]

    return gram_cells


def gram(
    edited: Tensor, basis: Tensor, members: Tensor, boxes: Tensor, keep: Tensor | None, split: bool, ranges: list[float]
) -> Tensor:
    out, soft = allocate(edited, basis, members, boxes, keep, split), members.dim() == 4
    edited, basis, members, boxes = readable(edited, 4), readable(basis, 4), readable(members, 1), boxes.contiguous()
    keep = None if keep is None else readable(keep, 1)
    specs = [spec(images.dtype, torch.float64, images.stride(-1)) for images in (edited, basis)]
    kernel = _kernel(*specs, spec(members.dtype, torch.float64 if soft else torch.int32), soft, keep is not None, split)
    pairs, roles, _, _, planes = out.shape
    pitch, r = (planes + planes % 2) * LANES, view(members)
    room = max(STAGED // pitch, 8) * pitch
    run_with_scratch(
        kernel,
        pairs * roles,
        edited.numel() * planes**2,
        (room,),
        (roles, edited.shape[1], basis.shape[1], pitch, room),
        (float(ranges[0]), 1 / ranges[1], float(ranges[2]), 1 / ranges[3]),
        view(edited),
        view(basis),
        r[:5] if soft else (*r[:3], 0, r[3]),
        view(boxes),
        view(keep, 3),
        (out.data_ptr(), out.numel()),
    )
    return out
