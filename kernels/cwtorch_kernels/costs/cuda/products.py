"""The kernel for label maps and masks: the pixels' errors times the roles' weights, on tensor cores.

It reads the images once, however the roles lie. Each factor is cut into three bfloat16 pieces, which keep all of
float32's digits.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from cwtorch_kernels.costs.cuda import pixels, table
from cwtorch_kernels.costs.cuda.job import Data, Job, Plan, Sizes, power, target

SHARE = 1 << 10
"""Pixels that one program takes, unless that makes more than MOST_SPLITS."""
MOST_SPLITS = 128
PIXELS, MOST_ROLES = 32, 64
"""Of one product."""
INFINITE, NOT_A_NUMBER = tl.constexpr(2.0**40), tl.constexpr(2.0**80)
"""Marks of a pixel's error. One for a value out of range is 1, and no sum of one kind reaches the next."""


@dataclass(frozen=True)
class Cores:
    """How the GPU multiplies."""

    pieces: bool
    """Whether factors are cut. With no bfloat16 tensor cores, they are multiplied in float32."""
    bfloat16: bool
    """Triton's interpreter cannot multiply bfloat16, so there the pieces stay float32."""
    stages: int
    """Tiles in flight."""


@triton.jit
def _cut(values: tl.tensor, CORES: tl.constexpr) -> tl.tuple:
    """Three pieces of eight significant bits, largest first, whose sum is exactly the float32 `values`."""
    narrow: tl.constexpr = tl.bfloat16 if CORES.bfloat16 else tl.float32
    high = (values.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    rest = values - high
    middle = (rest.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    return high.to(narrow), middle.to(narrow), (rest - middle).to(narrow)


@triton.jit
def _product(weights: tl.tensor, errors: tl.tensor, SOFT: tl.constexpr, CORES: tl.constexpr) -> tl.tensor:
    """(BM,BP) times (BP,BR). Tensor cores round towards 0, so they add only one tile, and its smallest terms first."""
    if CORES.pieces:
        right = _cut(errors, CORES)
        left = _cut(weights, CORES) if SOFT else (weights.to(right[0].dtype),)
        product = tl.zeros((weights.shape[0], errors.shape[1]), tl.float32)
        for order in tl.static_range(2, -1, -1):
            for piece in tl.static_range(order + 1 if SOFT else 1):
                product = tl.dot(left[piece], right[order - piece], product, input_precision="ieee")
    else:
        product = tl.dot(weights.to(tl.float32), errors, input_precision="ieee")
    return product


@triton.jit
def _pool(
    data: Data,
    sizes: Sizes,
    FORM: tl.constexpr,
    CORES: tl.constexpr,
    share: tl.tuple,
    FLAT: tl.constexpr,
    BP: tl.constexpr,
    VECTOR: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tl.tuple:
    """The sums (BM,BR) over a run of pixels, and whether any value may be out of range.

    Zero times NaN is NaN, so a pixel that is not finite spoils every role of its row. If CAREFUL, such pixels are left
    out, and the second result is the sum of the marks (BM,BR) in each role.
    """
    b, q, owner, role, first, end = share
    nothing, sums = tl.zeros((BP, q.shape[1]), tl.float32), tl.zeros((role.shape[0], q.shape[1]), tl.float32)
    extremes, marks = pixels.no_extremes(nothing), sums
    for start in tl.range(first, end, BP, num_stages=1 if CAREFUL else CORES.stages):
        pixel = start + tl.arange(0, BP)
        y, x = pixels.locate(sizes, pixels.columns_before(pixel, end, VECTOR, FORM), FLAT)
        member = pixels.member_at(
            data, sizes, FORM, owner, 0 if FORM.roles == "labels" else role, y[None, :], x[None, :]
        )
        inside, y, x = pixels.in_role(member, role, FORM), y[:, None], x[:, None]
        if CAREFUL:
            extremes = pixels.no_extremes(nothing)
        errors, extremes = pixels.compare(data, sizes, FORM, b, q, y, x, nothing, extremes)
        live = pixels.audited(data, sizes, FORM, b, q, y, x, pixel[:, None] < end)
        errors = tl.where(live, errors, 0)
        if CAREFUL:
            mark = tl.where(live & pixels.out_of_range(extremes, FORM), 1.0, 0.0)
            mark = tl.where(errors < float("inf"), mark, tl.where(errors == errors, INFINITE, NOT_A_NUMBER))
            marks += _product(inside, mark, False, CORES)
            errors = tl.where(errors < float("inf"), errors, 0)
        sums += _product(member if FORM.roles == "weights" else inside, errors, FORM.roles == "weights", CORES)
    return sums, marks if CAREFUL else tl.max(pixels.suspect(extremes, FORM).to(tl.int32))


@triton.jit(do_not_specialize=["rows"])
def products(
    data: Data,
    out: tl.tensor,
    row_steps: tl.tensor,
    scratch: tl.tensor,
    rows: tl.tensor,
    tiles: int,
    sizes: Sizes,
    FORM: tl.constexpr,
    CORES: tl.constexpr,
    FLAT: tl.constexpr,
    SPLITS: tl.constexpr,
    BR: tl.constexpr,
    BP: tl.constexpr,
    BM: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """One program takes `tiles` tiles of BP pixels, for BM roles and BR rows of the table. It reads every image row.

    A row is a pair and a witness, and each `rows` of them in turn have the same roles.
    """
    program, groups, blocks = pixels.program_index(FORM), tl.cdiv(sizes.table.roles, BM), tl.cdiv(rows, BR)
    group, split = program % groups, (program // groups % SPLITS).to(tl.int32)
    block, owner = program // groups // SPLITS % blocks, program // groups // SPLITS // blocks
    index, column = block * BR + tl.arange(0, BR)[None, :], group * BM + tl.arange(0, BM)[:, None]
    row, role = owner * rows + tl.minimum(index, rows - 1), tl.minimum(column, sizes.table.roles - 1)
    place = row // sizes.table.witnesses, row % sizes.table.witnesses, role
    steps = table.step_of(row_steps, row * sizes.table.roles + role, (index < rows) & (column == role), FORM)
    if row_steps is not None and tl.max(steps) == 0:
        return

    area = tl.cast(sizes.picture.height * sizes.picture.width, tl.int32)
    first, end = split * tiles * BP, tl.minimum((split + 1) * tiles * BP, area) // VECTOR * VECTOR
    share = place[0], place[1], owner, role, first, end
    sums, doubts = _pool(data, sizes, FORM, CORES, share, FLAT, BP, VECTOR, False)
    marked = tl.zeros((BM, BR), tl.int1)
    if doubts + tl.max(tl.where(sums < float("inf"), 0, 1)) > 0:  # a sound cell gets the same bits again
        sums, marks = _pool(data, sizes, FORM, CORES, share, FLAT, BP, VECTOR, True)
        sums = tl.where(marks < INFINITE / 2, sums, tl.where(marks < NOT_A_NUMBER / 2, float("inf"), float("nan")))
        marked = marks > 0
    team = program // groups // SPLITS * groups + group
    table.write(data, out, scratch, sizes, FORM, place, sums, marked, steps, team, split, SPLITS)


def _has_pieces() -> bool:
    gpu = target()
    return gpu is None or (gpu.backend == "cuda" and gpu.arch >= 80)


def serves(job: Job) -> bool:
    """Soft masks always, since they tend to cover the image. Other roles if witnesses can share their weights."""
    if job.form.roles == "grid" or job.form.loss == "max" or job.sum_bytes != 4:
        return False
    count, roles = job.sizes.table[:2]
    return job.form.roles == "weights" or (count >= 3 and roles <= 2 * MOST_ROLES and _has_pieces())


def plan(job: Job) -> Plan:
    (count, roles), area, flat = job.sizes.table[:2], math.prod(job.sizes.picture), job.flattened()
    vector, pieces = min(job.vector(area), 4) if flat else 1, _has_pieces()
    prefetched = pieces and vector == 4 and job.form.channels <= 4
    cores = Cores(pieces=pieces, bfloat16=pieces and target() is not None, stages=3 if prefetched else 1)
    tiles = triton.cdiv(max(SHARE, triton.cdiv(area, MOST_SPLITS)), PIXELS)
    splits, group = triton.cdiv(area, tiles * PIXELS), power(roles, 16, MOST_ROLES)

    # Shared roles and a pair's own must give it the same sums, so the number of roles alone chooses the instruction.
    # Hopper has another for 64 of them, which Triton 3.6 takes only for 16 rows or more.
    rows, most = job.pairs * count if job.shared_roles else count, 32 if vector == 4 else 16
    least = 16 if group == MOST_ROLES else 8
    at_once = (most if job.shared_roles else power(count, least, most)) if pieces else 16
    warps = 4 if group == MOST_ROLES or not pieces else 4 * at_once // most
    tile = {"SPLITS": splits, "BM": group, "BP": PIXELS, "BR": at_once, "VECTOR": vector}
    options = {"rows": rows, "tiles": tiles, "CORES": cores, "FLAT": bool(flat), "num_warps": warps}
    if cores.bfloat16 and prefetched and job.form.roles == "weights" and group == 16:
        options["maxnreg"] = 168  # with no limit, ptxas spills to fit more programs
    programs = job.pairs * count // rows * triton.cdiv(rows, at_once) * splits * triton.cdiv(roles, group)
    return Plan(products, programs, splits, {**(flat or job).arguments, **tile, **options}, tile_cells=group * at_once)
