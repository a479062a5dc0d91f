"""The Triton kernels of the training loss. Each gives a value and its slopes in one launch."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.launch import Launcher, allocator, broadcast_strides
from cwtorch_kernels.loss import reference
from cwtorch_kernels.loss.reference import Sloped
from cwtorch_kernels.select.cuda_tables import (
    INF,
    MOST_ROLES,
    Table,
    count_roles,
    describe,
    is_allowed,
    magnitudes,
    own_pairs,
    read_cells,
    tile_for,
    witnesses_from,
)
from cwtorch_kernels.select.cuda_totals import NOTHING_TO_AUDIT, is_counted


@triton.jit
def _losses(
    grades: tl.tensor, reason: tl.tensor, counted: tl.tensor, steps: tl.tuple, pair: tl.tensor, pairs: int, hinge: float
) -> tuple[tl.tensor, tl.tensor]:
    """Each pair's loss, and whether it counts."""
    b = tl.minimum(pair, pairs - 1).to(tl.int64)
    counts = is_counted(counted, steps[2], b, pair < pairs) & (tl.load(reason + b * steps[1][0]) != NOTHING_TO_AUDIT)
    grade = tl.load(grades + b * steps[0][0])
    excess = tl.maximum(grade - tl.full((), hinge, grade.dtype), 0)
    return tl.where(counts, tl.where(grade < INF, excess, float("nan")), 0), counts


@triton.jit(do_not_specialize=["pairs"])
def reduce_pairs(
    grades: tl.tensor,
    reason: tl.tensor,
    counted: tl.tensor,
    value: tl.tensor,
    slopes: tl.tensor,
    steps: tl.tuple,
    pairs: int,
    hinge: tl.float64,
    REDUCTION: tl.constexpr,
    BB: tl.constexpr,
) -> None:
    """One program takes the whole batch, so the order of the sum is fixed."""
    real: tl.constexpr = grades.dtype.element_ty
    lane, divisor = tl.arange(0, BB), tl.full((), 1, tl.float64)
    if REDUCTION != "none":
        total, number = tl.zeros((BB,), tl.float64), tl.zeros((BB,), tl.int32)
        for first in range(0, pairs, BB):
            losses, counts = _losses(grades, reason, counted, steps, first + lane, pairs, hinge)
            total, number = total + losses.to(tl.float64), number + counts.to(tl.int32)
        if REDUCTION == "mean":
            divisor = tl.maximum(tl.sum(number), 1).to(tl.float64)
        tl.store(value, (tl.sum(total) / divisor).to(real))
    for start in range(0, pairs, BB):
        pair = start + lane
        own = _losses(grades, reason, counted, steps, pair, pairs, hinge)[0]
        tl.store(slopes + pair, tl.where(own > 0, (1 / divisor).to(real), 0), pair < pairs)
        if REDUCTION == "none":
            tl.store(value + pair, own, pair < pairs)


def prepare_reduce_grades(
    grades: Tensor, reason: Tensor, counted: Tensor | None, *, hinge: float, reduction: str
) -> Callable[..., Sloped]:
    steps = tuple(map(broadcast_strides, (grades, reason, counted)))
    reduce = Launcher(
        reduce_pairs,
        (1,),
        steps=steps,
        pairs=len(grades),
        hinge=float(hinge),
        REDUCTION=reduction,
        BB=1024,
        num_warps=8,
    )
    new_value, new_slopes = (
        allocator(each, each.shape) for each in reference.allocate_reduced(grades, reduction=reduction)
    )

    def launch(grades: Tensor, reason: Tensor, counted: Tensor | None) -> Sloped:
        value, slopes = new_value(), new_slopes()
        reduce(grades, reason, counted, value, slopes)
        return Sloped(value, slopes)

    return launch


