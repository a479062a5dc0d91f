"""The op that plans a round of pruning. `reference.py` describes it."""

from torch import Tensor

from cwtorch_kernels.dispatch import Launches, Op
from cwtorch_kernels.prune import reference
from cwtorch_kernels.prune.reference import Round
from cwtorch_kernels.select.op import Evidence

PLAN_ROUND = Op(reference.plan_round, reference.allocate, fields=Round)


def plan_round(
    evidence: Evidence,
    *,
    read: Tensor | None,
    allowed: Tensor | None,
    loss: str,
    probe_step: int,
    threshold: float,
    exceptions: int,
    diagnostics: bool,
    last: bool,
    launches: Launches | None = None,
) -> Round:
    return PLAN_ROUND(
        *(evidence.costs, read, evidence.support, evidence.pixels, evidence.least_pixels, allowed),
        loss=loss,
        probe_step=probe_step,
        threshold=threshold,
        exceptions=exceptions,
        diagnostics=diagnostics,
        last=last,
        launches=launches,
    )
