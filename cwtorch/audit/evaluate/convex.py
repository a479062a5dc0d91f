"""Audits under a convex atlas: pixels become Gram matrices on their device, and the host solves the programs."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cwtorch.atlas.convex import Convex
from cwtorch.atlas.domains import Array
from cwtorch.atlas.rendering import scale_of
from cwtorch.audit.costs import Comparison
from cwtorch.audit.verdict import Evidence, Verdict, decide
from cwtorch.errors import InputError
from cwtorch_kernels.gram.op import gram_op
from cwtorch_kernels.minimax.reference import Fit, Problem, Strata

TOLERANCE = 1e-6
"""A pair is valid only if the bounds on its grade are this close, as a share of the value range."""
MAX_BRANCHES = 100_000
"""The most sets of exceptions that one search may have to try."""
REPAIR_SOLVES = 64
"""Solves that a verdict may spend on proving a witness's repair number."""


@dataclass(frozen=True, eq=False)
class ConvexVerdict(Verdict):
    """A `Verdict` whose witnesses have parameters. With an `action`, the added fields speak of `requested`.

    The certificate has at most Σ(dₐ+1) roles if there are no exceptions (Theorem 5). `repair` is a number of roles
    that some parameters achieve.

    Attributes:
        parameters: (B,D) float64: those of the best witness, padded with 0. NaN for an invalid pair.
        lower, upper: float64 bounds on the grade. `parameters` attain the upper one; the certificate proves the lower.
        repair_lower: no fewer roles will do. Where it equals `repair`, that is exact. None without diagnostics.
    """

    parameters: Tensor
    lower: Tensor
    upper: Tensor
    repair_lower: Tensor | None


def _strata(atlas: Convex, channels: int) -> tuple[Strata, Array]:
    """The atlas as the solver takes it, and the map (Q,D,N) from its points to parameters."""
    domains = atlas.domains(channels)
    charts, placements = [each.chart for each in domains], [atlas.placement(len(each), channels) for each in domains]
    sizes = np.array([chart.walls.shape[::-1] for chart in charts])
    count, (size, faces), (groups, planes, _) = len(charts), sizes.max(0), np.max([p.shape for p in placements], 0)
    lifts, embeddings = np.zeros((count, groups, planes + 1, size)), np.zeros((count, max(map(len, domains)), size))
    walls, reach = np.zeros((count, faces, size)), np.zeros((count, 2, size))
    for q, (chart, placement, (n, k)) in enumerate(zip(charts, placements, sizes, strict=True)):
        lifts[q, :, : placement.shape[1], :n] = placement @ chart.embedding
        lifts[q, :, placement.shape[1], 0] = -1  # the edit is the last plane
        embeddings[q, : len(chart.embedding), :n], walls[q, :k, :n], reach[q, :, :n] = chart
    return Strata(lifts, walls, reach, sizes), embeddings


def _check_search(strata: Strata, roles: int, exceptions: int) -> None:
    size = int(strata.sizes[:, 0].max())
    fewest = min(exceptions, roles - exceptions)
    if exceptions * math.log(size) > math.log(MAX_BRANCHES) and (
        fewest > 20 or math.comb(roles, fewest) > MAX_BRANCHES
    ):
        raise InputError(
            f"exceptions was {exceptions}, and with {size - 1} parameters and {roles} roles an exact search may try "
            f"more than {MAX_BRANCHES:,} sets. Pass at most {int(math.log(MAX_BRANCHES, size))}, or use fewer roles."
        )


class Programs(NamedTuple):
    """The convex programs of a batch, on the host."""

    strata: Strata
    embeddings: Array
    problem: Problem
    exceptions: int

    def fit(self, threshold: float = 0, budget: int = 0) -> Fit:
        from cwtorch_kernels.minimax.cpu import fit

        return fit(self.strata, self.problem, self.exceptions, threshold, budget)

    def parameters(self, points: Array) -> Array:
        """From points (B,Q,N) to parameters (B,Q,D)."""
        return np.asarray((self.embeddings * points[:, :, None]).sum(3))


