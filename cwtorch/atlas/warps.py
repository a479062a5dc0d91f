"""Atlases of affine warps, which the kernels render as they go.

Coordinates are pixels from the image's centre, x to the right and y down. Sampling is bilinear.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor

from cwtorch.atlas.base import Atlas, Callables, Range, Witnesses, as_float
from cwtorch.checks import names_of, number, whole_number
from cwtorch.errors import InputError
from cwtorch_kernels.costs.op import warp_images

Border = Literal["ignore", "fill"]
MAX_WARPS = 1 << 16


class Warps(Atlas):
    """`inverses` (Q,2,3) take a point of the edit to the point of the source that it shows."""

    kind, runs_user_code, fused = "warps", False, True

    def __init__(self, inverses: Tensor, names: Sequence[str], actions: Sequence[str] | None, border: Border) -> None:
        if border not in ("ignore", "fill"):
            raise InputError(f"border was {border!r}. Pass 'ignore' (not audited) or 'fill' (the range's low end).")
        super().__init__(names, actions)
        self.border, self._inverses = border, inverses
        moves_only = (inverses[:, :, :2] == torch.eye(2, device="cpu")).all() and (inverses == inverses.round()).all()
        self._shifts = tuple(inverses[:, :, 2].flip(1).long().flatten().tolist()) if moves_only else ()
        self._still = self._shifts == (0, 0)

    def suited_to(self, source: Tensor) -> Atlas:
        if min(source.shape[2:]) < 2 and not self._still:
            raise InputError(f"source has shape {tuple(source.shape)}. Warps need images of at least 2×2 pixels.")
        return self

    def _in_pixels(self, height: int, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The warps (Q,6) between pixel indices, as the kernels take them."""

        def build() -> Tensor:
            centre = self._inverses.new_tensor([width - 1, height - 1]) / 2
            linear = self._inverses[:, :, :2]
            offsets = self._inverses[:, :, 2] + centre - (linear * centre).sum(2)
            return torch.cat([linear, offsets[:, :, None]], 2).flatten(1).to(dtype).to(device)

        return self._memo.get((height, width, device, dtype), build)

    def witnesses(self, source: Tensor, value_range: Range, dtype: torch.dtype) -> Iterator[Witnesses]:
        if self._still:
            yield Witnesses(source[:, None])
        else:
            yield Witnesses(
                source, self._in_pixels(source.shape[2], source.shape[3], source.device, dtype), self._shifts
            )

    def render(self, source: Tensor, value_range: Range = (0, 1)) -> Tensor:
        if self._still:
            return super().render(source, value_range)
        source, (height, width) = as_float(source, value_range), source.shape[2:]
        warps = self._in_pixels(height, width, source.device, torch.promote_types(source.dtype, torch.float32))
        return warp_images(source, warps, low=value_range[0])

    def known(self, height: int, width: int, device: torch.device) -> Tensor | None:
        if self.border == "fill" or self._still:
            return None
        warps = self._in_pixels(height, width, torch.device("cpu"), torch.float64)
        return torch.cat([_known_columns(some, height, width) for some in warps.split(1024)]).to(device)

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {**super().state()[0], "border": self.border}, {"inverses": self._inverses}

    @classmethod
    def from_state(cls, config: dict[str, Any], tensors: dict[str, Tensor], transforms: Callables | None) -> Self:
        return cls(tensors["inverses"], config["names"], config["actions"], config["border"])


def _known_columns(warps: Tensor, height: int, width: int) -> Tensor:
    """`Atlas.known` of warps (Q,6): in one row, each coordinate stays inside the source on one interval of columns."""
    slope, rise, offset = warps.view(-1, 2, 3, 1).unbind(2)
    start = rise * torch.arange(height, device="cpu") + offset
    limits, tolerance = start.new_tensor([[width - 1], [height - 1]]), 1e-6
    ends = (-tolerance - start) / slope, (limits + tolerance - start) / slope
    first = torch.minimum(*ends).amax(1).ceil().clamp(0, width)
    stop = (torch.maximum(*ends).amin(1).floor() + 1).clamp(max=width).maximum(first)
    return torch.stack([first, stop], 2).int()


def _matrix(angle: float = 0, translate: Sequence[float] = (0, 0), scale: float = 1) -> list[list[float]]:
    cos, sin = (scale * f(math.radians(number("angle", angle, -1e6, 1e6))) for f in (math.cos, math.sin))
    right, down = translate
    return [[cos, sin, right], [-sin, cos, down]]


