"""What every cost kernel is told about a batch: its tensors, its sizes, and the facts that it is compiled for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
from torch import Tensor

from cwtorch_kernels.costs.reference import SLACK, witness_count

LARGEST_INDEX = 2**31 - 2**20
"""Indices below this fit 32 bits, with room for a tile that overhangs."""
LONGEST_SIDE = 2**24
"""Up to here, float32 holds every row and column exactly."""


class Data(NamedTuple):
    """The tensors that the cost ops begin with; in a kernel, pointers to them."""

    edited: Any
    images: Any
    warps: Any
    known: Any
    members: Any
    boxes: Any
    keep: Any
    support: Any
    scales: Any = None


class Strides(NamedTuple):
    """Of a stack of pictures. A layer is a witness or a role. Along a size of 1, the stride is 0."""

    pair: int
    layer: int
    channel: int
    row: int
    column: int


class Extent(NamedTuple):
    height: int
    width: int


class Table(NamedTuple):
    """The size of a pair's table, and the strides of the tensors that describe its cells."""

    witnesses: int
    roles: int
    boxes_by_pair: int
    support_by_pair: int
    support_by_witness: int


class Sizes(NamedTuple):
    """What a kernel learns as it runs, so that a new image size seldom needs compiling. A 1 arrives as a constant."""

    edited: Strides
    images: Strides
    keep: Strides
    members: Strides
    picture: Extent
    source: Extent
    table: Table


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for. The pixel scale is here because a float argument would be rounded to float32."""

    loss: str
    roles: str
    """"grid", "labels", "masks" or "weights"."""
    witness: str
    """"stored", "shifted" by whole pixels, or "warped"."""
    channels: int
    gain: float
    bias: float
    low: float
    span: float
    checks: bool
    """Whether a value could be out of range, and the caller wants to know."""
    centre: float
    least: float
    most: float
    """A value less `centre` is in range from `least` ≤ 0 to `most` ≥ 0."""
    edited_align: int
    images_align: int
    keep_align: int
    members_align: int
    """Powers of two that divide all of a tensor's strides but its columns'."""
    adjacent: bool
    """Whether neighbouring columns of the edit, and of a witness, are neighbours in memory."""
    alike: bool
    """Whether the two images have the same strides within a plane, so that one offset serves both."""
    wide: bool
    """Whether offsets within a plane, or indices into the table, need 64 bits."""
    interleaved: int = 1
    """If above 1, a column stands for one value of a channels-last row, with this many to a pixel; `channels` is 1."""
    probe_step: int = 1


class Plan(NamedTuple):
    """A kernel that fills the table, and how to launch it."""

    kernel: Any
    programs: int
    splits: int
    """Programs that share a cell. If there are several, the last to finish joins their sums."""
    arguments: dict[str, Any]
    tile_cells: int = 0
    """The cells that a program holds sums for, those past the table's end included."""