class ConvexAudit:
    """One part of a batch. `comparison` holds the sources in place of witnesses, and `units` (Q,1) divide the costs."""

    def __init__(
        self,
        atlas: Convex,
        source: Tensor,
        comparison: Comparison,
        units: Tensor | None,
        allowed: Tensor | None,
        exceptions: int,
    ) -> None:
        self.atlas, self.source, self.comparison, self.units, self.allowed = atlas, source, comparison, units, allowed
        edited, _, scope, _, value_range = comparison
        pairs, channels, count, roles = len(edited), edited.shape[1], len(atlas.names), scope.support.shape[1]
        strata, embeddings = atlas._memo.get(("strata", channels), lambda: _strata(atlas, channels))
        _check_search(strata, roles, exceptions)
        _, groups, planes, _ = strata.lifts.shape
        grams = np.zeros((pairs, count, roles, groups, planes, planes))
        with torch.no_grad():
            self.stray = comparison.strays()
            for q, basis in enumerate(atlas.bases(source, value_range, scope.support.dtype)):
                levels = [*scale_of(edited, value_range), *scale_of(basis, value_range)]
                gram = gram_op(edited, basis, scope.layout.members, scope.layout.boxes, scope.keep, atlas.split, levels)
                if count == 1:
                    grams = gram.cpu().numpy()[:, None]
                else:
                    grams[:, q, ..., : gram.shape[3], : gram.shape[3]] = gram.cpu().numpy()

        def host(tensor: Tensor | None, columns: int) -> np.ndarray:
            return np.ones((pairs, columns), bool) if tensor is None else tensor.cpu().expand(pairs, -1).numpy()

        divisors = channels * host(scope.support.double(), roles)
        scales = np.ones(count) if units is None else units[:, 0].double().cpu().numpy()
        problem = Problem(grams, divisors, host(scope.active, roles), host(allowed, count), scales)
        self.programs = Programs(strata, embeddings, problem, exceptions)

    def _on_device(self, array: Any, dtype: torch.dtype | None = None) -> Tensor:
        return torch.from_numpy(array).to(self.source.device, dtype)

    def evidence(self, fit: Fit) -> Evidence:
        """The costs at each witness's best parameters. Their gradients hold those parameters fixed."""
        comparison, scope = self.comparison, self.comparison.scope
        costs = self._on_device(fit.costs, scope.support.dtype)
        if torch.is_grad_enabled() and (comparison.edited.requires_grad or self.source.requires_grad):
            parameters = self._on_device(self.programs.parameters(fit.points))
            groups = self.atlas.witnesses(self.source, comparison.value_range, costs.dtype, parameters)
            rendered = comparison.against(groups)
            rendered = rendered if self.units is None else rendered / self.units
            costs = torch.where(rendered.isfinite() & (costs > 0), costs + (rendered - rendered.detach()), costs)
        return Evidence(costs, scope.active, scope.audited, self.stray)

    def _unproved(self, fit: Fit) -> Tensor:
        """Pairs (B,) where a witness with an open gap could still be the best, overall or within the action."""
        problem, found = self.programs.problem, np.zeros(len(fit.bounds), bool)
        for among in (np.ones_like(problem.allowed), problem.allowed):
            upper = np.where(among, fit.bounds[..., 1], np.inf).min(1, keepdims=True)
            found |= (among & (fit.bounds[..., 0] + TOLERANCE / problem.units < upper)).any(1)
        return self._on_device(found)

    def _attached(self, plain: Verdict, costs: Tensor, fit: Fit) -> Verdict:
        """The envelope theorem: the gradient of a grade is the mixture of its roles', by their dual weights."""
        weights = self._on_device(fit.weights, costs.dtype)
        mixed = (weights * torch.where(weights > 0, costs, 0)).sum(2)

        def attach(grade: Tensor, witness: Tensor) -> Tensor:
            own = mixed.gather(1, witness[:, None])[:, 0]
            return torch.where(grade.isfinite(), grade + (own - own.detach()), grade)

        if plain.requested is not None and plain.requested_witness is not None:
            plain = replace(plain, requested=attach(plain.requested, plain.requested_witness))
        return replace(plain, grade=attach(plain.grade, plain.witness))

    def verdict(self, fit: Fit, threshold: float, diagnostics: bool) -> ConvexVerdict:
        """That of the table at the best parameters, with the fields that other parameters bear on replaced."""
        evidence, exceptions, allowed = self.evidence(fit), self.programs.exceptions, self.programs.problem.allowed
        table = evidence._replace(costs=evidence.costs.detach(), stray=self.stray | self._unproved(fit))
        plain = decide(table, self.allowed, threshold, exceptions, diagnostics)
        plain = replace(plain, certificate=self._on_device((fit.proofs & allowed[:, :, None]).any(1)))
        if evidence.costs.requires_grad:
            plain = self._attached(plain, evidence.costs, fit)
        chosen = plain.witness if plain.requested_witness is None else plain.requested_witness
        solved, least = (plain.grade if plain.requested is None else plain.requested).isfinite(), None
        if plain.repair is not None and plain.local is not None:
            local = torch.where(plain.valid, self._on_device(fit.local, plain.local.dtype), torch.inf)
            # Rounding at the threshold must not make the repair number disagree with the verdict.
            ends = self._on_device(fit.repairs)[:, :2].T.maximum(torch.where(plain.accepted, 0, exceptions + 1))
            least, most = torch.where(solved, ends.minimum(plain.repair), fit.costs.shape[2])
            plain = replace(plain, local=local.minimum(plain.local), repair=most)
        parameters = self._on_device(self.programs.parameters(fit.points)).take_along_dim(chosen[:, None, None], 1)
        bounds = self._on_device(np.where(allowed[..., None], fit.bounds, np.inf).min(1))
        lower, upper = torch.where(self.stray, torch.inf, bounds.T)
        parameters = torch.where(solved[:, None], parameters[:, 0], torch.nan)
        return ConvexVerdict(**vars(plain), parameters=parameters, lower=lower, upper=upper, repair_lower=least)
