"""An exact audit that reads few cells.

The grade needs every cell of the best witness, but of each other one only proof that s+1 cells cost more. A probe of
a few rows gives a lower bound on every cell, since the other rows can only add to it. That often is the proof;
otherwise it shows which cells to read more closely. On the CPU one kernel searches a grid, pair by pair. Elsewhere
the number of rounds is fixed, so that nothing is read on the host.
"""

import math

import torch
from torch import Tensor

from cwtorch.audit.evaluate.batch import PairBatch, Request
from cwtorch.audit.evaluate.fused import FusedEvaluator
from cwtorch.audit.images import working_dtype
from cwtorch.audit.settings import Settings
from cwtorch_kernels import dispatch
from cwtorch_kernels.costs.bytewise import suits_byte_sums
from cwtorch_kernels.costs.op import probe_costs, refine_costs, search_costs
from cwtorch_kernels.dispatch import Launches, transformed
from cwtorch_kernels.inputs import Comparison
from cwtorch_kernels.prune.op import plan_round
from cwtorch_kernels.select.op import Evidence

ROUNDS = {"cpu": 6, "cuda": 4}
"""Each takes two launches, which cost the CPU little beside the cells that a better guess spares."""
LEAST_SIDE, SPARSEST_PROBE = 16, 32
LEAST_WITNESSES = {"cpu": 8, "cuda": 16}
THREADS_A_PAIR = 8
"""A search takes one thread a pair, so with more than these for each, a full evaluation is as fast."""
LEAST_WORK = {"cpu": 1 << 26, "cuda": 1 << 30}
"""Stored values below which a full evaluation takes less time than the rounds. A warped value counts as four."""


def _role_height(batch: PairBatch) -> float:
    return float(batch.edited.shape[2] / math.sqrt(len(batch.roles)))


def _probe_step(batch: PairBatch) -> int:
    """The probe reads one row in this many."""
    return min(max(1 << int(math.log2(max(_role_height(batch), 1))), LEAST_SIDE), SPARSEST_PROBE)


def _sums_bytes(settings: Settings, batch: PairBatch, shifts: tuple[int, ...]) -> bool:
    loss, grid = settings.loss.kernel or "", batch.roles.cells or ()
    return suits_byte_sums(batch.edited, batch.source, loss=loss, grid=grid, shifts=shifts)


def should_prune(settings: Settings, batch: PairBatch) -> bool:
    """Whether pruning is likely to beat a full evaluation of such batches."""
    count, device = len(settings.atlas.names), batch.edited.device
    if device.type not in LEAST_WORK or count < LEAST_WITNESSES[device.type]:
        return False
    dtype = working_dtype(batch.source, batch.edited)
    _, warps, shifts = next(settings.atlas.witnesses(batch.source, settings.value_range, dtype))
    if device.type == "cuda" and (shifts or not batch.roles.cells):  # their kernels read every row there
        return False
    if device.type == "cpu" and _sums_bytes(settings, batch, shifts):
        return False
    work = batch.edited.numel() * count * (1 if warps is None or shifts else 4)
    few_cells = 8 * (settings.exceptions + 1) <= len(batch.roles) and _role_height(batch) >= LEAST_SIDE
    if not few_cells or work < LEAST_WORK[device.type]:
        return False
    if torch.compiler.is_compiling():
        return True
    if device.type == "cpu" and batch.roles.cells and torch.get_num_threads() > THREADS_A_PAIR * len(batch.edited):
        return False
    return not transformed() and dispatch.backend_of(device) is not None


class PrunedEvaluator(FusedEvaluator):
    """Every field equals that of a full evaluation bit for bit, the choice of certificate aside."""

    reads_every_cell = False

    def __init__(self, settings: Settings, batch: PairBatch) -> None:
        super().__init__(settings, batch)
        on_cpu = (self.device.type if torch.compiler.is_compiling() else dispatch.backend_of(self.device)) == "cpu"
        self._searches = on_cpu and bool(batch.roles.cells)
        self._step, self._rounds = _probe_step(batch), ROUNDS["cpu" if on_cpu else "cuda"]
        self._looks_first = len(batch.edited) >= 4 and on_cpu and self._launches is not None

    def _deciding_evidence(
        self,
        comparison: Comparison,
        batch: PairBatch,
        request: Request,
        allowed: Tensor | None,
        launches: Launches | None,
    ) -> Evidence:
        def kept(step: str) -> Launches | None:
            return None if launches is None else launches.setdefault(step, {})

        source = batch.source if request.check_range else None
        if self._searches:
            table = search_costs(
                comparison,
                allowed=allowed,
                threshold=request.threshold,
                exceptions=self.settings.exceptions,
                diagnostics=request.diagnostics,
                launches=launches,
            )
            return self._evidence(table, comparison.scope, source=source)
        if self._looks_first and self._starts_like_noise(comparison):
            return super()._deciding_evidence(comparison, batch, request, allowed, launches)
        table, read = probe_costs(comparison, step=self._step, launches=kept("probe")), None
        evidence = self._evidence(table, comparison.scope, source=source)
        for turn in range(self._rounds):
            row_steps, read = plan_round(
                evidence,
                read=read,
                allowed=allowed,
                loss=comparison.loss,
                probe_step=self._step,
                threshold=request.threshold,
                exceptions=self.settings.exceptions,
                diagnostics=request.diagnostics,
                last=turn == self._rounds - 1,
                launches=kept(f"round {turn}"),
            )
            refine_costs(comparison, table, row_steps=row_steps, probe_step=self._step, launches=kept("refine"))
        return evidence

    def _starts_like_noise(self, comparison: Comparison) -> bool:
        """Whether the first pair's witnesses are all close rivals with even costs, which no few cells can beat."""
        scope, witnesses = comparison.scope, comparison.witnesses
        layout = scope.layout._replace(members=scope.layout.members[:1], boxes=scope.layout.boxes[:1])
        scope = scope._replace(
            layout=layout, keep=None if scope.keep is None else scope.keep[:1], support=scope.support[:1]
        )
        first = comparison._replace(
            edited=comparison.edited[:1], witnesses=witnesses._replace(images=witnesses.images[:1]), scope=scope
        )
        probe = probe_costs(first, step=self._step, launches=self.launches(("first pair", comparison.check_range)))[0]
        grades = probe.amax(1)
        return bool((grades < torch.minimum(1.5 * grades.min(), 1.8 * probe.mean(1))).all())
