"""How Triton kernels read a table of costs: the pieces that selection, pruning and the smoothed loss share.

A tile is BB pairs × BQ witnesses × BM roles, and every value in a kernel has those three axes, some of size 1. Pairs
and witnesses past the end are clamped, so the last one is repeated. That changes no minimum, and needs no mask.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.launch import broadcast_strides

MOST_ROLES = 4096
"""A tile holds whole rows of up to this many roles."""
WARP_CELLS, TILE_CELLS = 256, 2048
PAIRS_A_WITNESS = 128
"""With this many times more pairs than witnesses, a program takes many pairs and one witness at a time."""
MOST_PEELED = tl.constexpr(15)
"""Peeling takes two reductions for each exception, and bisection one for each bit."""
INF = tl.constexpr(float("inf"))


class Table(NamedTuple):
    """The tensors that `reference.select_witness` describes, or their strides."""

    costs: Any
    support: Any = None
    pixels: Any = None
    least_pixels: Any = None
    allowed: Any = None


def describe(table: Table) -> dict[str, Any]:
    """The arguments by which every kernel here knows its table."""
    _, count, roles = table.costs.shape
    bands = 0 if table.pixels is None else table.pixels.shape[2]
    return {"steps": Table(*map(broadcast_strides, table)), "count": count, "roles": roles, "bands": bands}


def exceptions_argument(exceptions: int) -> Any:
    """With none, a constant, which leaves out the code for order statistics. All other numbers share one kernel."""
    return exceptions or tl.constexpr(0)


def tile_for(costs: Tensor, *, one_pair: bool = False) -> dict[str, int]:
    """BB, BQ, BM and `num_warps`, for rows of at most `MOST_ROLES`."""
    pairs, count, roles = costs.shape
    across = max(triton.next_power_of_2(roles), 8)
    wide = 2 if costs.dtype == torch.float64 else 1  # registers for a value
    if pairs >= PAIRS_A_WITNESS * count and not one_pair:  # within one warp, a reduction needs no shared memory
        together, down = max(WARP_CELLS // wide // across, 1), 1
    else:
        together, down = 1, max(min(triton.next_power_of_2(count), TILE_CELLS // wide // across), 1)
    warps = min(max(together * down * across * wide // WARP_CELLS, 1), 16)
    return {"BB": together, "BQ": down, "BM": across, "num_warps": warps}


@triton.jit
def own_pairs(pairs: int, BB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's pairs, clamped, and which of them exist."""
    pair = tl.program_id(0).to(tl.int64) * BB + tl.arange(0, BB)[:, None, None]
    return tl.minimum(pair, pairs - 1), pair < pairs


@triton.jit
def witnesses_from(first: int, count: int, BQ: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """BQ witnesses, clamped, and which of them exist."""
    q = first + tl.arange(0, BQ)[None, :, None]
    return tl.minimum(q, count - 1), q < count


@triton.jit
def offsets(steps: tl.tuple, b: tl.tensor, q: tl.tensor, role: tl.tensor) -> tl.tensor:
    return b * steps[0] + q.to(tl.int64) * steps[1] + role.to(tl.int64) * steps[2]


@triton.jit
def any_of(flags: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(flags.to(tl.int32), AXIS, keep_dims=True) > 0


@triton.jit
def count_roles(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32), 2, keep_dims=True)


@triton.jit
def active_cells(
    table: tl.tuple, steps: tl.tuple, b: tl.tensor, q: tl.tensor, role: tl.tensor, roles: int
) -> tl.tensor:
    active = role < roles
    if table.support is not None:
        active = tl.load(table.support + offsets(steps.support, b, q, role), active, other=0) > 0
    return active


@triton.jit
def read_cells(
    table: tl.tuple, steps: tl.tuple, b: tl.tensor, q: tl.tensor, role: tl.tensor, roles: int
) -> tuple[tl.tensor, tl.tensor]:
    """Costs, with 0 where a cell is inactive or past the last role; and the active cells."""
    active = active_cells(table, steps, b, q, role, roles)
    costs = tl.load(table.costs + offsets(steps.costs, b, q, role), role < roles, other=0)
    if table.support is not None:
        costs = tl.where(active, costs, 0)
    return costs, active


@triton.jit
def magnitudes(costs: tl.tensor) -> tl.tensor:
    """Infinite where a cost is not finite. A negative cost makes its pair invalid, so its sign can go."""
    return tl.where(tl.abs(costs) < INF, tl.abs(costs), INF)


@triton.jit
def is_negative(costs: tl.tensor) -> tl.tensor:
    return (costs < 0) & (costs > -INF)


@triton.jit
def is_allowed(table: tl.tuple, steps: tl.tuple, b: tl.tensor, q: tl.tensor) -> tl.tensor:
    if table.allowed is None:
        allowed = tl.full((b.shape[0], q.shape[1], 1), True, tl.int1)
    else:
        allowed = tl.load(table.allowed + b * steps.allowed[0] + q.to(tl.int64) * steps.allowed[1]) != 0
    return allowed


@triton.jit
def usable_witnesses(
    table: tl.tuple,
    steps: tl.tuple,
    b: tl.tensor,
    q: tl.tensor,
    active_roles: tl.tensor,
    exceptions: tl.tensor,
    bands: int,
) -> tuple[tl.tensor, tl.tensor]:
    """As in the reference; and each witness's audited pixels, or 0 if they were not counted."""
    seen = tl.zeros((b.shape[0], q.shape[1], 1), tl.int32)
    usable = seen == 0
    if table.support is not None:
        usable = active_roles > exceptions
    if table.pixels is not None:
        for first in range(0, bands, 4):
            band = first + tl.arange(0, 4)[None, None, :]
            counts = tl.load(table.pixels + offsets(steps.pixels, b, q, band), band < bands, other=0)
            seen += tl.sum(counts, 2, keep_dims=True)
        if table.least_pixels is not None:
            usable &= seen >= tl.load(table.least_pixels + b * steps.least_pixels[0])
    return usable, seen


@triton.jit
def tolerant(values: tl.tensor, exceptions: tl.tensor) -> tl.tensor:
    """The (s+1)-th largest of each row of `magnitudes`."""
    found = tl.max(values, 2, keep_dims=True)
    if exceptions <= MOST_PEELED:
        for _ in range(exceptions):
            below = tl.max(tl.where(values < found, values, 0), 2, keep_dims=True)
            found = tl.where(count_roles(values >= found) > exceptions, found, below)
    else:  # numbers that are not negative have the order of their bits
        word: tl.constexpr = tl.int64 if values.dtype == tl.float64 else tl.int32
        keys, key = values.to(word, bitcast=True), tl.zeros(found.shape, word)
        bit = tl.full((), 1 << (word.primitive_bitwidth - 2), word)
        for _ in range(word.primitive_bitwidth - 1):
            key = tl.where(count_roles(keys >= (key | bit)) > exceptions, key | bit, key)
            bit >>= 1
        found = key.to(values.dtype, bitcast=True)
    return found


@triton.jit
def lower(least: tl.tensor, index: tl.tensor, values: tl.tensor, q: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A running minimum in each place of a tile, and the first witness that had it."""
    return tl.minimum(least, values), tl.where(values < least, q, index)


@triton.jit
def first_least(least: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What `lower` has kept, over a tile's witnesses."""
    best = tl.min(least, 1, keep_dims=True)
    return best, tl.min(tl.where(least == best, index, 2**31 - 1), 1, keep_dims=True)
