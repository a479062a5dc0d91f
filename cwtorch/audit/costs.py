"""Regional costs: how far each witness is from the edit in each role."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cwtorch.atlas.base import Range, Witnesses
from cwtorch.atlas.rendering import images_of
from cwtorch.audit import images
from cwtorch.audit.perceptual import FeatureDistance, Structural
from cwtorch.audit.roles import Roles
from cwtorch.audit.scope import Scope, check_roles, checked_free, scope_of
from cwtorch.checks import number
from cwtorch.errors import InputError
from cwtorch_kernels.costs.op import costs_op
from cwtorch_kernels.costs.reference import finish

Loss = str | FeatureDistance
LOSSES = ("rmse", "mae", "max", "dssim")


def checked_loss(loss: Any) -> Loss:
    if not isinstance(loss, FeatureDistance) and loss not in LOSSES:
        raise InputError(f"loss was {loss!r}. Pass one of {', '.join(map(repr, LOSSES))}, or a cw.FeatureDistance.")
    return loss if isinstance(loss, FeatureDistance) else str(loss)


def is_pixel_loss(loss: Loss) -> bool:
    """Whether the cost kernel computes it from the images directly."""
    return isinstance(loss, str) and loss != "dssim"


class Comparison(NamedTuple):
    """A batch of edits and their witnesses, ready for the cost kernel."""

    edited: Tensor
    witnesses: Witnesses
    scope: Scope
    loss: Loss
    value_range: Range

    def costs(self, wanted: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Costs (B,Q,M), which are 0 outside `wanted`; and which pairs (B,) are far out of range."""
        if not is_pixel_loss(self.loss):
            return self.against([self.witnesses]), self.strays()
        (members, boxes, table, _), keep, support, *_ = self.scope
        pictures, warps, whole = self.witnesses
        levels = images.levels(self.edited, pictures, self.value_range)
        return costs_op(
            self.edited,
            pictures,
            warps,
            members,
            boxes,
            keep,
            support,
            wanted,
            str(self.loss),
            table,
            whole,
            levels,
        )[:2]

    def strays(self) -> Tensor:
        """The second result of `costs` alone."""
        with torch.no_grad():
            return self._replace(loss="rmse").costs()[1]

    def against(self, groups: Iterable[Witnesses]) -> Tensor:
        """The costs (B,Q,M) of other witnesses, which come in groups."""
        if is_pixel_loss(self.loss):
            return torch.cat([self._replace(witnesses=group).costs()[0] for group in groups], 1)
        loss, support = Structural() if isinstance(self.loss, str) else self.loss, self.scope.support
        maps = loss.maps(
            self.edited, images_of(groups, self.value_range), self.scope.keep, self.value_range, support.dtype
        )
        means = torch.cat([self.pooled(each[:, :, None], "mae") for each in maps], 1)
        return finish(means, torch.ones_like(support), 1, "rmse", 1) if loss.squared else means

    def pooled(self, errors: Tensor, loss: str) -> Tensor:
        """The costs (B,Q,M) of `errors` (B,Q,C,H,W), which are shares of the range."""
        black = errors.new_zeros(errors.shape[4]).expand(errors.shape[0], *errors.shape[2:])
        return Comparison(black, Witnesses(errors), self.scope, loss, (0.0, 1.0)).costs()[0]

    def first(self) -> "Comparison":
        """The comparison of the first pair alone."""
        layout, keep, support, *_ = self.scope
        layout = layout._replace(members=layout.members[:1], boxes=layout.boxes[:1])
        scope = self.scope._replace(layout=layout, keep=None if keep is None else keep[:1], support=support[:1])
        witnesses = self.witnesses._replace(images=self.witnesses.images[:1])
        return self._replace(edited=self.edited[:1], witnesses=witnesses, scope=scope)

    def thinned(self, step: int) -> "Comparison":
        """The same comparison on every `step`-th row, with the same divisors, so that its costs are lower bounds.

        `step` is a power of two, by which warps are scaled with no rounding.
        """
        layout, keep, (pictures, warps, whole) = self.scope.layout, self.scope.keep, self.witnesses
        if warps is None:
            pictures = pictures[..., ::step, :]
        else:
            warps = warps.clone()
            warps[:, 1::3] *= step
        boxes = torch.cat([(layout.boxes[..., :2] + (step - 1)) // step, layout.boxes[..., 2:]], 2)
        layout = layout._replace(members=layout.members[..., ::step, :], boxes=boxes)
        scope = self.scope._replace(layout=layout, keep=None if keep is None else keep[:, ::step])
        return self._replace(edited=self.edited[:, :, ::step], witnesses=Witnesses(pictures, warps, whole), scope=scope)


def regional_costs(
    edited: Tensor,
    witnesses: Tensor,
    roles: Roles,
    loss: Loss = "rmse",
    free: Tensor | None = None,
    value_range: Range = (0, 1),
    *,
    min_support: float = 0.25,
    sync: bool = True,
) -> Tensor:
    """The cost (B,Q,M) of each witness in each role, as a fraction of `value_range`.

    It is float32, or float64 if an input is, and differentiable in `edited` and `witnesses`. An empty role costs 0.

    Args:
        edited: (B,C,H,W).
        witnesses: (B,Q,C,H,W).
        loss: "rmse" or "mae", weighted over a role's pixels and channels; or "max", over those of positive weight.
            "dssim" is the mean of (1 − SSIM) / 2, and a `FeatureDistance` compares a network's feature maps.
        free: (B,H,W) or (B,1,H,W); pixels other than 0 may change, and are ignored.
        value_range: black and white. uint8 is mapped onto it; other integers need it in raw units.
        min_support: a role's divisor is at least this share of its full weight.
        sync: whether values may be read on the host. If not, a pair far out of range gets NaN, not an error.

    >>> from cwtorch import grid
    >>> edited = torch.tensor([[[[0.0, 0.0, 0.5, 0.5]]]])
    >>> regional_costs(edited, torch.zeros(1, 1, 1, 1, 4), grid(1, 2))
    tensor([[[0.0000, 0.5000]]])
    """
    value_range = images.checked_range(value_range)
    images.check_pairs("witnesses", witnesses, 5, edited, value_range)
    check_roles(roles, edited)
    dtype, least = images.working_dtype(edited, witnesses), number("min_support", min_support, 0, 1)
    scope = scope_of(roles, edited, dtype, checked_free(free, edited), least)
    costs, stray = Comparison(edited, Witnesses(witnesses), scope, checked_loss(loss), value_range).costs()
    if not images.may_sync(sync, stray):
        return torch.where(stray[:, None, None], torch.nan, costs)
    if stray.any():
        raise images.range_error(stray, {"edited": edited, "witnesses": witnesses}, value_range)
    return costs
