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


def strata(count: int, draws: int, generator: torch.Generator) -> Tensor:
    """(count,S) uniforms: in each draw, one from each of `count` equal strata, in random order."""
    order, offsets = torch.rand(2, count, draws, dtype=torch.float64, generator=generator)
    return torch.div(order.argsort(0) + offsets, count).clamp(2.0**-53, 1 - 2.0**-53)


def estimate(values: Tensor, weights: Tensor, level: float) -> Estimate:
    """Summarise (...,N,S) values under (N,S) weights that sum to 1.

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

    # Weighted quantiles from a histogram, rounded outward to its bins: far cheaper than a sort.
    bins = excess.mul_(_BINS).clamp_max_(_BINS - 1).long()
    below = values.new_zeros(*bins.shape[:-1], _BINS).scatter_add_(-1, bins, weights.expand_as(bins)).cumsum_(-1)
    tails = values.new_tensor([(1 - level) / 2, (1 + level) / 2]).repeat(*bins.shape[:-1], 1)
    edges = torch.searchsorted(below, tails) + torch.arange(2, device=values.device)
    credible = torch.minimum(least + span / _BINS * edges, most)
    return Estimate(least[..., 0] + span[..., 0] * sums.sum(-1), span[..., 0] * error, credible)
