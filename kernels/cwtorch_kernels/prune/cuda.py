"""The Triton kernel that plans a round of pruning. A program reads its pair's table to find leaders, then to plan.

It follows `reference.plan_round`, with the same names, in the tiles of `select/cuda_tables.py`.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.launch import Launcher, allocator, broadcast_strides
from cwtorch_kernels.prune import reference
from cwtorch_kernels.prune.reference import Round
from cwtorch_kernels.select.cuda_tables import (
    INF,
    MOST_ROLES,
    Table,
    any_of,
    count_roles,
    describe,
    exceptions_argument,
    first_least,
    is_allowed,
    is_negative,
    lower,
    magnitudes,
    offsets,
    own_pairs,
    read_cells,
    tile_for,
    tolerant,
    usable_witnesses,
    witnesses_from,
)

LOG_CAUTION, ALIKE = tl.constexpr(math.log2(reference.CAUTION)), tl.constexpr(reference.ALIKE)


@triton.jit
def _read(
    table: tl.tuple,
    steps: tl.tuple,
    read: tl.tensor,
    read_steps: tl.tuple,
    cells: tl.tuple,
    roles: int,
    bands: int,
    exceptions: tl.tensor,
    PROBE_STEP: tl.constexpr,
    POWER: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Bounds, estimates and row steps of the `cells`, flags on the negative ones, and the sound and asked witnesses."""
    b, q, role = cells
    costs, active = read_cells(table, steps, b, q, role, roles)
    usable = usable_witnesses(table, steps, b, q, count_roles(active), exceptions, bands)[0]
    bounds = tl.where(usable, magnitudes(costs), INF)
    if read is None:
        step = tl.where(role < roles, tl.full(bounds.shape, PROBE_STEP, tl.int32), 1)
    else:
        step = tl.load(read + offsets(read_steps, b, q, role), role < roles, other=1).to(tl.int32)
    estimates = tl.where(step == 1, bounds, bounds * tl.exp2(tl.log2(step.to(tl.float32)) / POWER))
    sound = tl.max(bounds, 2, keep_dims=True) < INF
    return bounds, estimates, step, is_negative(costs), sound, sound & is_allowed(table, steps, b, q)


