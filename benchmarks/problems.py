"""Generated inputs that benchmarks and studies share."""

import numpy as np
import torch

ANGLES, NOISE = [-20, -10, 0, 10, 20], 0.02


def measured(images: torch.Tensor) -> torch.Tensor:
    return (images + NOISE * torch.randn_like(images)).clamp(0, 1)


def coherent(turned: torch.Tensor) -> torch.Tensor:
    """One random angle for each whole image of `turned` (N,Q,1,28,28)."""
    return measured(turned[torch.arange(len(turned)), torch.randint(turned.shape[1], (len(turned),))])


def repeated_simplex(roles, dimension, rng):
    """Slopes, offsets, and the only best point, where the grade is 1.

    The slopes are those of a regular simplex, repeated. One copy of each is tight; the others are a little lower.
    """
    corners = np.linalg.qr(np.eye(dimension + 1) - 1 / (dimension + 1)).Q[:, :dimension]
    best, slack = rng.uniform(-0.5, 0.5, dimension), rng.uniform(0.001, 0.1, roles)
    slack[: dimension + 1] = 0
    order = rng.permutation(roles)
    slopes = corners[order % (dimension + 1)]
    return slopes, 1 - slopes @ best - slack[order], best
