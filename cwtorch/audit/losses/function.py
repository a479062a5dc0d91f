"""A plain function as a loss."""

from collections.abc import Callable

from torch import Tensor

from cwtorch.audit.losses.base import Loss

ErrorFunction = Callable[[Tensor, Tensor], Tensor]


class FunctionLoss(Loss):
    """`function` takes the place of `Loss.errors`."""

    def __init__(self, function: ErrorFunction) -> None:
        self.function = function

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    def errors(self, edited: Tensor, witnesses: Tensor) -> Tensor:
        return self.function(edited, witnesses)