class Job(NamedTuple):
    """Plans may use `pairs` and `shared_roles` to deal out work, but never to choose the order of a cell's sum."""

    sizes: Sizes
    form: Form
    pairs: int
    shared_roles: bool
    grid: tuple[int, ...]
    shifts: tuple[int, ...]
    value_bytes: int
    """Of the wider of the two images' dtypes."""
    sum_bytes: int

    @property
    def cells(self) -> int:
        return self.pairs * self.sizes.table.witnesses * self.sizes.table.roles

    @property
    def arguments(self) -> dict[str, Any]:
        """With no fusion but what the source asks for, two compilations of a kernel round alike."""
        return {"sizes": self.sizes, "FORM": self.form, "enable_fp_fusion": False}

    def vector(self, length: int) -> int:
        """How many neighbours a thread loads at once, from runs of `length` values."""
        return math.gcd(length, 16 // self.value_bytes) if self.form.adjacent and self.form.witness == "stored" else 1

    def interleaved(self) -> "Job":
        """The same job, with dense channels-last rows taken as rows of one channel."""
        sizes, channels = self.sizes, self.form.channels
        dense = all((each.channel, each.column) == (1, channels) for each in (sizes.edited, sizes.images))
        if not dense or self.form.witness != "stored":
            return self
        edited, images = (each._replace(channel=0, column=1) for each in (sizes.edited, sizes.images))
        form = replace(self.form, channels=1, interleaved=channels, adjacent=True)
        form = replace(form, edited_align=_alignment(edited), images_align=_alignment(images))
        picture = Extent(sizes.picture.height, sizes.picture.width * channels)
        return self._replace(sizes=sizes._replace(edited=edited, images=images, picture=picture), form=form)

    def flattened(self) -> "Job | None":
        """The same job for a kernel that takes each picture as one long row, if the rows follow on from each other."""
        stacks, (height, width) = self.sizes[:4], self.sizes.picture
        if self.form.witness != "stored" or (height > 1 and any(each.row != width * each.column for each in stacks)):
            return None
        edited, images, keep, members = (_alignment(each._replace(row=0)) for each in stacks)
        form = replace(self.form, edited_align=edited, images_align=images, keep_align=keep, members_align=members)
        return self._replace(form=form)


def power(size: float, least: int = 1, most: int = 1 << 30) -> int:
    """The power of two at or above `size`, within limits."""
    return max(least, min(1 << max(math.ceil(size) - 1, 0).bit_length(), most))


def target() -> Any:
    """The GPU that kernels are compiled for, or None in Triton's interpreter."""
    return None if triton.knobs.runtime.interpret else triton.runtime.driver.active.get_current_target()


def _strides(tensor: Tensor | None, axes: str) -> Strides:
    """`axes` names the tensor's: b for pair, k for layer, then c, y and x."""
    if tensor is None:
        return Strides(0, 0, 0, 0, 0)
    steps = {axis: step for axis, step, size in zip(axes, tensor.stride(), tensor.shape, strict=True) if size > 1}
    return Strides(*(steps.get(axis, 0) for axis in "bkcyx"))


def _alignment(strides: Strides) -> int:
    return math.gcd(16, *strides[:4])


def _may_leave(tensor: Tensor, gain: float, bias: float, lowest: float, highest: float) -> bool:
    if tensor.is_floating_point() or tensor.element_size() > 1 or tensor.dtype.is_signed:
        return True
    return not all(lowest <= gain * end + bias <= highest for end in (0, 255))


def describe(
    data: Data,
    *,
    loss: str,
    pixel_scale: Sequence[float],
    grid: Sequence[int],
    shifts: Sequence[int],
    check_range: bool,
) -> Job:
    edited, images, warps, _, members, boxes, keep, support, _ = data
    (pairs, channels, height, width), count, roles = edited.shape, witness_count(images, warps), boxes.shape[1]
    stacks = (
        _strides(edited, "bcyx"),
        _strides(images, "bkcyx" if images.dim() == 5 else "bcyx"),
        _strides(keep, "byx"),
        _strides(members, "bkyx" if members.dim() == 4 else "byx"),
    )
    table = Table(
        witnesses=count,
        roles=roles,
        boxes_by_pair=4 * roles if len(boxes) > 1 else 0,
        support_by_pair=support.shape[1] * roles if len(support) > 1 else 0,
        support_by_witness=roles if support.shape[1] > 1 else 0,
    )
    sizes = Sizes(*stacks, picture=Extent(height, width), source=Extent(*images.shape[-2:]), table=table)
    tallest, widest = max(height, sizes.source.height), max(width, sizes.source.width)
    farthest = max(tallest * each.row + widest * each.column for each in stacks)

    gain, bias, low, span = map(float, pixel_scale)
    lowest, highest = low - SLACK * span, low + (1 + SLACK) * span
    centre = 0.0 if lowest <= 0 <= highest else low + span / 2
    may_leave = _may_leave(edited, gain, bias, lowest, highest) or _may_leave(images, 1, 0, lowest, highest)
    kind = "grid" if grid else "labels" if members.dim() == 3 else "weights" if members.is_floating_point() else "masks"
    form = Form(
        loss=loss,
        roles=kind,
        witness="stored" if warps is None else "shifted" if shifts else "warped",
        channels=channels,
        gain=gain,
        bias=bias,
        low=low,
        span=span,
        checks=check_range and may_leave,
        centre=centre,
        least=lowest - centre,
        most=highest - centre,
        edited_align=_alignment(stacks[0]),
        images_align=_alignment(stacks[1]),
        keep_align=_alignment(stacks[2]),
        members_align=_alignment(stacks[3]),
        adjacent=stacks[0].column == stacks[1].column == 1 and (warps is None or bool(shifts)),
        alike=stacks[0][3:] == stacks[1][3:],
        wide=max(farthest, pairs * count * roles, 2 * count * height) >= LARGEST_INDEX,
    )
    return Job(
        sizes,
        form,
        pairs=pairs,
        shared_roles=len(members) == 1,
        grid=tuple(grid),
        shifts=tuple(shifts),
        value_bytes=max(edited.element_size(), images.element_size()),
        sum_bytes=support.element_size(),
    )
