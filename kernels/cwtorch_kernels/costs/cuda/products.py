"""The kernel for label maps and masks: the pixels' errors times the roles' weights, on tensor cores.

It reads the images once, however the roles lie. Each factor is cut into three bfloat16 pieces, which keep all of
float32's digits.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from cwtorch_kernels.costs.cuda import pixels, table
from cwtorch_kernels.costs.cuda.job import Data, Job, Plan, Sizes, power, target

SHARE = 1 << 10
"""Pixels that one program takes, unless that makes more than MOST_SPLITS."""
MOST_SPLITS = 128
BM = 64
"""The most roles that one program takes."""
INFINITE, NOT_A_NUMBER = tl.constexpr(2.0**40), tl.constexpr(2.0**80)
"""Marks of a pixel's error. One for a value out of range is 1, and no sum of one kind reaches the next."""


@dataclass(frozen=True)
class Cores:
    """How the GPU multiplies."""

    pieces: bool
    bfloat16: bool
    """Triton's interpreter cannot multiply bfloat16, so there the pieces stay float32."""


@triton.jit
def _cut(values: tl.tensor, CORES: tl.constexpr) -> tl.tuple:
    """Three pieces of eight significant bits, largest first, whose sum is exactly the float32 `values`."""
    narrow: tl.constexpr = tl.bfloat16 if CORES.bfloat16 else tl.float32
    high = (values.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    rest = values - high
    middle = (rest.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
    return high.to(narrow), middle.to(narrow), (rest - middle).to(narrow)


@triton.jit
def _product(errors: tl.tensor, weights: tl.tensor, SOFT: tl.constexpr, CORES: tl.constexpr) -> tl.tensor:
    """Tensor cores round towards zero, so they add only within a tile, and the smallest terms first."""
    if CORES.pieces:
        ours, theirs = _cut(errors, CORES), _cut(weights, CORES) if SOFT else (weights,)
        product = tl.zeros((errors.shape[0], weights.shape[1]), tl.float32)
        for order in tl.static_range(2, -1, -1):
            for piece in tl.static_range(order + 1 if SOFT else 1):
                product = tl.dot(ours[order - piece], theirs[piece].to(ours[0].dtype), product, input_precision="ieee")
    else:
        product = tl.dot(errors, weights.to(tl.float32), input_precision="ieee")
    return product


@triton.jit
def _pool(
    data: Data,
    sizes: Sizes,
    FORM: tl.constexpr,
    CORES: tl.constexpr,
    place: tl.tuple,
    owner: tl.tensor,
    run: tl.tuple,
    FLAT: tl.constexpr,
    BP: tl.constexpr,
    VECTOR: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tl.tuple:
    """The sums (BR,BM) over a run of pixels, and whether any value may be out of range.

    Zero times NaN is NaN, so a pixel that is not finite spoils every role of its row. If CAREFUL, such pixels are left
    out, and the second result is the sum of the marks (BR,BM) in each role.
    """
    (b, q, role), (first, end) = place, run
    nothing = tl.zeros((q.shape[0], BP), tl.float32)
    sums, extremes = tl.zeros((q.shape[0], role.shape[1]), tl.float32), pixels.no_extremes(nothing)
    marks = tl.zeros_like(sums)
    for start in range(first, end, BP):
        pixel = start + tl.arange(0, BP)
        y, x = pixels.locate(sizes, pixels.columns_before(pixel, end, VECTOR), FLAT)
        live = pixels.audited(data, sizes, FORM, b, q, y[None, :], x[None, :], pixel[None, :] < end)
        errors, extremes = pixels.compare(
            data,
            sizes,
            FORM,
            b,
            q,
            y[None, :],
            x[None, :],
            nothing,
            pixels.no_extremes(nothing) if CAREFUL else extremes,
        )
        errors = tl.where(live, errors, 0)
        member = pixels.member_at(
            data, sizes, FORM, owner, 0 if FORM.roles == "labels" else role, y[:, None], x[:, None]
        )
        inside = pixels.in_role(member, role, FORM)
        if CAREFUL:
            mark = tl.where(live & pixels.out_of_range(extremes, FORM), 1.0, 0.0)
            mark = tl.where(errors < float("inf"), mark, tl.where(errors == errors, INFINITE, NOT_A_NUMBER))
            marks += _product(mark, inside, False, CORES)
            errors = tl.where(errors < float("inf"), errors, 0)
        sums += _product(errors, member if FORM.roles == "weights" else inside, FORM.roles == "weights", CORES)
    return sums, marks if CAREFUL else tl.max(pixels.suspect(extremes, FORM).to(tl.int32))


@triton.jit(do_not_specialize=["rows"])
def products(
    data: Data,
    out: tl.tensor,
    row_steps: tl.tensor,
    rows: int,
    share: int,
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
    """One program takes `share` tiles of BP pixels, for BM roles and BR rows of the table. It reads every image row.

    A row is a pair and a witness, and each `rows` of them in turn have the same roles.
    """
    program, groups, blocks = pixels.program_index(FORM), tl.cdiv(sizes.table.roles, BM), tl.cdiv(rows, BR)
    group, split = program % groups, (program // groups % SPLITS).to(tl.int32)
    block, owner = program // groups // SPLITS % blocks, program // groups // SPLITS // blocks
    index, column = block * BR + tl.arange(0, BR)[:, None], group * BM + tl.arange(0, BM)[None, :]
    row, role = owner * rows + tl.minimum(index, rows - 1), tl.minimum(column, sizes.table.roles - 1)
    place = row // sizes.table.witnesses, row % sizes.table.witnesses, role
    steps = table.step_of(row_steps, row * sizes.table.roles + role, (index < rows) & (column == role), FORM)
    if row_steps is not None and tl.max(steps) == 0:
        return

    area = tl.cast(sizes.picture.height * sizes.picture.width, tl.int32)
    run = split * share * BP, tl.minimum((split + 1) * share * BP, area) // VECTOR * VECTOR
    sums, doubts = _pool(data, sizes, FORM, CORES, place, owner, run, FLAT, BP, VECTOR, False)
    marked = tl.zeros((BR, BM), tl.int1)
    if doubts + tl.max(tl.where(sums < float("inf"), 0, 1)) > 0:  # a sound cell gets the same bits again
        sums, marks = _pool(data, sizes, FORM, CORES, place, owner, run, FLAT, BP, VECTOR, True)
        sums = tl.where(marks < INFINITE / 2, sums, tl.where(marks < NOT_A_NUMBER / 2, float("inf"), float("nan")))
        marked = marks > 0
    table.write(data, out, sizes, FORM, place, sums, marked, steps, split, SPLITS)


def _cores() -> Cores:
    gpu = target()
    bfloat16 = gpu is not None and gpu.backend == "cuda" and gpu.arch >= 80
    return Cores(pieces=bfloat16 or gpu is None, bfloat16=bfloat16)


def serves(job: Job) -> bool:
    """Soft masks always, since they tend to cover the image. Other roles if witnesses can share their weights."""
    if job.form.roles == "grid" or job.form.loss == "max" or job.sum_bytes != 4:
        return False
    count, roles = job.sizes.table[:2]
    return job.form.roles == "weights" or (count >= 3 and roles <= 2 * BM and _cores().pieces)


def plan(job: Job) -> Plan:
    (height, width), (count, roles), flat, cores = job.sizes.picture, job.sizes.table[:2], job.flattened(), _cores()
    vector = min(job.vector(height * width), 8) if flat else 1
    across = 64 if vector > 1 else 32
    share = triton.cdiv(max(SHARE, triton.cdiv(height * width, MOST_SPLITS)), across)
    splits = triton.cdiv(height * width, share * across)
    # Below 64 rows, every NVIDIA GPU uses one instruction, whose result for a row is the same in any tile.
    rows, most = job.pairs * count if job.shared_roles else count, 32 if job.form.witness == "stored" else 16
    down = (most if job.shared_roles else power(count, 4, most)) if cores.pieces else 16
    group = power(roles, 16, BM)
    tile = {"SPLITS": splits, "BR": down, "BP": across, "BM": group, "VECTOR": vector}
    options = {"rows": rows, "share": share, "CORES": cores, "FLAT": bool(flat), "num_warps": 4, "num_stages": 1}
    programs = job.pairs * count // rows * triton.cdiv(rows, down) * splits * triton.cdiv(roles, group)
    return Plan(products, programs, splits, {**(flat or job).arguments, **tile, **options})
