"""The Triton kernels for `certify`: one ranks each witness's costs, and one decides each pair.

Costs are not negative, so they are compared as the integers that their bits spell, with infinity and then NaN on top.
"""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.certify.reference import Fields, allocate
from cwtorch_kernels.dispatch import strides

TILE = 2048
SOUND = tl.constexpr(2**31 - 1)
"""In place of the first role whose cost is not finite, where there is none."""


@triton.jit
def _tile(
    rows: tl.tensor, wanted: tl.tensor, active: tl.tensor, start: int, roles: int, BM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The signed keys of BM roles in each `wanted` row, 0 where a role is inactive; the roles; and the active ones."""
    role = (start + tl.arange(0, BM))[None, :]
    live = role < roles
    keys = tl.load(rows[:, None] + role, wanted[:, None] & live, other=0)
    if active is not None:
        live = live & (tl.load(active + role, live, other=0) != 0)
    return tl.where(live, keys, 0), role, live


@triton.jit
def _magnitude(keys: tl.tensor) -> tl.tensor:
    return keys & (2 ** (keys.dtype.primitive_bitwidth - 1) - 1)


@triton.jit
def _largest(
    rows: tl.tensor, wanted: tl.tensor, active: tl.tensor, roles: int, rank: int, high: tl.tensor, BM: tl.constexpr
) -> tl.tensor:
    """The `rank`-th largest key of each row, whose maximum is `high`: peel near the top, bisect elsewhere."""
    low, above = tl.zeros_like(high), tl.zeros_like(high).to(tl.int32)
    pending = wanted & (low < high) & (rank > above + 1)
    while tl.max(pending.to(tl.int32)) > 0:
        pivot = tl.where(rank - above <= 8, high, high - (high - low) // 2)
        reached, under, over = tl.zeros_like(above), tl.zeros_like(high), high
        for start in range(0, roles, BM):
            keys = _magnitude(_tile(rows, pending, active, start, roles, BM)[0])
            passes = keys >= pivot[:, None]
            reached += tl.sum(passes.to(tl.int32), 1)
            under = tl.maximum(under, tl.max(tl.where(passes, 0, keys), 1))
            over = tl.minimum(over, tl.min(tl.where(passes, keys, high[:, None]), 1))
        low = tl.where(pending & (reached >= rank), over, low)
        high = tl.where(pending & (reached <= rank), tl.where(reached == rank, over, under), high)
        above = tl.where(pending & (reached < rank), reached, above)
        pending = pending & (low < high) & (rank > above + 1)
    return high


@triton.jit(do_not_specialize=["threshold", "rank"])
def rank_witnesses(
    costs: tl.tensor,
    active: tl.tensor,
    active_stride: int,
    notes: tl.tensor,
    floors: tl.tensor,
    threshold: tl.int64,
    rank: int,
    count: int,
    roles: int,
    INFINITY: tl.constexpr,
    BQ: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    """`notes` (B,Q,4) gets a witness's grade, blocked roles, first broken role, and whether a cost is negative.

    `floors` (B,groups,M) gets each role's least finite cost within a group of BQ witnesses.
    """
    program, groups = tl.program_id(0).to(tl.int64), tl.cdiv(count, BQ)
    b, q = program // groups, program % groups * BQ + tl.arange(0, BQ)
    threshold = threshold.to(costs.dtype.element_ty)
    rows, exists = costs + (b * count + q) * roles, q < count
    if active is not None:
        active += b * active_stride
    high = tl.zeros((BQ,), costs.dtype.element_ty)
    blocked, negative, broken = tl.zeros((BQ,), tl.int32), tl.zeros((BQ,), tl.int32), tl.full((BQ,), SOUND, tl.int32)
    for start in range(0, roles, BM):
        signed, role, _ = _tile(rows, exists, active, start, roles, BM)
        keys = _magnitude(signed)
        high = tl.maximum(high, tl.max(keys, 1))
        blocked += tl.sum((keys > threshold).to(tl.int32), 1)
        broken = tl.minimum(broken, tl.min(tl.where(keys < INFINITY, SOUND, role), 1))
        negative |= tl.max(((signed < 0) & (keys > 0) & (keys < INFINITY)).to(tl.int32), 1)
        if floors is not None:
            least = tl.min(tl.where(exists[:, None] & (keys < INFINITY), keys, INFINITY), 0, keep_dims=True)
            tl.store(floors + program * roles + role, least, role < roles)
    grade = _largest(rows, exists & (broken == SOUND), active, roles, rank, high, BM)
    note = notes + 4 * (b * count + q)
    tl.store(note, tl.minimum(grade, INFINITY), exists)
    tl.store(note + 1, blocked, exists)
    tl.store(note + 2, broken, exists)
    tl.store(note + 3, negative, exists)


@triton.jit
def _notes(
    notes: tl.tensor, allowed: tl.tensor, start: int, count: int, BQ: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    q = start + tl.arange(0, BQ)
    exists = q < count
    asked = exists
    if allowed is not None:
        asked = exists & (tl.load(allowed + q, exists, other=0) != 0)
    return notes + 4 * q, q, exists, asked


@triton.jit
def _better(best: tl.tensor, index: tl.tensor, grades: tl.tensor, start: int) -> tuple[tl.tensor, tl.tensor]:
    least, where = tl.min(grades, 0, return_indices=True, return_indices_tie_break_left=True)
    return tl.minimum(least, best), tl.where(least < best, start + where, index)


@triton.jit(do_not_specialize=["threshold", "rank"])
def decide_pairs(
    costs: tl.tensor,
    allowed: tl.tensor,
    allowed_stride: int,
    active: tl.tensor,
    active_stride: int,
    veto: tl.tensor,
    notes: tl.tensor,
    floors: tl.tensor,
    out: tl.tuple,
    threshold: tl.int64,
    rank: int,
    count: int,
    roles: int,
    INFINITY: tl.constexpr,
    BQ: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    """One program fills every field of one pair. `floors` is (B,M) by now, and the certificate is cleared."""
    b = tl.program_id(0).to(tl.int64)
    costs, notes, one = costs + b * count * roles, notes + 4 * b * count, tl.arange(0, 1)
    if allowed is not None:
        allowed += b * allowed_stride
    threshold = threshold.to(costs.dtype.element_ty)
    infinity = tl.full((), INFINITY, costs.dtype.element_ty)
    grade, requested, repair = infinity, infinity, tl.zeros_like(infinity) + roles
    witness, chosen, faults = tl.zeros((), tl.int32), tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for start in range(0, count, BQ):
        note, _, exists, asked = _notes(notes, allowed, start, count, BQ)
        grades = tl.load(note, exists, other=INFINITY)
        grade, witness = _better(grade, witness, grades, start)
        requested, chosen = _better(requested, chosen, tl.where(asked, grades, infinity), start)
        repair = tl.minimum(repair, tl.min(tl.load(note + 1, asked & (grades < infinity), other=roles)))
        faults |= tl.max(tl.load(note + 3, exists, other=0)).to(tl.int32)
    valid = (faults == 0) & (grade < infinity)
    if veto is not None:
        valid = valid & (tl.load(veto + b) == 0)
    if active is not None:
        active += b * active_stride
        present = tl.zeros((), tl.int32)
        for start in range(0, roles, BM):
            present += tl.sum(_tile(costs + one, one < 0, active, start, roles, BM)[2].to(tl.int32))
        valid = valid & (present >= rank)
    requested, chosen = tl.where(valid, requested, infinity), tl.where(valid, chosen, 0)
    tl.store(out[0] + b, tl.where(valid, grade, infinity))
    tl.store(out[1] + b, tl.where(valid, witness, 0))
    tl.store(out[2] + b, requested)
    tl.store(out[3] + b, chosen)
    tl.store(out[4] + b, (requested <= threshold) & (requested < infinity))
    tl.store(out[6] + b, valid)

    proof = out[5] + b * roles
    for first in range(0, count, BQ):
        note, q, exists, asked = _notes(notes, allowed, first, count, BQ)
        broken = tl.load(note + 2, exists, other=SOUND)
        tl.store(proof + broken, True, asked & (broken != SOUND))
        missing = tl.where(asked & (broken == SOUND) & (requested < infinity), rank, 0)
        scanned = 0
        while (scanned < roles) & (tl.max(missing) > 0):
            keys, role, live = _tile(costs + q.to(tl.int64) * roles, missing > 0, active, scanned, roles, BM)
            hits = (live & (_magnitude(keys) >= requested)).to(tl.int32)
            hits = tl.where(tl.cumsum(hits, 1) <= missing[:, None], hits, 0)
            tl.store(proof + role, True, tl.max(hits, 0, keep_dims=True) > 0)
            missing -= tl.sum(hits, 1)
            scanned += BM

    if floors is not None:
        least, high = floors + b * roles + one, tl.zeros((1,), costs.dtype.element_ty)
        for start in range(0, roles, BM):
            high = tl.maximum(high, tl.max(_tile(least, one == 0, active, start, roles, BM)[0], 1))
            row, place, _live = _tile(costs + chosen.to(tl.int64) * roles + one, one == 0, active, start, roles, BM)
            tl.store(out[9] + b * roles + place, (_magnitude(row) > threshold) & (requested < infinity), place < roles)
        tl.store(out[7] + b + one, tl.where(valid, _largest(least, one == 0, active, roles, rank, high, BM), infinity))
        tl.store(out[8] + b, tl.where(valid, repair, roles))


def _key(value: float, wide: bool) -> int:
    """The bits of a non-negative number, once it is rounded to the costs' dtype."""
    if not wide and value > torch.finfo(torch.float32).max:
        value = torch.inf
    return int.from_bytes(struct.pack("<d" if wide else "<f", abs(value)), "little")


def certify(
    costs: Tensor,
    allowed: Tensor | None,
    active: Tensor | None,
    veto: Tensor | None,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
) -> Fields:
    pairs, count, roles = costs.shape
    fields = allocate(costs, diagnostics)
    if not pairs:
        return fields
    wide = costs.dtype == torch.float64
    word = torch.int64 if wide else torch.int32
    keys = costs.contiguous().view(word)
    allowed, active, veto = (None if each is None else each.contiguous() for each in (allowed, active, veto))
    across = min(max(triton.next_power_of_2(roles), 8), TILE // 4)
    group = min(triton.next_power_of_2(count), TILE // across)
    groups = triton.cdiv(count, group)
    notes, floors = keys.new_empty(pairs, count, 4), keys.new_empty(pairs, groups, roles) if diagnostics else None
    activity, sizes = (active, strides(active, 2)[0]), (_key(threshold, wide), exceptions + 1, count, roles)
    options = {"INFINITY": _key(torch.inf, wide), "BQ": group, "BM": across, "num_warps": max(group * across // 256, 1)}
    options["maxnreg"] = 128  # left to itself, the assembler spills to stay within 64

    rank_witnesses[(pairs * groups,)](keys, *activity, notes, floors, *sizes, **options)
    floors = floors.amin(1) if floors is not None and groups > 1 else floors
    fields[5].zero_()
    out = tuple(
        field.view(word) if field.is_floating_point() else field for field in fields[: 10 if diagnostics else 7]
    )
    decide_pairs[(pairs,)](
        keys, allowed, strides(allowed, 2)[0], *activity, veto, notes, floors, out, *sizes, **options
    )
    return fields
