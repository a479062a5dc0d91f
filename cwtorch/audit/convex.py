"""Audits under a convex atlas: pixels become Gram matrices on their device, and the host solves the programs."""

import math
from dataclasses import dataclass, fields
from typing import NamedTuple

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
            self.stray = comparison.costs()[1]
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

    def _on_device(self, array: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        return torch.from_numpy(array).to(self.source.device, dtype)

    def evidence(self, fit: Fit) -> Evidence:
        """The costs at each witness's best parameters. Their gradients hold those parameters fixed."""
        comparison, scope = self.comparison, self.comparison.scope
        costs = self._on_device(fit.costs, scope.support.dtype)
        if torch.is_grad_enabled() and (comparison.edited.requires_grad or self.source.requires_grad):
            parameters = self._on_device(self.programs.parameters(fit.points))
            groups = self.atlas.witnesses(self.source, comparison.value_range, costs.dtype, parameters)
            rendered = torch.cat([comparison._replace(witnesses=group).costs()[0] for group in groups], 1)
            rendered = rendered if self.units is None else rendered / self.units
            costs = torch.where(rendered.isfinite(), costs + (rendered - rendered.detach()), costs)
        return Evidence(costs, scope.active, scope.audited, self.stray)

    def verdict(self, fit: Fit, threshold: float, diagnostics: bool) -> ConvexVerdict:
        evidence, (_, _, problem, exceptions) = self.evidence(fit), self.programs
        costs, roles, (lowers, uppers) = evidence.costs, fit.costs.shape[2], np.moveaxis(fit.bounds, 2, 0)
        # A witness whose solve is open leaves the pair undecided only if it could still be the best.
        unproved = np.zeros(len(costs), bool)
        for among in (np.ones_like(problem.allowed), problem.allowed):
            upper = np.where(among, uppers, np.inf).min(1)
            unproved |= (among & (lowers + TOLERANCE / problem.units < upper[:, None])).any(1)
        veto = self.stray | self._on_device(unproved)
        plain = decide(
            evidence._replace(costs=costs.detach(), stray=veto), self.allowed, threshold, exceptions, diagnostics
        )
        known = {field.name: getattr(plain, field.name) for field in fields(plain)}

        if costs.requires_grad:  # the envelope theorem: the gradient of the grade is the dual mixture of the roles'
            weights = self._on_device(fit.weights, costs.dtype)
            mixed = (weights * torch.where(weights > 0, costs, 0)).sum(2)
            for name, witness in (("grade", plain.witness), ("requested", plain.requested_witness)):
                if witness is not None:
                    own = mixed.gather(1, witness[:, None])[:, 0]
                    known[name] = torch.where(known[name].isfinite(), known[name] + (own - own.detach()), known[name])

        chosen = plain.witness if plain.requested_witness is None else plain.requested_witness
        solved = (plain.grade if plain.requested is None else plain.requested).isfinite()
        parameters = self._on_device(self.programs.parameters(fit.points)).take_along_dim(chosen[:, None, None], 1)[
            :, 0
        ]
        lower = self._on_device(np.where(problem.allowed, lowers, np.inf).min(1))
        known["certificate"] = self._on_device((fit.proofs & problem.allowed[:, :, None]).any(1))
        least = None
        if plain.repair is not None:
            assert plain.local is not None
            known["local"] = torch.where(
                plain.valid, self._on_device(fit.local, costs.dtype).minimum(plain.local), torch.inf
            )
            # Rounding at the threshold must not make the repair number disagree with the verdict.
            floor = torch.where(plain.accepted, 0, exceptions + 1)
            least, most = (
                torch.where(solved, end.maximum(floor).minimum(plain.repair), roles)
                for end in self._on_device(fit.repairs)[:, :2].T
            )
            known["repair"] = most
        return ConvexVerdict(
            **known,
            parameters=torch.where(solved[:, None], parameters, torch.nan),
            lower=torch.where(self.stray, torch.inf, lower),
            upper=torch.where(self.stray, torch.inf, self._on_device(upper)),
            repair_lower=least,
        )
