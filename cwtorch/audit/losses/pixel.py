"""The losses that are norms of pixel differences."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from cwtorch.atlas.base import Range
from cwtorch.audit.images import pixel_scale
from cwtorch.audit.losses.base import Loss, WitnessGroup, joined
from cwtorch_kernels.costs.op import role_costs, with_gradient
from cwtorch_kernels.dispatch import Launches, eager, is_plain, signature
from cwtorch_kernels.inputs import Comparison, Witnesses


class PixelLoss(Loss):
    """The "rmse" or "mae", weighted over a role's pixels and channels; or the "max", over those of positive weight."""

    kernel: str
    runs_user_code = False

    def __init__(self, kernel: str) -> None:
        self.kernel = kernel

    @property
    def name(self) -> str:
        return self.kernel

    def costs(self, edited: Tensor, groups: Iterable[WitnessGroup], value_range: Range) -> Tensor:
        tables = []
        for images, scope, _, memo in groups:
            launches: Launches | None = None
            if memo is not None and eager() and is_plain(edited) and is_plain(images):
                launches = memo.get((signature(edited), signature(images)), dict)
            comparison = Comparison(
                edited, Witnesses(images), scope, self.kernel, pixel_scale(edited, images, value_range)
            )
            tables.append(with_gradient(comparison, role_costs(comparison, launches=launches)))
        return joined(tables)

    def state(self) -> tuple[Any, dict[str, Tensor]]:
        return self.name, {}