@triton.jit
def _grade_rivals(
    among: tl.tensor, proved: tl.tensor, q: tl.tensor, bar: tl.tensor, leader: tl.tensor, LAST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The witnesses to read in full, and the bar that each rival's worst cells must exceed, or −1."""
    rivals = among & tl.where(q <= leader, proved <= bar, proved < bar)
    return rivals if LAST else among & (q == leader), tl.where(rivals, bar, -1)


@triton.jit(do_not_specialize=["pairs", "count", "bands", "exceptions"])
def plan_pairs(
    table: tl.tuple,
    read: tl.tensor,
    row_steps: tl.tensor,
    now_read: tl.tensor,
    steps: tl.tuple,
    read_steps: tl.tuple,
    pairs: int,
    count: int,
    roles: int,
    bands: int,
    exceptions: tl.tensor,
    threshold: tl.float64,
    PROBE_STEP: tl.constexpr,
    POWER: tl.constexpr,
    DIAGNOSTICS: tl.constexpr,
    LAST: tl.constexpr,
    BB: tl.constexpr,
    BQ: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    tl.static_assert(BB == 1)
    real: tl.constexpr = table.costs.dtype.element_ty
    b, role, limit = own_pairs(pairs, BB)[0], tl.arange(0, BM)[None, None, :], tl.full((), threshold, real)

    grades, leaders = tl.full((1, BQ, 1), INF, real), tl.zeros((1, BQ, 1), tl.int32)
    asked_grades, asked_leaders, repairs, repair_leaders = grades, leaders, leaders + roles + 1, leaders
    ceilings, floor_leaders = tl.full((1, 1, BM), INF, real), tl.zeros((1, 1, BM), tl.int32)
    floors, negative = ceilings, tl.zeros((1, BQ, 1), tl.int1)
    for first in range(0, count, BQ):
        q = witnesses_from(first, count, BQ)[0]
        bounds, estimates, step, below, sound, asked = _read(
            table, steps, read, read_steps, (b, q, role), roles, bands, exceptions, PROBE_STEP, POWER
        )
        negative |= any_of(below, 2)
        trusted = ~any_of(step != 1, 2) if LAST else sound
        likely = tolerant(estimates, exceptions)
        grades, leaders = lower(grades, leaders, tl.where(sound & trusted, likely, INF), q)
        asked_grades, asked_leaders = lower(asked_grades, asked_leaders, tl.where(asked & trusted, likely, INF), q)
        if DIAGNOSTICS:
            over = tl.where(asked & trusted, count_roles(estimates > limit), roles + 1)
            repairs, repair_leaders = lower(repairs, repair_leaders, over, q)
            ceilings = tl.minimum(ceilings, tl.min(tl.where(step == 1, bounds, INF), 1, keep_dims=True))
            least, holder = first_least(bounds if LAST else estimates, q)
            floors, floor_leaders = lower(floors, floor_leaders, least, holder)
    grade, leader = first_least(grades, leaders)
    asked_grade, asked_leader = first_least(asked_grades, asked_leaders)
    fewest, repair_leader = first_least(repairs, repair_leaders)
    local, out_of_range = tolerant(floors, exceptions), any_of(negative, 1)

    for start in range(0, count, BQ):
        q, exists = witnesses_from(start, count, BQ)
        bounds, estimates, step, _, sound, asked = _read(
            table, steps, read, read_steps, (b, q, role), roles, bands, exceptions, PROBE_STEP, POWER
        )
        proved = tolerant(bounds, exceptions)
        whole, bar = _grade_rivals(sound, proved, q, grade, leader, LAST)
        asked_whole, asked_bar = _grade_rivals(asked, proved, q, asked_grade, asked_leader, LAST)
        in_full = tl.broadcast_to(whole | asked_whole, bounds.shape)
        if DIAGNOSTICS:
            rivals = asked & (count_roles(bounds > limit) < fewest)
            if LAST:
                in_full |= rivals | ((ceilings > local) & (bounds < ceilings))
            else:
                in_full |= (asked & (q == repair_leader)) | ((ceilings >= local) & (q == floor_leaders))

        asking = tl.zeros(bounds.shape, tl.int32)
        if not LAST:
            likely, mean = tolerant(estimates, exceptions), tl.sum(estimates, 2, keep_dims=True) / roles
            in_full |= sound & (likely < tl.minimum(mean, grade) * ALIKE)
            bars = tl.where(estimates >= likely, tl.maximum(bar, asked_bar), -1)
            if DIAGNOSTICS:
                spared = tl.maximum(tl.minimum(tl.max(fewest), roles) - 1, 0)
                bars = tl.where(rivals & (estimates >= tolerant(estimates, spared)), tl.maximum(bars, limit), bars)
                bars = tl.where((floors >= local) & (ceilings < INF), tl.maximum(bars, floors), bars)
            doublings = POWER * tl.log2(estimates.to(tl.float32) / bars.to(tl.float32)) - LOG_CAUTION
            doublings = tl.minimum(tl.where(doublings > 0, doublings, 0), 7).to(tl.int32)
            asking = tl.where(bounds <= bars, tl.minimum((asking + 1) << doublings, step // 2), 0)
        asking = tl.where((step == 1) | (bounds == INF) | out_of_range, 0, tl.where(in_full, 1, asking))
        place, inside = (b * count + q) * roles + role, exists & (role < roles)
        tl.store(row_steps + place, asking.to(tl.uint8), inside)
        tl.store(now_read + place, tl.where(asking > 0, asking, step).to(tl.uint8), inside)


def prepare_plan_round(
    table: Tensor,
    read: Tensor | None,
    *scope: Tensor | None,
    loss: str,
    probe_step: int,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
    last: bool,
) -> Callable[..., Round]:
    if table.shape[2] > MOST_ROLES:
        decision: dict[str, Any] = {"threshold": threshold, "exceptions": exceptions, "diagnostics": diagnostics}
        return partial(reference.plan_round, loss=loss, probe_step=probe_step, last=last, **decision)
    plan = Launcher(
        plan_pairs,
        (len(table),),
        read_steps=broadcast_strides(read),
        pairs=len(table),
        exceptions=exceptions_argument(exceptions),
        threshold=float(threshold),
        PROBE_STEP=probe_step if read is None else None,
        POWER=reference.POWERS[loss],
        DIAGNOSTICS=diagnostics,
        LAST=last,
        **describe(Table(table, *scope)),
        **tile_for(table, one_pair=True),
    )
    new_steps = allocator(table, table.shape, torch.uint8)

    def launch(table: Tensor, read: Tensor | None, *scope: Tensor | None) -> Round:
        row_steps, now_read = new_steps(), new_steps()
        plan(Table(table, *scope), read, row_steps, now_read)
        return Round(row_steps, now_read)

    return launch
