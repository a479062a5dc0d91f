"""Exact joint laws of a factual and a counterfactual class, and exact samplers of the noise behind them.

Each coupling takes the two laws `p` and `q`, (...,C), from any model, and returns (...,C,C) with the factual
class in the rows. Batch shapes broadcast, and gradients flow to both laws.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cwtorch import devices, states
from cwtorch.errors import InputError
from cwtorch.scm import arguments
from cwtorch.scm.noise import abduct_gumbel, abduct_normal, abduct_uniform

__all__ = ["abduct_gumbel", "abduct_normal", "abduct_uniform", "comonotone", "gumbel_max", "independent"]


@arguments.needs_float64
def gumbel_max(p: Any, q: Any) -> Tensor:
    """The law of (argmax log p + G, argmax log q + G), for one vector G of standard Gumbel noise.

    With rₖ = qₖ/pₖ and S(t) = Σₖ max(t·pₖ, qₖ), cell (i, i) is qᵢ / S(rᵢ), and cell (i, j) is
    pᵢ qⱼ ∫ dt / S(t)² from rᵢ to rⱼ if rⱼ > rᵢ, and 0 otherwise. Zero probabilities are limits. Where two
    ratios tie the law has a kink, and the gradient is one-sided.

    >>> joint = gumbel_max([0.7, 0.2, 0.1], [0.2, 0.3, 0.5])
    >>> (joint[0] / 0.7).round(decimals=8).tolist()
    [0.28571429, 0.1969112, 0.51737452]

    Raises:
        InputError: `p` and `q` are not probabilities over the same classes.
    """
    p, q = _pair(p, q)
    terms = race(p.movedim(-1, 0).double(), q.movedim(-1, 0).double())
    stay, reach = (term.movedim(0, -1).to(p.dtype) for term in (terms.stay, terms.reach))
    rank = terms.order.argsort(0).movedim(0, -1)
    ahead = rank[..., None, :] > rank[..., :, None]
    move = torch.where(ahead, q[..., None, :] * (reach[..., None, :] - reach[..., :, None]), 0)
    return torch.mul(p[..., None], move + torch.diag_embed(stay))


@arguments.needs_float64
def comonotone(p: Any, q: Any) -> Tensor:
    """The law of two ordered classes that one noise value selects, each through its own thresholds.

    Cell (i, j) is the overlap of the i-th step of p's distribution function with the j-th step of q's.

    >>> comonotone([0.5, 0.25, 0.25], [0.25, 0.25, 0.5]).tolist()
    [[0.25, 0.25, 0.0], [0.0, 0.0, 0.25], [0.0, 0.0, 0.25]]

    Raises:
        InputError: `p` and `q` are not probabilities over the same classes.
    """
    p, q = _pair(p, q)
    # Near 1 a cumulative sum rounds rare classes away, so in the upper half the sums run from the top.
    heads = [pad(law.cumsum(-1), (1, 0)) for law in (p, q)]
    tails = [pad(law.flip(-1).cumsum(-1).flip(-1), (0, 1)) for law in (p, q)]
    upper = (heads[0] > 0.5)[..., :, None]
    lead = torch.where(
        upper, tails[0][..., :, None] - tails[1][..., None, :], heads[1][..., None, :] - heads[0][..., :, None]
    ).detach()  # from the i-th threshold of p to the j-th of q
    step = p.detach()[..., None]
    joint = lead[..., :-1, :-1].clamp_min(0).minimum(step).diff(dim=-1, append=step)
    if not (p.requires_grad or q.requires_grad):
        return joint
    # The same law, as differences of its distribution function. That form loses the digits of rare cells,
    # but at ties its gradients still add up to those of the marginals.
    cdf = torch.where(lead > 0, heads[0][..., :, None], heads[1][..., None, :])
    cells = cdf.diff(dim=-1).diff(dim=-2)
    return joint + (cells - cells.detach())


@arguments.needs_float64
def independent(p: Any, q: Any) -> Tensor:
    """The law of two classes drawn with unrelated noise: the outer product.

    >>> independent([0.5, 0.5], [0.25, 0.75]).tolist()
    [[0.125, 0.375], [0.125, 0.375]]
    """
    p, q = _pair(p, q)
    return torch.mul(p[..., :, None], q[..., None, :])


class RaceTerms(NamedTuple):
    """Given class i, Gumbel-max stays with chance stayᵢ and moves to j with chance qⱼ (reachⱼ − reachᵢ)₊."""

    stay: Tensor
    reach: Tensor
    order: Tensor


def race(p: Tensor, q: Tensor) -> RaceTerms:
    """The terms of `gumbel_max` for (C,...) laws, classes first, and the order of the classes by ratio.

    Substituting u = t / (1 + t) leaves the integral as it was, with S(u) = Σₖ max(u·pₖ, (1 − u)·qₖ). That
    lies between ½ and 1, so no ratio is infinite and nothing is divided by a small probability.
    """
    if p.requires_grad or q.requires_grad:
        # For a class with next to no mass, the quotient rule would magnify rounding without limit.
        total = p + q
        knots = torch.where(total > 1e-13, q / total.clamp_min(1e-13), (q / total).detach().nan_to_num())
    else:
        knots = (q / (p + q)).nan_to_num_()
    knots, order = knots.sort(0)
    passed = q.gather(0, order).cumsum_(0)
    heights = (passed[-1] - passed).lerp_(p.gather(0, order).cumsum_(0), knots)
    pieces = knots.diff(dim=0).div_(heights[:-1]).div_(heights[1:])
    reach = torch.zeros_like(q).scatter_(0, order[1:], pieces.cumsum_(0))
    return RaceTerms(torch.empty_like(q).scatter_(0, order, knots / heights), reach, order)


def _pair(p: Any, q: Any) -> tuple[Tensor, Tensor]:
    if states.is_labelled(p) or states.is_labelled(q):
        states.same_scale({"p": p, "q": q})
        p, q = states.laws({"p": p, "q": q})
    p, q = arguments.law("p", p, like=q), arguments.law("q", q, like=p)
    if p.shape[-1] != q.shape[-1]:
        raise InputError(f"p has {p.shape[-1]} classes and q has {q.shape[-1]}. Pass laws on the same ones.")
    devices.same_device(p=p, q=q)
    shape = (*arguments.broadcast(p=p.shape[:-1], q=q.shape[:-1]), p.shape[-1])
    dtype = torch.promote_types(p.dtype, q.dtype)
    return p.to(dtype).expand(shape), q.to(dtype).expand(shape)
