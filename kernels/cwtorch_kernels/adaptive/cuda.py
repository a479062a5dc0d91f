"""The Triton kernels for the adaptive measures. `reference.py` describes the ops."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from cwtorch_kernels.adaptive import reference as op
from cwtorch_kernels.align.cuda import entry
from cwtorch_kernels.cells.cuda import EDIT_VARIANCE, ERROR_VARIANCE, KEPT, MEANS, WITNESS_VARIANCE
from cwtorch_kernels.dispatch import member_strides
from cwtorch_kernels.launch import Launcher, allocator, broadcast_strides

FINE, COARSE, COLOUR, LOST, INVENTED, POSITION, RIGHT, DOWN, TEXTURE, CHANGE = map(tl.constexpr, range(op.CHANGE + 1))
TILE_TEXTURE, GRAM, TILE_CHANGE = map(tl.constexpr, (op.TILE_TEXTURE, op.GRAM, op.TILE_CHANGE))
FLOORS = tl.constexpr((op.FINE_FLOOR, op.COARSE_FLOOR, op.COLOUR_FLOOR, op.LOST_FLOOR, op.INVENTED_FLOOR))
SLOPE_SHARE, TINT_WEIGHT = map(tl.constexpr, (op.SLOPE_SHARE, op.TINT_WEIGHT))
DAMPING, LIGHT_DAMPING = map(tl.constexpr, (op.DAMPING, op.LIGHT_DAMPING))
_SHARE, _TEXTURE, _EDIT_TEXTURE, _NOISE, _GRAM, _CHANGE = map(tl.constexpr, op.SUMS)
TILES = 128


@triton.jit
def _slope(cell: tl.tensor, reach: int, live: tl.tensor) -> tl.tensor:
    return tl.load(cell + reach, live, other=0) - tl.load(cell - reach, live, other=0)


@triton.jit
def tile_sums(cells: tl.tensor, sums: tl.tensor, channels: int, height: int, width: int, BP: tl.constexpr) -> None:
    """Cells lie by tile and then within it."""
    area, columns, program = height * width, tl.cdiv(width, 2), tl.program_id(0)
    tiles = tl.cdiv(height, 2) * columns
    b, tile = (program // tl.cdiv(tiles, BP)).to(tl.int64), program % tl.cdiv(tiles, BP) * BP + tl.arange(0, BP)
    within, there = tl.arange(0, 4)[None, :], tile < tiles
    y, x = 2 * (tile // columns)[:, None] + within // 2, 2 * (tile % columns)[:, None] + within % 2
    cell, out = (
        cells + b * (MEANS + 2 * channels) * area + y * width + x,
        sums + b * (_CHANGE + channels) * tiles + tile,
    )
    kept = cell + KEPT * area
    share = tl.load(kept, (y < height) & (x < width), other=0) / 4
    live = share > 0
    across = (tl.load(kept - 1, live & (x > 0), other=0) > 0) & (tl.load(kept + 1, live & (x < width - 1), other=0) > 0)
    down = tl.load(kept - width, live & (y > 0), other=0) > 0
    down = down & (tl.load(kept + width, live & (y < height - 1), other=0) > 0)
    zero = tl.zeros((BP, 4), tl.float32)
    gx, gy, ex, ey, r = zero, zero, zero, zero, zero
    for c in range(channels):
        edit, witness, half = cell + (MEANS + c) * area, cell + (MEANS + channels + c) * area, 0.5 / channels
        gx, gy = gx + half * _slope(witness, 1, across), gy + half * _slope(witness, width, down)
        ex, ey = ex + half * _slope(edit, 1, across), ey + half * _slope(edit, width, down)
        change = tl.load(edit, live, other=0) - tl.load(witness, live, other=0)
        tl.store(out + (_CHANGE + c) * tiles, tl.sum(change * share, 1), there)
        r += change / channels
    texture = tl.load(cell + WITNESS_VARIANCE * area, live, other=0) + SLOPE_SHARE * (gx * gx + gy * gy)
    edit_texture = tl.load(cell + EDIT_VARIANCE * area, live, other=0) + SLOPE_SHARE * (ex * ex + ey * ey)
    noise = tl.load(cell + ERROR_VARIANCE * area, live, other=0)
    noise += SLOPE_SHARE * ((ex - gx) * (ex - gx) + (ey - gy) * (ey - gy))
    values = (zero + 1, texture, edit_texture, noise, gx * gx, gx * gy, gy * gy, gx * r, gy * r)
    for plane in tl.static_range(_CHANGE):
        tl.store(out + plane * tiles, tl.sum(values[plane] * share, 1), there)


@triton.jit
def _window(sums: tl.tensor, y: tl.tensor, x: tl.tensor, rows: int, columns: int) -> tl.tensor:
    result = tl.zeros(x.shape, tl.float32)
    for tap in tl.static_range(9):
        row, column = y + (tap // 3 - 1), x + (tap % 3 - 1)
        inside = (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
        result += tl.load(sums + row * columns + column, inside, other=0) * ((1 + tap // 3 % 2) * (1 + tap % 3 % 2))
    return result / 16


@triton.jit
def _fourth(value: tl.tensor) -> tl.tensor:
    return (value * value) * (value * value)


@triton.jit
def _log_excess(above: tl.tensor, below: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    ratio = (above + FLOOR) / (below + FLOOR)
    return _fourth(tl.log(tl.where(ratio < 1, 1, ratio)))


@triton.jit
def tile_windows(sums: tl.tensor, out: tl.tensor, channels: int, rows: int, columns: int, BP: tl.constexpr) -> None:
    tiles, program = rows * columns, tl.program_id(0)
    b, tile = (program // tl.cdiv(tiles, BP)).to(tl.int64), program % tl.cdiv(tiles, BP) * BP + tl.arange(0, BP)
    y, x, there = tile // columns, tile % columns, tile < tiles
    sums, out = sums + b * (_CHANGE + channels) * tiles, out + b * (TILE_CHANGE + channels) * tiles + tile
    share = tl.load(sums + _SHARE * tiles + tile, there, other=0)
    own, light, squares = 1 / tl.where(share > 0, share, 1), tl.zeros((BP,), tl.float32), tl.zeros((BP,), tl.float32)
    for c in range(channels):
        tl.store(out + (TILE_CHANGE + c) * tiles, tl.load(sums + (_CHANGE + c) * tiles + tile, there) * own, there)
        light += _window(sums + (_CHANGE + c) * tiles, y, x, rows, columns) / channels
    for c in range(channels):
        tint = _window(sums + (_CHANGE + c) * tiles, y, x, rows, columns) - light
        squares += tint * tint / channels
    texture = _window(sums + _TEXTURE * tiles, y, x, rows, columns)
    edit_texture = _window(sums + _EDIT_TEXTURE * tiles, y, x, rows, columns)
    noise, roughness = _window(sums + _NOISE * tiles, y, x, rows, columns), 1 / (texture + FLOORS[COARSE])
    tl.store(out + FINE * tiles, _fourth(noise / (texture + FLOORS[FINE])), there)
    tl.store(out + COARSE * tiles, _fourth(light) * roughness * roughness, there)
    tl.store(out + COLOUR * tiles, squares / (texture + FLOORS[COLOUR]), there)
    tl.store(out + LOST * tiles, _log_excess(texture, edit_texture, FLOORS[LOST]), there)
    tl.store(out + INVENTED * tiles, _log_excess(edit_texture, texture, FLOORS[INVENTED]), there)
    tl.store(out + TILE_TEXTURE * tiles, texture, there)
    for k in tl.static_range(5):
        tl.store(out + (GRAM + k) * tiles, tl.load(sums + (_GRAM + k) * tiles + tile, there) * own * roughness, there)


def prepare_tile_errors(cells: Tensor) -> Callable[..., Tensor]:
    pairs, planes, rows, columns = shape = op.allocate_tiles(cells).shape
    channels, grid = planes - op.TILE_CHANGE, (pairs * triton.cdiv(rows * columns, TILES),)
    new, new_sums = allocator(cells, shape), allocator(cells, (pairs, op.SUMS[-1] + channels, rows, columns))
    add = Launcher(tile_sums, grid, channels=channels, height=cells.shape[2], width=cells.shape[3], BP=TILES)
    finish = Launcher(tile_windows, grid, channels=channels, rows=rows, columns=columns, BP=TILES)

    def launch(cells: Tensor) -> Tensor:
        add(cells.contiguous(), sums := new_sums())
        finish(sums, out := new())
        return out

    return launch


@triton.jit
def _shift(means: tl.tensor, DAMPING: tl.constexpr):  # type: ignore[no-untyped-def]
    xx, xy, yy = entry(means, GRAM) + DAMPING, entry(means, GRAM + 1), entry(means, GRAM + 2) + DAMPING
    xr, yr, determinant = entry(means, GRAM + 3), entry(means, GRAM + 4), xx * yy - xy * xy
    return (xy * yr - yy * xr) / determinant, (xy * xr - xx * yr) / determinant


@triton.jit
def role_sums(
    tiles: tl.tensor,
    members: tl.tensor,
    boxes: tl.tensor,
    keep: tl.tensor,
    support: tl.tensor,
    out: tl.tensor,
    r: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    s: tl.tuple,
    roles: int,
    planes: int,
    rows: int,
    columns: int,
    SIDE: tl.constexpr,
    MASKS: tl.constexpr,
    BK: tl.constexpr,
    BS: tl.constexpr,
    BT: tl.constexpr,
) -> None:
    """One program weighs the tiles under a role's box, and sums their planes."""
    item, plane, dx = tl.program_id(0).to(tl.int64), tl.arange(0, BK), tl.arange(0, BS)[None, :]
    b, role = item // roles, item % roles
    box = boxes + b * q[0] + role * q[1]
    top, bottom, left, right = tl.load(box), tl.load(box + q[2]), tl.load(box + 2 * q[2]), tl.load(box + 3 * q[2])
    across = tl.maximum(tl.cdiv(right, SIDE) - left // SIDE, 0)
    count = tl.maximum(tl.cdiv(bottom, SIDE) - top // SIDE, 0) * across
    sums, kept, every = tl.zeros((BK, BT), tl.float32), tl.zeros((BT,), tl.float32), tl.zeros((BT, BS), tl.float32)
    for first in range(0, count, BT):
        place, inside = first + tl.arange(0, BT), tl.zeros((BT, BS), tl.float32)
        row, column = top // SIDE + place // across, left // SIDE + place % across
        for dy in range(SIDE):
            y, x = (row[:, None] * SIDE + dy).to(tl.int64), (column[:, None] * SIDE + dx).to(tl.int64)
            live = (dx < SIDE) & (y >= top) & (y < bottom) & (x >= left) & (x < right)
            member = tl.load(members + b * r[0] + role * r[1] + y * r[2] + x * r[3], live, other=0)
            own = member.to(tl.float32) if MASKS else (live & (member == role)).to(tl.float32)
            every += own
            if keep is not None:
                own = tl.where(tl.load(keep + b * k[0] + y * k[1] + x * k[2], live, other=0) != 0, own, 0)
            inside += own
        covered = tl.sum(inside, 1)
        at = ((b * planes + plane[:, None]) * rows + row[None, :]) * columns + column[None, :]
        sums += covered[None, :] * tl.load(tiles + at, (plane[:, None] < planes) & (covered[None, :] > 0), other=0)
        kept += covered
    total, weight, full = tl.sum(sums, 1), tl.sum(kept, 0), tl.sum(every)
    divisor, share = tl.load(support + b * s[0] + role * s[1]), weight / tl.where(full > 0, full, 1)
    means, plain = total / tl.where(divisor > 0, divisor, 1), total / tl.where(weight > 0, weight, 1)
    channels, is_change = planes - TILE_CHANGE, (plane >= TILE_CHANGE) & (plane < planes)
    tints = tl.where(is_change, means - tl.sum(tl.where(is_change, means, 0), 0) / channels, 0)
    out += item * (CHANGE + channels)
    roots = tl.sqrt(tl.where(plane < POSITION, means, 0))
    colour = tl.sqrt(entry(means, COLOUR) + TINT_WEIGHT * share * tl.sum(tints * tints, 0) / channels)
    tl.store(out + plane, tl.where(plane == COLOUR, colour, tl.sqrt(roots)), plane < POSITION)
    damped_x, damped_y = _shift(means, DAMPING)
    shift_x, shift_y = _shift(plain, LIGHT_DAMPING)
    tl.store(out + POSITION, tl.sqrt(share * (damped_x * damped_x + damped_y * damped_y)))
    tl.store(out + RIGHT, shift_x)
    tl.store(out + DOWN, shift_y)
    tl.store(out + TEXTURE, entry(plain, TILE_TEXTURE))
    tl.store(out + (CHANGE - TILE_CHANGE) + plane, plain, is_change)


def prepare_role_measures(
    tiles: Tensor, members: Tensor, boxes: Tensor, keep: Tensor | None, support: Tensor, *, side: int
) -> Callable[..., Tensor]:
    (pairs, planes, rows, columns), roles, block = tiles.shape, boxes.shape[1], triton.next_power_of_2(side)
    new = allocator(tiles, op.allocate_measures(tiles, members, boxes).shape)
    launcher = Launcher(
        role_sums,
        (pairs * roles,),
        r=member_strides(members),
        q=broadcast_strides(boxes),
        k=broadcast_strides(keep),
        s=broadcast_strides(support),
        roles=roles,
        planes=planes,
        rows=rows,
        columns=columns,
        SIDE=side,
        MASKS=members.dim() == 4,
        BK=triton.next_power_of_2(planes),
        BS=block,
        BT=min(max(1024 // block, 1), 64),
    )

    def launch(tiles: Tensor, *others: Tensor | None) -> Tensor:
        launcher(tiles.contiguous(), *others, out := new())
        return out

    return launch