def affine(
    warps: Any,
    names: Sequence[str] | None = None,
    actions: Sequence[str] | None = None,
    border: Border = "ignore",
) -> Atlas:
    """One witness per affine warp of the source.

    Args:
        warps: matrices (Q,2,3) that say where a source point (x, y, 1) goes, in pixels from the centre. Or dicts
            with any of `angle` (degrees, anticlockwise), `scale` and `translate` (pixels right and down).
        names: one per witness; by default "warp 0", "warp 1", ...
        actions: the action of each witness. By default each is its own.
        border: "ignore" judges each witness on the pixels that it takes from inside the source;
            "fill" expects the low end of the value range there.

    >>> affine([{}, {"scale": 1.1}, {"scale": 1.2}], actions=["keep", "zoom", "zoom"]).actions
    ('keep', 'zoom')
    """
    remedy = "Pass invertible matrices (Q,2,3), or dicts with angle, scale and translate."
    try:
        if isinstance(warps, list | tuple):
            warps = [
                _matrix(**warp) if isinstance(warp, Mapping) else warp.tolist() if hasattr(warp, "tolist") else warp
                for warp in warps
            ]
        matrices = torch.as_tensor(
            warps.cpu() if isinstance(warps, Tensor) else warps, dtype=torch.float64, device="cpu"
        ).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"warps cannot be read ({error}). {remedy}") from error
    if matrices.shape[1:] != (2, 3) or not 1 <= len(matrices) <= MAX_WARPS:
        raise InputError(f"warps has shape {tuple(matrices.shape)}. {remedy} Q can be 1 to {MAX_WARPS:,}.")
    linear, failed = torch.linalg.inv_ex(matrices[:, :, :2])
    inverses = torch.cat([linear, -linear @ matrices[:, :, 2:]], 2)
    unusable = (failed != 0) | ~(inverses.abs() < 1e6).flatten(1).all(1)
    if unusable.any():
        raise InputError(f"warp {int(unusable.byte().argmax())} is singular, huge or not finite. {remedy}")
    # A quarter turn must move whole pixels, although cos(π/2) is not 0 in floating point.
    inverses = torch.where((inverses - inverses.round()).abs() < 1e-12, inverses.round(), inverses) + 0.0
    labels = [f"warp {index}" for index in range(len(inverses))] if names is None else names
    return Warps(inverses, names_of("names", labels, len(inverses)), actions, border)


def identity() -> Atlas:
    """The source itself: nothing outside the `free` mask may change."""
    return affine([{}], ["identity"])


def rotations(angles: Iterable[float], actions: Sequence[str] | None = None, border: Border = "ignore") -> Atlas:
    """Turns about the centre, in degrees anticlockwise. With `border="fill"` they equal torchvision's `rotate`.

    >>> rotations([-10, 0, 10]).names
    ('rotate -10', 'rotate 0', 'rotate 10')
    """
    degrees = [number("angles", angle) for angle in angles] if isinstance(angles, Iterable) else []
    if not degrees:
        raise InputError(f"angles was {angles!r}. Pass a list of one or more angles in degrees.")
    names = names_of("angles", [f"rotate {angle + 0.0:.10g}" for angle in degrees])
    return affine([{"angle": angle} for angle in degrees], names, actions, border)


def shifts(
    offsets: int | Iterable[Sequence[float]] = 1,
    actions: Sequence[str] | None = None,
    border: Border = "ignore",
) -> Atlas:
    """Moves of the content by (down, right) pixels; or, given a radius, all whole moves within it, nearest first.

    >>> shifts(1).names[:3], shifts([(2, -0.5)]).names
    (('no shift', 'up 1', 'left 1'), ('down 2, left 0.5',))
    """
    if isinstance(offsets, Iterable):
        moves = [tuple(move) if isinstance(move, Iterable) else () for move in offsets]
    else:
        radius = whole_number("offsets", offsets, 0)
        if (2 * radius + 1) ** 2 > MAX_WARPS:
            raise InputError(f"offsets was {radius}, which gives more than {MAX_WARPS:,} shifts. Pass less.")
        steps = range(-radius, radius + 1)
        moves = sorted(((down, right) for down in steps for right in steps), key=lambda move: math.hypot(*move))
    if not moves or any(len(move) != 2 for move in moves):
        raise InputError(f"offsets was {offsets!r}. Pass a radius, or a list of (down, right) pairs.")
    moves = [tuple(number("offsets", step) for step in move) for move in moves]
    names = names_of("offsets", [_shift_name(*move) for move in moves])
    return affine([{"translate": move[::-1]} for move in moves], names, actions, border)


def _shift_name(down: float, right: float) -> str:
    parts = [("down" if down > 0 else "up", down), ("right" if right > 0 else "left", right)]
    return ", ".join(f"{word} {abs(step):.10g}" for word, step in parts if step) or "no shift"
