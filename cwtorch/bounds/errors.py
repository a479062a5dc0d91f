"""The errors for a program that has no answer, or none that float64 can hold."""

from collections.abc import Sequence

from cwtorch.errors import InputError, SolverError


class InfeasibleError(InputError):
    """No coupling of the marginals meets the restrictions.

    Attributes:
        deficiency: the Hall deficiency, which is the least budget that the relation needs.
        states: the factual states that hold more mass than the relation lets them send.
        item: the index of the first infeasible program of a batch; () without a batch.
    """

    def __init__(
        self, message: str, deficiency: float = 0.0, states: Sequence[int] = (), item: tuple[int, ...] = ()
    ) -> None:
        super().__init__(message)
        self.deficiency, self.states, self.item = deficiency, list(states), item


class PrecisionError(InputError, SolverError):
    """Payoffs or weights span so many orders of magnitude that rounding would decide the result."""
