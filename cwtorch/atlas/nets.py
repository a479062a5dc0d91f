"""Finite nets over a parameter in which witnesses are not convex, with a bound on what lies between their points."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from cwtorch.atlas.base import Atlas, Callables, Range
from cwtorch.atlas.rendering import shares
from cwtorch.atlas.transforms import Transforms
from cwtorch.atlas.warps import MAX_WARPS, Border, Warps, rotations
from cwtorch.checks import number
from cwtorch.errors import InputError


def _points(low: Any, high: Any, step: Any) -> tuple[list[float], float]:
    """Even points from `low` to `high`, at most `step` apart; and how far a value between them can be from one."""
    low = number("low", low, -1e300, 1e300)
    high, step = number("high", high, low, 1e300), number("step", step, 1e-300, 1e300)
    if (high - low) / step >= MAX_WARPS:
        raise InputError(f"step was {step:g}, which gives more than {MAX_WARPS:,} witnesses. Pass a larger one.")
    gaps = math.ceil((high - low) / step - 1e-9)
    if not gaps:
        return [low], high - low
    return [(low * (gaps - index) + high * index) / gaps for index in range(gaps + 1)], (high - low) / gaps / 2


def _at(transform: Callable[[Tensor, float], Tensor], value: float, source: Tensor) -> Tensor:
    return transform(source, value)


class TransformNet(Transforms):
    kind = "net"

    def __init__(self, transform: Any, points: Sequence[float], name: str, change: float) -> None:
        if not callable(transform):
            raise InputError(f"transform was {transform!r}. Pass a function of a batch and one number.")

        super().__init__(
            {f"{name} {value + 0.0:.12g}": partial(_at, transform, value) for value in points}, [name] * len(points)
        )
        self._points, self._change = list(points), change

    def drifts(self, source: Tensor, value_range: Range) -> Iterator[Tensor]:
        yield torch.full(source.shape, self._change, device=source.device)

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {**super().state()[0], "points": self._points, "change": self._change}, {}

    @classmethod
    def from_state(cls, config: dict[str, Any], tensors: dict[str, Tensor], transforms: Callables | None) -> Self:
        name = config["actions"][0]
        if transforms is None or name not in transforms:
            raise InputError(
                f"a file cannot hold functions. Pass it again: load(path, transforms={{{name!r}: function}})."
            )
        return cls(transforms[name], config["points"], name, config["change"])


def net(
    transform: Callable[[Tensor, float], Tensor],
    low: float,
    high: float,
    step: float,
    lipschitz: float,
    name: str = "net",
) -> Atlas:
    """The witnesses `transform(source, value)` at values from `low` to `high`, at most `step` apart.

    They form one action, `name`. `lipschitz` is your bound on how fast a pixel changes with the value, in shares of
    the range per unit. `Auditor.slack` then says how far the grade over the whole interval can lie below the net's.

    >>> net(lambda x, gamma: x**gamma, 1, 2, step=0.5, lipschitz=1 / math.e, name="gamma").names
    ('gamma 1', 'gamma 1.5', 'gamma 2')
    """
    points, radius = _points(low, high, step)
    return TransformNet(transform, points, name, number("lipschitz", lipschitz, 0, 1e30) * radius)


class RotationNet(Warps):
    kind = "rotation-net"

    def __init__(self, points: Sequence[float], radius: float, border: Border) -> None:
        turns = rotations(points)
        super().__init__(turns.state()[1]["inverses"], turns.names, ["rotate"] * len(points), border)
        self._points, self._radius = list(points), radius

    def drifts(self, source: Tensor, value_range: Range) -> Iterator[Tensor]:
        """A pixel's sample point moves along an arc, so its value changes by at most length × steepest slope nearby."""
        (height, width), device = source.shape[2:], source.device
        y, x = torch.arange(height, device=device)[:, None], torch.arange(width, device=device)
        arcs = torch.hypot(y - (height - 1) / 2, x - (width - 1) / 2) * math.radians(self._radius)
        reach = math.ceil(math.hypot(height, width) / 2 * math.radians(self._radius)) + 1
        image = pad(shares(source, value_range, torch.float32), (2, 2, 2, 2))
        # In a cell of four pixels, the bilinear slope along an axis lies between those of the cell's two edges.
        across, down = image.diff(dim=3).abs(), image.diff(dim=2).abs()
        slopes = torch.hypot(across[:, :, 1:].maximum(across[:, :, :-1]), down[..., 1:].maximum(down[..., :-1]))
        slopes = max_pool2d(max_pool2d(slopes, (2 * reach + 1, 1), 1, (reach, 0)), (1, 2 * reach + 1), 1, (0, reach))
        for warp in self._in_pixels(height, width, device, torch.float32):
            columns = (warp[0] * x + warp[1] * y + warp[2] + 2).clamp(0, width + 2).long()
            rows = (warp[3] * x + warp[4] * y + warp[5] + 2).clamp(0, height + 2).long()
            yield (arcs * slopes[:, :, rows, columns]).clamp(max=2)  # values in range differ by no more

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return {**super().state()[0], "points": self._points, "radius": self._radius}, {}

    @classmethod
    def from_state(cls, config: dict[str, Any], tensors: dict[str, Tensor], transforms: Callables | None) -> Self:
        return cls(config["points"], config["radius"], config["border"])


def rotation_net(low: float, high: float, step: float, border: Border = "ignore") -> Atlas:
    """`rotations` from `low` to `high` degrees, at most `step` apart, as one action, "rotate".

    It needs no Lipschitz constant: `Auditor.slack` derives one from each source's gradients.

    >>> rotation_net(-5, 5, step=4).names
    ('rotate -5', 'rotate -1.666666667', 'rotate 1.666666667', 'rotate 5')
    """
    return RotationNet(*_points(low, high, step), border)
