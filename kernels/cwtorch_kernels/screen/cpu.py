"""The Numba kernel for the all-pairs screen.

Each cell of a witness is packed once, then compared with those candidates of a tile that have not yet beaten it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import int32
from torch import Tensor

from cwtorch_kernels.buffers import View, buffer, fetch, load, spec, store, view
from cwtorch_kernels.jit import inlined, run_with_scratch, specialised
from cwtorch_kernels.screen.reference import ACCEPTED, UNSURE, blank
from cwtorch_kernels.simd import LANES, absolute, bits, fma, ramp, splat, total, where, worse, worst

TILE = 256
INDICES = "int64:int64:1"


@inlined
def _pack(labelled: bool, role: int, box: Any, members: Any, keep: Any, witness: Any, packed: Any, offsets: Any) -> Any:
    """List the vectors that hold a role's audited pixels: an offset, weights and values each. Give their number."""
    (labels, labels_at), (flags, flags_at), (images, image, channels, height, width) = members, keep, witness
    size = 0
    for y in range(box[0], box[1]):
        for x in range(box[2], box[3], LANES):
            weight = fetch(labels, labels_at + y * width + x)
            live = (ramp(int32(x)) < box[3]) & (weight == role if labelled else weight > 0)
            live = live & (fetch(flags, flags_at + y * width + x) != 0) if flags_at >= 0 else live
            for c in range(channels if bits(live) else 0):
                offsets[size] = (c * height + y) * width + x
                store(packed, 2 * size * LANES, where(live, weight * 0 + 1 if labelled else weight, 0), LANES)
                store(packed, (2 * size + 1) * LANES, fetch(images, image + offsets[size]), LANES)
                size += 1
    return size


@inlined
def _add(squared: bool, largest: bool, pooled: Any, images: Any, start: int, part: Any) -> Any:
    """Pool one more packed vector against the candidate at `start`."""
    offset, weight, values = part
    gap = where(weight > 0, load(images, start + offset) - values, 0)
    if squared:
        return fma(gap * weight, gap, pooled)
    return worse(pooled, absolute(gap)) if largest else fma(absolute(gap), weight, pooled)


@inlined
def _total(largest: bool, pooled: Any) -> Any:
    return worst(pooled) if largest else total(pooled)


@inlined
def _all_over(a: Any, b: Any, c: Any, d: Any, limit: Any) -> Any:
    return (bits(a > limit) != 0) & (bits(b > limit) != 0) & (bits(c > limit) != 0) & (bits(d > limit) != 0)


@specialised
def _kernel(working: str, reals: str, member_spec: str, labelled: bool, loss: str) -> Callable[..., None]:
    real, squared, largest = getattr(np, working), loss == "rmse", loss == "max"

    def compare(
        start: int,
        stop: int,
        scratch: View,
        sizes: View,
        w: View,
        n: View,
        r: View,
        box_view: View,
        k: View,
        bars: View,
        turns: View,
        out: View,
    ) -> None:
        count, channels, height, width, candidates, roles, exceptions = sizes
        witnesses, images, members = buffer(w, reals), buffer(n, reals), buffer(r, member_spec)
        boxes, keep, limits = buffer(box_view, "int32:int64:1"), buffer(k, "uint8:int32:1"), buffer(bars, reals)
        order, states = buffer(turns, INDICES), buffer(out, "uint8:int64:1")
        packed, offsets = buffer(scratch, reals), buffer((scratch[1], 0), INDICES)
        alive, misses, doubts = (
            buffer((scratch[2], 0), INDICES),
            buffer((scratch[3], 0), INDICES),
            buffer((scratch[4], 0), INDICES),
        )
        errors = buffer((scratch[5], 0), reals)

        for first in range(0, candidates, TILE):
            for source in range(start, stop):
                for q in range(count):
                    left, row = 0, source * candidates
                    for j in range(first, first + TILE if first + TILE < candidates else candidates):
                        alive[left], misses[left], doubts[left] = j, 0, 0
                        left += states[row + j] != ACCEPTED
                    witness = witnesses, source * w[2] + q * w[3], channels, height, width

                    for turn in range(roles):
                        if left == 0:
                            break
                        role = order[source * roles + turn]
                        at, cell = source * box_view[2] + 4 * role, 2 * ((source * count + q) * roles + role)
                        box = boxes[at], boxes[at + 1], boxes[at + 2], boxes[at + 3]
                        own, kept = (
                            (members, source * r[2] + (0 if labelled else role * r[3])),
                            (keep, source * k[2] if k[0] else -1),
                        )
                        size = _pack(labelled, role, box, own, kept, witness, packed, offsets)
                        sure, possible, before, left = limits[cell], limits[cell + 1], left, 0
                        early = -1 if exceptions else size // 3  # if one miss is the end, part of a cell can tell
                        alive[before] = alive[before + 1] = alive[before + 2] = first  # they fill the last four
                        for i in range(0, before, 4):
                            a = b = c = d = splat(real(0))
                            starts = alive[i] * n[2], alive[i + 1] * n[2], alive[i + 2] * n[2], alive[i + 3] * n[2]
                            for v in range(size):
                                part = offsets[v], load(packed, 2 * v * LANES), load(packed, (2 * v + 1) * LANES)
                                a = _add(squared, largest, a, images, starts[0], part)
                                b = _add(squared, largest, b, images, starts[1], part)
                                c = _add(squared, largest, c, images, starts[2], part)
                                d = _add(squared, largest, d, images, starts[3], part)
                                if v == early and _all_over(a, b, c, d, possible):
                                    break
                            errors[i], errors[i + 1] = _total(largest, a), _total(largest, b)
                            errors[i + 2], errors[i + 3] = _total(largest, c), _total(largest, d)
                        for i in range(before):
                            error, missed = errors[i], misses[i] + (errors[i] > possible)
                            alive[left], misses[left], doubts[left] = alive[i], missed, doubts[i] + (error > sure)
                            left += (missed <= exceptions) & (error < np.inf)  # the list shrinks with no branch

                    for i in range(left):
                        states[row + alive[i]] = ACCEPTED if doubts[i] <= exceptions else UNSURE

    return compare


def screen(
    witnesses: Tensor,
    candidates: Tensor,
    members: Tensor,
    boxes: Tensor,
    keep: Tensor | None,
    limits: Tensor,
    order: Tensor,
    loss: str,
    exceptions: int,
) -> Tensor:
    states, working = blank(witnesses, candidates), witnesses.dtype
    sources, count, channels, height, width = witnesses.shape
    # A vector may overhang the last row, so the candidates get room after them.
    candidates = torch.nn.functional.pad(candidates.flatten(), (0, LANES))[:-LANES].view(candidates.shape)
    held = [
        None if each is None else each.contiguous()
        for each in (witnesses, candidates, members, boxes, keep, limits, order, states)
    ]
    kernel = _kernel(str(working)[6:], spec(working), spec(members.dtype, working), members.dim() == 3, loss)
    sizes = count, channels, height, width, len(candidates), boxes.shape[1], exceptions
    vectors, work = channels * height * (width // LANES + 1), witnesses.numel() * len(candidates) // 8
    scratch = 2 * vectors * LANES, vectors, *[TILE + 4] * 4
    run_with_scratch(kernel, sources, work, scratch, sizes, *(view(each, 3) for each in held))
    return states
