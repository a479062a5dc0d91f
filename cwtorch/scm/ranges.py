"""The sharp range of P(Y′ = j | Y = i) over every coupling of a node's factual and counterfactual laws.

Upstream discrete nodes keep their declared couplings, and so fix the chance of each of the K configurations
of this node's parents. A coupling can be chosen for each configuration apart, so the ranges add.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from cwtorch.bounds import Relation, sharp_bounds

_TINY = 1e-290
_FEASIBLE = 1e-9
_RESOLVED = 1e-6


@dataclass(frozen=True)
class Worlds:
    """One node's draws in both worlds.

    Attributes:
        observed: (N,) the factual class.
        moved, kept: (K,N,S) each configuration's chance where it differs from the factual one, and where not.
        before, after: (N,S) weights of the draws before and after seeing `observed`.
        evidence: (N,) the fitted chance of `observed`.
        q: (C,K,N,S) the counterfactual laws.
    """

    observed: Tensor
    moved: Tensor
    kept: Tensor
    before: Tensor
    after: Tensor
    evidence: Tensor
    q: Tensor

    def unrestricted(self) -> Tensor:
        """(2,C,K,N) Fréchet's bounds max(0, pᵢ + qⱼ − 1) and min(pᵢ, qⱼ), over pᵢ, for each configuration."""
        share = (self.moved * self.after).sum(-1)
        weights = self.moved * self.before
        # Where probabilities underflow, the floor makes the range vacuous and not wrong.
        q = (_dot(self.q, weights) + _TINY * weights.sum(-1)) / self.evidence.clamp_min(_TINY)
        others = torch.tensordot(1 - torch.eye(len(q), dtype=q.dtype, device=q.device), q, 1)
        return torch.stack([(share - others).clamp_min(0), torch.minimum(share, q)])

    def restricted(self, p: Tensor, relation: Relation) -> tuple[Tensor, Tensor]:
        """The same under a relation, for factual laws `p` (C,N,S), and (N,) its Hall deficiency."""
        ranges, classes = self.unrestricted(), len(p)
        weights = self.moved * self.before
        stuck = ~relation.mask.diagonal().to(p.device)
        deficiency = (p[stuck].sum(0) * self.kept.sum(0) * self.before).sum(-1)
        mass = weights.sum(-1)
        k, n = (mass > _TINY).nonzero(as_tuple=True)
        if not len(n):
            return ranges, deficiency
        mass, eye = mass[k, n], torch.eye(classes, dtype=p.dtype, device=p.device)
        mu0, mu1 = ((_dot(law, weights)[:, k, n] / mass).T for law in (p[:, None], self.q))
        cells = eye[self.observed[n], None, :, None] * eye[:, None]
        found = sharp_bounds(
            mu0.repeat_interleave(classes, 0),
            mu1.repeat_interleave(classes, 0),
            cells.flatten(0, 1),
            relation,
            on_infeasible="flag",
        )
        deficiency.index_add_(0, n, mass * found.deficiency.to(p)[::classes])
        lower, upper = (end.to(p).view(-1, classes).T * mass / self.evidence[n] for end in (found.lower, found.upper))
        # The solver's tolerance is absolute, so a very rare factual class keeps the unrestricted range.
        solved = found.feasible.to(p.device)[::classes] & ((mu0 * eye[self.observed[n]]).sum(-1) > _RESOLVED)
        ranges[:, :, k[solved], n[solved]] = torch.stack([lower, upper])[..., solved]
        return ranges, deficiency

    def total(self, ranges: Tensor, probs: Tensor) -> Tensor:
        """(N,C,2) the configurations' ranges, plus the factual class where the parents stay as they were."""
        kept, moved = ((chance * self.after).sum((0, 2)) for chance in (self.kept, self.moved))
        factual = self.observed == torch.arange(probs.shape[1], device=probs.device)[:, None]
        lower, upper = ((ranges.sum(2) + kept * factual) / (kept + moved)).clamp(0, 1).mT
        # A coupling often attains an end. Rounding alone must not then put the estimate outside.
        lower = torch.where((probs < lower) & (probs > lower - 1e-9), probs, lower)
        upper = torch.where((probs > upper) & (probs < upper + 1e-9), probs, upper)
        return torch.stack([lower, upper], -1)


def _dot(laws: Tensor, weights: Tensor) -> Tensor:
    """(C,K,N) sums over the draws, a class at a time so that the products stay in cache."""
    return torch.stack([(law * weights).sum(-1) for law in laws])


def feasible(deficiency: Tensor) -> Tensor:
    return deficiency <= _FEASIBLE
