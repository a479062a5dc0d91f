"""The sharp range of P(Y′ = j | Y = i) over every coupling of one node's factual and counterfactual laws.

A coupling can be chosen for each of the K configurations of the node's parents apart. Where the chance of each
configuration is fixed, the ranges therefore add. `upstream` also varies those chances.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from cwtorch.bounds import Relation, sharp_bounds

TINY = 1e-290
_FEASIBLE = 1e-9
_RESOLVED = 1e-6


@dataclass(frozen=True)
class CouplingRanges:
    """A discrete node's ranges over couplings, for N rows.

    Attributes:
        bounds: (N,C,2) for the fitted laws.
        sharp: (N,) whether couplings are known to attain those ends.
        ends: (2,C,N,S) for the laws of each posterior draw.
        logs: (N,S) the log weights of those draws.
    """

    bounds: Tensor
    sharp: Tensor
    ends: Tensor
    logs: Tensor


@dataclass(frozen=True)
class Worlds:
    """One node's draws in both worlds.

    Attributes:
        observed: (N,) the factual class.
        same: (K,N,S or 1) where a configuration is the factual one.
        chance: (K,N,S) of each configuration.
        before, after: (N,S) weights of the draws before and after seeing `observed`.
        p, q: (C,N,S) the factual laws and (C,K,N,S) the counterfactual ones.
    """

    observed: Tensor
    same: Tensor
    chance: Tensor
    before: Tensor
    after: Tensor
    p: Tensor
    q: Tensor

    @cached_property
    def kept(self) -> Tensor:
        return self.chance * self.same

    @cached_property
    def moved(self) -> Tensor:
        return self.chance - self.kept

    @cached_property
    def factual(self) -> Tensor:
        """(C,N) whether a class is the observed one."""
        return self.observed == torch.arange(len(self.p), device=self.p.device)[:, None]

    @cached_property
    def seen(self) -> Tensor:
        """(N,S) the chance of the observed class."""
        return self.p[self.observed, torch.arange(len(self.observed), device=self.p.device)]

    @cached_property
    def evidence(self) -> Tensor:
        """(N,) its fitted chance."""
        return (self.before * self.seen).sum(-1)

    def of_each_draw(self, relation: Relation | None) -> Tensor:
        """(2,C,K,N,S) the range in each configuration. Under a relation it can be wider than the sharp one."""
        seen = self.seen.clamp_min(TINY)
        ends = _frechet(1.0, (self.q + TINY).div_(seen))
        if relation is not None:
            ends = self._within_hall_limits(ends, seen, relation.mask.to(seen.device))
        return torch.where(self.same, self.factual[:, None, :, None].to(ends), ends) if self.same.any() else ends

    def _within_hall_limits(self, ends: Tensor, seen: Tensor, allowed: Tensor) -> Tensor:
        """Narrow `ends` by Hall's condition on each single level, and on each run from the first or the last.

        A set A of factual levels fills the levels that it can reach, up to some slack. No row outside A can send
        more than the slack there. A row inside A must send all but the slack of a level that only it reaches.
        """
        eye = torch.eye(len(allowed)).to(seen)
        runs = eye.cumsum(0)
        lower, upper = ends.clone() * allowed[self.observed].T[:, None, :, None]
        obeyed = torch.ones_like(lower[0, ..., :1], dtype=torch.bool)
        for members in torch.cat([eye, runs, 1 - runs[:-1]]).unique(dim=0):
            senders = members @ allowed.to(seen)
            slack = torch.tensordot((senders > 0).to(seen), self.q, 1) - torch.tensordot(members, self.p, 1)
            obeyed &= (slack * self.before).sum(-1, keepdim=True) >= -_FEASIBLE
            slack, inside = slack.clamp_min(0), members[self.observed] > 0
            capped = (senders[:, None] > 0) & ~inside
            needed = (senders[:, None] == 1) & inside & allowed[self.observed].T
            upper = torch.where(capped[:, None, :, None], upper.minimum(slack / seen), upper)
            lower = torch.where(needed[:, None, :, None], lower.maximum((self.q - slack) / seen), lower)
        # Where the fitted laws contradict the relation, nothing is concluded from it.
        return torch.where(obeyed, torch.stack([lower.minimum(upper), upper]), ends)

    def unrestricted(self) -> Tensor:
        """(2,C,K,N) Fréchet's bounds max(0, pᵢ + qⱼ − 1) and min(pᵢ, qⱼ), over pᵢ, for each configuration."""
        share = (self.moved * self.after).sum(-1)
        weights = self.moved * self.before
        # Where probabilities underflow, the floor makes the range vacuous and not wrong.
        q = (_dot(self.q, weights) + TINY * weights.sum(-1)) / self.evidence.clamp_min(TINY)
        return _frechet(share, q)

    def restricted(self, relation: Relation) -> tuple[Tensor, Tensor, Tensor]:
        """The same under a relation, (N,) its Hall deficiency, and (N,) whether it was applied throughout."""
        p, ranges, classes = self.p, self.unrestricted(), len(self.p)
        applied = torch.ones_like(self.observed, dtype=torch.bool)
        weights = self.moved * self.before
        stuck = ~relation.mask.diagonal().to(p.device)
        deficiency = (p[stuck].sum(0) * self.kept.sum(0) * self.before).sum(-1)
        mass = weights.sum(-1)
        k, n = (mass > TINY).nonzero(as_tuple=True)
        if not len(n):
            return ranges, deficiency, applied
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
        applied[n[~solved]] = False
        return ranges, deficiency, applied

    def total(self, ranges: Tensor) -> Tensor:
        """(N,C,2) the configurations' ranges, plus the factual class where the parents stay as they were."""
        kept, moved = ((chance * self.after).sum((0, 2)) for chance in (self.kept, self.moved))
        return ((ranges.sum(2) + kept * self.factual) / (kept + moved)).clamp(0, 1).permute(2, 1, 0)


def best_filling(values: Tensor, lower: Tensor, upper: Tensor, total: Tensor | float, dim: int) -> Tensor:
    """The greatest Σ amounts·values along `dim`, which is kept, for amounts within limits that add up to `total`.

    Beyond the lower limits, the best value is filled first.
    """
    values, room = torch.broadcast_tensors(values, upper - lower)
    ranked, order = values.sort(dim, descending=True)
    extra = filled(room.gather(dim, order), total - lower.sum(dim, keepdim=True), dim)
    return (lower * values + extra * ranked).sum(dim, keepdim=True)


def filled(room: Tensor, amount: Tensor, dim: int) -> Tensor:
    """How much each place along `dim` gets, when `amount` fills them in order."""
    return (amount - room.cumsum(dim) + room).clamp_min(0).minimum(room)


def _frechet(share: Tensor | float, q: Tensor) -> Tensor:
    """(2,C,...) how much of `share` each class can take, when none takes more than `q` (C,...)."""
    others = torch.tensordot(1 - torch.eye(len(q), dtype=q.dtype, device=q.device), q, 1)
    return torch.stack([others.neg_().add_(share).clamp_min_(0), q.clamp_max(share)])


def _dot(laws: Tensor, weights: Tensor) -> Tensor:
    """(C,K,N) sums over the draws, a class at a time so that the products stay in cache."""
    return torch.stack([(law * weights).sum(-1) for law in laws])


def feasible(deficiency: Tensor) -> Tensor:
    return deficiency <= _FEASIBLE