@triton.jit
def _soft_maxima(
    table: tl.tuple, steps: tl.tuple, b: tl.tensor, q: tl.tensor, role: tl.tensor, roles: int, temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each witness's largest cost, infinite if it is no candidate; and its soft maximum's slopes and shortfall.

    The soft maximum is the largest cost − τ log(shortfall). Kept apart, they lose nothing to rounding at a small τ.
    """
    costs, active = read_cells(table, steps, b, q, role, roles)
    number = count_roles(active).to(costs.dtype)
    usable = (tl.max(magnitudes(costs), 2, keep_dims=True) < INF) & (number > 0) & is_allowed(table, steps, b, q)
    costs = tl.where(usable, costs, 0)
    largest = tl.max(tl.where(active, costs, -INF), 2, keep_dims=True)
    weights = tl.where(active & usable, tl.exp(tl.minimum(costs - largest, 0) / temperature), 0)
    total = tl.maximum(tl.sum(weights, 2, keep_dims=True), 1)
    return tl.where(usable, largest, INF), weights / total, tl.where(total == number, 1, number / total)


@triton.jit
def _weight(largest: tl.tensor, shortfall: tl.tensor, least: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """A witness's weight in the soft minimum, before the weights are normalised."""
    return tl.exp(tl.where(largest < INF, least - largest, -INF) / temperature) * shortfall


@triton.jit(do_not_specialize=["pairs", "count", "bands"])
def smooth_pairs(
    table: tl.tuple,
    value: tl.tensor,
    slopes: tl.tensor,
    steps: tl.tuple,
    pairs: int,
    count: int,
    roles: int,
    bands: int,
    temperature: tl.float64,
    BB: tl.constexpr,
    BQ: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    real: tl.constexpr = value.dtype.element_ty
    b, exists = own_pairs(pairs, BB)
    role, tau = tl.arange(0, BM)[None, None, :], tl.full((), temperature, real)
    grades = tl.full((BB, BQ, 1), INF, real)
    for first in range(0, count, BQ):
        q = witnesses_from(first, count, BQ)[0]
        grades = tl.minimum(grades, _soft_maxima(table, steps, b, q, role, roles, tau)[0])
    least = tl.min(grades, 1, keep_dims=True)

    weights, candidates = tl.zeros((BB, BQ, 1), real), tl.zeros((BB, BQ, 1), real)
    for first in range(0, count, BQ):
        q, present = witnesses_from(first, count, BQ)
        largest, _, shortfall = _soft_maxima(table, steps, b, q, role, roles, tau)
        weights += tl.where(present, _weight(largest, shortfall, least, tau), 0)
        candidates += (present & (largest < INF)).to(real)
    total = tl.maximum(tl.sum(weights, 1, keep_dims=True), 1)
    number = tl.maximum(tl.sum(candidates, 1, keep_dims=True), 1)
    tl.store(value + b, least - tau * (tl.log(total) - tl.log(number)), exists)

    for first in range(0, count, BQ):
        q, present = witnesses_from(first, count, BQ)
        largest, by_role, shortfall = _soft_maxima(table, steps, b, q, role, roles, tau)
        by_witness = _weight(largest, shortfall, least, tau) / total
        tl.store(slopes + (b * count + q) * roles + role, by_witness * by_role, exists & present & (role < roles))


def prepare_smooth_grades(
    costs: Tensor, support: Tensor | None, candidates: Tensor | None, *, exceptions: int, temperature: float
) -> Callable[..., Sloped]:
    if exceptions or costs.shape[2] > MOST_ROLES:
        return partial(torch.no_grad()(reference.smooth_grades), exceptions=exceptions, temperature=temperature)
    tile = tile_for(costs)
    smooth = Launcher(
        smooth_pairs,
        (triton.cdiv(len(costs), tile["BB"]),),
        pairs=len(costs),
        temperature=float(temperature),
        **describe(Table(costs, support, allowed=candidates)),
        **tile,
    )
    new_value, new_slopes = allocator(costs, costs.shape[:1]), allocator(costs, costs.shape)

    def launch(costs: Tensor, support: Tensor | None, candidates: Tensor | None) -> Sloped:
        value, slopes = new_value(), new_slopes()
        smooth(Table(costs, support, allowed=candidates), value, slopes)
        return Sloped(value, slopes)

    return launch
