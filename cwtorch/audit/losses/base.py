"""What an auditor asks of a loss."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from cwtorch.atlas.base import Range
from cwtorch.atlas.rendering import shares
from cwtorch.checks import described
from cwtorch.errors import InputError
from cwtorch.memo import Memo
from cwtorch_kernels.costs.op import role_costs, with_gradient
from cwtorch_kernels.inputs import Comparison, Scope, Witnesses

ROUNDING = 1e-6
"""An error may be this far below 0, as 1 − cosine can be."""


class WitnessGroup(NamedTuple):
    """Some consecutive witnesses of a batch, which are judged on the same pixels."""

    images: Tensor
    """(B,q,C,H,W): uint8, or numbers in the value range."""
    scope: Scope
    """Its `keep` holds those pixels, and it has no `known`."""
    surroundings: Scope | None = None
    """Where each witness has pixels of its own, one scope for all groups, which keeps those that any is judged on."""
    memo: Memo | None = None
    """If the scope will serve later calls too, a place for what follows from it alone."""


class Loss:
    """How far a witness is from the edit in each role. To write one, subclass this and define `errors`.

    A loss never changes once built. One that has an alias, such as "rmse", is equal to it.

    >>> import cwtorch as cw
    >>> class Brightness(cw.Loss):
    ...     def errors(self, edited, witnesses):
    ...         return (edited[:, None] - witnesses).mean(2).abs()
    >>> cw.regional_costs(torch.full((1, 3, 4, 4), 0.25), torch.zeros(1, 1, 3, 4, 4), cw.grid(1, 2), Brightness())
    tensor([[[0.2500, 0.2500]]])
    """

    kernel: str | None = None
    """The cost kernel's name for this loss, if it is a norm of pixel differences. Only such a loss is fused with its
    atlas, can be pruned, and bounds what lies between the points of a net."""
    runs_user_code: ClassVar[bool] = True
    """Whether it may draw random numbers, give negative errors, or change without its state showing that."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, str) and other == self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def errors(self, edited: Tensor, witnesses: Tensor) -> Tensor:
        """Errors (B,Q,H,W), not negative, of witnesses (B,Q,C,H,W) against edits (B,C,H,W). A role costs their mean.

        The images are floats from 0 to 1, and grey where nothing is audited. They may be only some of a batch's pairs
        and witnesses, so each must be treated alone.
        """
        raise NotImplementedError(f"{self.name} has no errors of its own. Define errors(self, edited, witnesses).")

    def costs(self, edited: Tensor, groups: Iterable[WitnessGroup], value_range: Range) -> Tensor:
        """The costs (B,Q,M) of all witnesses, differentiable. A witness with a negative error has negative costs."""
        tables = []
        for images, scope, *_ in groups:
            edit, edit_holes = prepared(edited, scope.keep, value_range, scope.support.dtype)
            witnesses, holes = prepared(images, scope.keep, value_range, scope.support.dtype)
            with torch.autocast(edited.device.type, enabled=False):
                errors = self.errors(edit, witnesses)
            if not isinstance(errors, Tensor) or errors.shape != holes.shape or errors.device != edited.device:
                raise InputError(
                    f"the loss {self.name!r} returned {described(errors)} for witnesses {tuple(images.shape)}. "
                    f"Make it return one error for each pixel, {tuple(holes.shape)}, on the images' device."
                )
            errors = errors.to(scope.support.dtype) + (edit_holes[:, None] + holes)
            audited = errors.detach() if scope.keep is None else torch.where(scope.keep[:, None], errors.detach(), 0)
            negative = audited.amin((2, 3))[:, :, None] < -ROUNDING
            tables.append(torch.where(negative, -1, role_means(errors, scope)))
        return joined(tables)

    def calibration(self) -> list[float]:
        """The numbers that a calibration has set in the loss itself, which a checkpoint keeps with the threshold."""
        return []

    def with_calibration(self, numbers: Sequence[float]) -> "Loss":
        """The loss with those numbers; with none, as it was before any calibration."""
        if numbers:
            raise InputError(f"the checkpoint was calibrated with another loss than {self.name!r}. Use the same one.")
        return self

    def state(self) -> tuple[Any, dict[str, Tensor]]:
        """JSON and tensors that identify the loss in a saved auditor."""
        return {"name": self.name}, {}


def prepared(
    images: Tensor, keep: Tensor | None, value_range: Range, dtype: torch.dtype, *, outside: Tensor | float = 0.5
) -> tuple[Tensor, Tensor]:
    """Fresh images (B,...,C,H,W) from 0 to 1; and a map (B,...,H,W) of 0, with NaN at their holes.

    Pixels that are not in `keep` show `outside`, which is grey by default. A hole is a value that is not finite. It is
    set to 0, so that gradients stay finite, and no loss can hide it.
    """
    images = shares(images, value_range, dtype)
    if keep is not None:
        images = torch.where(keep[:, None] if images.dim() == 4 else keep[:, None, None], images, outside)
    return images.nan_to_num(0, 0, 0), images.detach().sum(-3) * 0


def pooled(errors: Tensor, scope: Scope, kernel: str) -> Tensor:
    """The costs (B,Q,M) of differences (B,Q,C,H,W) that are shares of the range, under a pixel loss."""
    black = errors.new_zeros(errors.shape[4]).expand(errors.shape[0], *errors.shape[2:])
    comparison = Comparison(black, Witnesses(errors), scope, kernel)
    return with_gradient(comparison, role_costs(comparison))


def role_means(errors: Tensor, scope: Scope) -> Tensor:
    """Each role's mean (B,Q,M) of errors (B,Q,H,W)."""
    return pooled(errors[:, :, None], scope, "mae")


def joined(tables: list[Tensor]) -> Tensor:
    """The groups' costs (B,q,M) as one table."""
    return tables[0] if len(tables) == 1 else torch.cat(tables, 1)
