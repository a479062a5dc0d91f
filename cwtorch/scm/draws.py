"""Quasi-random draws, and what is read off them: a mean, its Monte Carlo error and a credible interval."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

REPLICATES = 4
"""The draws are this many independent designs. Their disagreement measures the error."""

_BINS = 128


class Estimate(NamedTuple):
    mean: Tensor
    error: Tensor
    credible: Tensor


def stream(seed: int, node: int) -> torch.Generator:
    """A node's own generator. It is on the CPU, so that every device sees the same draws."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence([seed, node]).generate_state(1)[0]))


def normals(count: int, draws: int, generator: torch.Generator) -> Tensor:
    """(count,S) standard normals from scrambled Sobol points, shuffled so that no two nodes keep step."""
    size, parts = draws // REPLICATES, []
    for seed in torch.randint(2**31, (REPLICATES,), generator=generator).tolist():
        points = torch.quasirandom.SobolEngine(count, scramble=True, seed=seed).draw(size, dtype=torch.float64)
        parts.append(points[torch.randperm(size, generator=generator)])
    result: Tensor = torch.special.ndtri(torch.cat(parts).T.clamp(2.0**-31, 1 - 2.0**-31))
    return result


def mirrored(count: int, draws: int, generator: torch.Generator) -> Tensor:
    """(count,S) standard normals in pairs of opposite sign, for when there are too many for Sobol points to help.

    Each is scaled to a sample variance of 1.
    """
    half = torch.randn(count, draws // 2, dtype=torch.float64, generator=generator)
    half /= half.square().mean(1, keepdim=True).sqrt()
    return torch.cat([half, -half], 1)


def strata(count: int, draws: int, generator: torch.Generator) -> Tensor:
    """(count,S) uniforms: in each draw, one from each of `count` equal strata, in random order."""
    order, offsets = torch.rand(2, count, draws, dtype=torch.float64, generator=generator)
    return torch.div(order.argsort(0) + offsets, count).clamp(2.0**-53, 1 - 2.0**-53)


def estimate(values: Tensor, weights: Tensor, tails: Tensor) -> Estimate:
    """Summarise (...,N,S) values under (N,S) weights that sum to 1, with an interval between the (...,N,2) `tails`.

    The error is a jackknife over the replicates, so it grows when a few draws carry all the weight.
    """
    least, most = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    span = most - least
    excess = (values - least).div_(span.clamp_min(1e-300))  # equal values have that very mean, and no error
    sums = (excess * weights).unflatten(-1, (REPLICATES, -1)).sum(-1)
    others = 1 - torch.eye(REPLICATES, dtype=values.dtype, device=values.device)
    masses = weights.unflatten(-1, (REPLICATES, -1)).sum(-1) @ others
    without = sums @ others / masses.clamp_min(1e-300)
    error = (without - without.mean(-1, keepdim=True)).norm(dim=-1) * (1 - 1 / REPLICATES) ** 0.5
    credible = _quantiles(excess, least, most, weights, tails)
    return Estimate(least[..., 0] + span[..., 0] * sums.sum(-1), span[..., 0] * error, credible)


def interval(values: Tensor, weights: Tensor, level: float) -> Tensor:
    """(...,2) the equal-tailed interval of (...,S) values, under weights that sum to 1."""
    least, most = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    excess = (values - least).div_((most - least).clamp_min(1e-300))
    return _quantiles(excess, least, most, weights, equal_tails(level, values))


def equal_tails(level: float, like: Tensor) -> Tensor:
    """(2,) the probabilities below the two ends of an interval."""
    return like.new_tensor([(1 - level) / 2, (1 + level) / 2])


def outer_interval(ends: Tensor, weights: Tensor, level: float) -> Tensor:
    """(...,2) from the lower limit of a range's lower end to the upper limit of its upper end, for (2,...,S) ends."""
    lower, upper = interval(ends, weights, level)
    return torch.stack([lower[..., 0], upper[..., 1]], -1)


def hull(*intervals: Tensor) -> Tensor:
    """The least (...,2) interval that holds all of these. A (...,1) one is a point."""
    ends = torch.cat(intervals, -1)
    return torch.stack([ends.amin(-1), ends.amax(-1)], -1)


def reaching(intervals: Tensor, no_effect: Tensor) -> Tensor:
    """Stretch each (...,2) interval that stops just short of its (...) value under no effect.

    A chance of change is the size of a shift, whatever its sign. All its draws are then positive, and no interval
    between their quantiles holds 0. For a normal shift, the 95% interval of the shift itself holds 0 just when
    that of its size starts within a sixteenth of its width from 0.
    """
    stretched = hull(intervals, no_effect[..., None])
    return torch.where(stretched.diff(dim=-1) <= intervals.diff(dim=-1) * (1 + 1 / 16), stretched, intervals)


def _quantiles(excess: Tensor, least: Tensor, most: Tensor, weights: Tensor, tails: Tensor) -> Tensor:
    """From a histogram of `excess`, on [0, 1], rounded outward to its bins: far cheaper than a sort."""
    bins = excess.mul_(_BINS).clamp_max_(_BINS - 1).long()
    below = excess.new_zeros(*bins.shape[:-1], _BINS).scatter_add_(-1, bins, weights.expand_as(bins)).cumsum_(-1)
    tails = tails.expand(*bins.shape[:-1], 2).contiguous()
    edges = torch.searchsorted(below, tails) + torch.arange(2, device=excess.device)
    return torch.minimum(least + (most - least) / _BINS * edges, most)
