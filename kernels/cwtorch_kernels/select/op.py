"""The selection ops. `reference.py` describes them. They pass no gradient, and kernels give a `Packed` result."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from cwtorch_kernels.dispatch import Launches, Op
from cwtorch_kernels.select import reference
from cwtorch_kernels.select.fields import Selection

SELECT_WITNESS = Op(reference.select_witness, reference.allocate, fields=Selection, mutates=["totals"])
ADD_TO_TOTALS = Op(reference.add_to_totals, lambda *_, **__: None, mutates=["totals"])


class Evidence(NamedTuple):
    """What a batch is decided from. `reference.select_witness` describes the fields."""

    costs: Tensor
    support: Tensor | None = None
    pixels: Tensor | None = None
    least_pixels: Tensor | None = None
    area: int = 1
    reasons: Tensor | None = None
    source: Tensor | None = None
    miniature: tuple[float, ...] = ()


class Tally(NamedTuple):
    """A metric's running sums, and flags (B,) on the pairs to add to them; None for all."""

    totals: Tensor
    counted: Tensor | None = None


def select_witness(
    evidence: Evidence,
    *,
    allowed: Tensor | None,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
    locate: bool = False,
    tally: Tally | None = None,
    launches: Launches | None = None,
) -> Selection:
    costs, support, pixels, least_pixels, area, reasons, source, miniature = evidence
    return SELECT_WITNESS(
        *(costs, support, pixels, least_pixels, allowed, reasons, source, *(tally or (None, None))),
        threshold=threshold,
        exceptions=exceptions,
        diagnostics=diagnostics,
        locate=locate,
        area=area,
        miniature=miniature,
        launches=launches,
    )


def repeat_selection(
    evidence: Evidence, *, allowed: Tensor | None, launches: Launches
) -> Callable[[Tensor, Tensor], Selection]:
    """`select_witness` again, as `launches` has it with no tally, as a function of only the costs and the sources."""
    launch, fixed = launches[SELECT_WITNESS], (evidence.support, evidence.pixels, evidence.least_pixels, allowed, None)
    if evidence.source is None:
        return lambda costs, source: launch(costs, *fixed, None, None, None)
    return lambda costs, source: launch(costs, *fixed, source, None, None)


def add_to_totals(
    tally: Tally,
    *,
    reason: Tensor,
    grade: Tensor,
    requested: Tensor,
    local: Tensor,
    repair: Tensor,
    blocked: Tensor,
    threshold: float,
    launches: Launches | None = None,
) -> None:
    ADD_TO_TOTALS(*tally, reason, grade, requested, local, repair, blocked, threshold=threshold, launches=launches)
