"""A metric's totals in Triton. Each program sums its own pairs, and adds the result atomically."""

import triton
import triton.language as tl

from cwtorch_kernels.select import fields
from cwtorch_kernels.select.cuda_tables import INF, own_pairs

NOTHING_TO_AUDIT, SUMS = tl.constexpr(fields.NOTHING_TO_AUDIT), tl.constexpr(len(fields.TOTALS))


@triton.jit
def is_counted(counted: tl.tensor, steps: tl.tuple, b: tl.tensor, exists: tl.tensor) -> tl.tensor:
    if counted is not None:
        exists &= tl.load(counted + b * steps[0]) != 0
    return exists


@triton.jit
def add_results(
    totals: tl.tensor, steps: tl.tuple, counted: tl.tensor, results: tl.tuple, threshold: tl.tensor
) -> None:
    """Add to `fields.TOTALS`, in their order."""
    reason, grade, requested, local, repair = results
    empty, solved, fits = reason == NOTHING_TO_AUDIT, requested < INF, local <= threshold
    terms = ~empty, solved, requested <= threshold, fits, fits & (grade > threshold), grade, requested, repair, empty
    column, sums = tl.arange(0, 16), tl.zeros((16,), tl.float64)
    for at in tl.static_range(SUMS):
        added = counted if at == 0 or at == SUMS - 1 else counted & solved
        sums = tl.where(column == at, tl.sum(tl.where(added, terms[at].to(tl.float64), 0)), sums)
    tl.atomic_add(totals + column * steps[0], sums, (column < SUMS) & (sums != 0), sem="relaxed")


@triton.jit
def add_blocked(totals: tl.tensor, steps: tl.tuple, blocked: tl.tensor, role: tl.tensor, roles: int) -> None:
    sums = tl.sum(blocked.to(tl.int32), 0, keep_dims=True)
    tl.atomic_add(totals + (role + SUMS) * steps[0], sums.to(tl.float64), (role < roles) & (sums > 0), sem="relaxed")


@triton.jit(do_not_specialize=["pairs"])
def add_pairs(
    totals: tl.tensor,
    counted: tl.tensor,
    reason: tl.tensor,
    grade: tl.tensor,
    requested: tl.tensor,
    local: tl.tensor,
    repair: tl.tensor,
    blocked: tl.tensor,
    steps: tl.tuple,
    pairs: int,
    roles: int,
    threshold: tl.float64,
    BB: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    """`steps` holds the strides of each tensor in turn. The grid is tiles of pairs × tiles of roles."""
    b, exists = own_pairs(pairs, BB)
    role = tl.program_id(1) * BM + tl.arange(0, BM)[None, None, :]
    added = is_counted(counted, steps[1], b, exists)
    if tl.program_id(1) == 0:
        results = (
            tl.load(reason + b * steps[2][0]),
            tl.load(grade + b * steps[3][0]),
            tl.load(requested + b * steps[4][0]),
            tl.load(local + b * steps[5][0]),
            tl.load(repair + b * steps[6][0]),
        )
        add_results(totals, steps[0], added, results, tl.full((), threshold, grade.dtype.element_ty))
    flags = tl.load(blocked + b * steps[7][0] + role.to(tl.int64) * steps[7][1], role < roles, other=0)
    add_blocked(totals, steps[0], added & (flags != 0), role, roles)
